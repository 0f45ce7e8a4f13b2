"""Tasks: reading, checking, splitting and preparing them, and scoring answers against them."""
