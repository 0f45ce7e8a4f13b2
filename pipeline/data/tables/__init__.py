"""Tables as people and programs save them, read into records of text."""
