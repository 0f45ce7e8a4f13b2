"""`import table`: a task from any table of the user's."""
