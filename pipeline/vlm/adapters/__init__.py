"""Adapters, which tune a frozen VLM: ours on disk and in a model, and peft's."""
