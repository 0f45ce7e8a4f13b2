"""The result files and the report."""
