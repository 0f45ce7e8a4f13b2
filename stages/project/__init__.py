"""What both kinds of project share."""
