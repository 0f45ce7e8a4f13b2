"""The command line, and the DVC project that runs it."""
