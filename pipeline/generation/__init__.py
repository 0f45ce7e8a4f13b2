"""New tasks from descriptions and narrated video, written by a language model."""
