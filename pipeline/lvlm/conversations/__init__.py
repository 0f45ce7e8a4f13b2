"""Reading, writing and judging conversations about images."""
