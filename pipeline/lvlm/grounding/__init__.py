"""Stage two of Surgical-LVLM: a model that puts a box to each answer."""
