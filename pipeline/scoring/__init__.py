"""Filling the bank with a teacher's cells, and publishing stores and features from it."""
