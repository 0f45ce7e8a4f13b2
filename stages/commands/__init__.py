"""One file for each command. They import the pipeline late, so that `--help` is quick."""
