"""An `lvlm` project, called a study here: its params, its stages and its DVC graph."""
