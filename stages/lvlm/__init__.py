"""A Surgical-LVLM project: its params and its stages."""
