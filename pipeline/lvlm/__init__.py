"""Surgical-LVLM: a VLM tuned with VP-LoRA, and a model that grounds its replies."""
