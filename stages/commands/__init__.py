"""The commands, by the panels of --help. They import the pipeline late, so that it is quick."""
