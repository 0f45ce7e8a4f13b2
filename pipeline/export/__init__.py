"""Writing a student as a folder that runs without logitbank."""
