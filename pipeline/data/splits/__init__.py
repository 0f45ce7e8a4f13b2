"""Which rows are held out, and whether they really are."""
