"""Making tasks: from published data sets, from tables, from videos and from other tasks."""
