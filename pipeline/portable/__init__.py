"""What an exported student shares with logitbank. It needs only NumPy and Pillow.

`export` copies this folder, so its modules import each other by relative names.
"""
