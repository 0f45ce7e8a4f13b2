"""Limits on a task, set well above real use. Beyond them the input is most likely a mistake."""

# Twice an 8K video frame.
IMAGE_PIXELS = 64_000_000
QUESTION_CHARACTERS = 2_000
ANSWER_CHARACTERS = 500
ANSWERS = 20_000
