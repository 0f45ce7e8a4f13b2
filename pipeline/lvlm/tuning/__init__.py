"""Stage one of Surgical-LVLM: tuning an adapter."""
