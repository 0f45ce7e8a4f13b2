"""One file for each stage of a continual-learning project."""
