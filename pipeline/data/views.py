"""Augmented views: an image as another camera might have given it, with the same answers."""

import random

from PIL import Image, ImageEnhance

CHANGES = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
FACTORS = (0.6, 1.4)
# Of each side. A smaller crop, or a flip, would change the answers about where things are.
LEAST_KEPT = 0.85


def view_of(image: Image.Image, image_key: str, number: int) -> Image.Image:
    """Always the same for an image and a number, so that its features can be banked."""
    chance = random.Random(f"{image_key} {number}")
    for change in CHANGES:
        image = change(image).enhance(chance.uniform(*FACTORS))
    kept = chance.uniform(LEAST_KEPT, 1)
    width, height = (max(1, round(kept * side)) for side in image.size)
    left, top = chance.randint(0, image.width - width), chance.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))
