"""A continual-learning project: its params, its stages, and retiring its tasks."""
