"""Teachers: rows and answers in, a score for each pair out. They know nothing of storage."""
