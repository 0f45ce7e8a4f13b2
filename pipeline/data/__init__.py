"""Tasks: reading them, and drawing the demo's."""
