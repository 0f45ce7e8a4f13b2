"""A project: its params, its files and its DVC graph."""
