"""Defaults that the command line shows. This file imports nothing, so `--help` stays quick."""

INSTRUCTBLIP = "Salesforce/instructblip-flan-t5-xl"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Question: {question} Short answer:"
ENCODER = "microsoft/resnet-18"
GRID = 5
# In place of a model's name: the features or scores that came with each task.
IMPORTED = "imported"
