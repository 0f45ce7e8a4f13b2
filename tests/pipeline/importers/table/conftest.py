from pathlib import Path

import pytest
from helpers import NAMES, noise_image


@pytest.fixture(autouse=True)
def images(in_own_folder):
    for n, name in enumerate(NAMES):
        noise_image(Path(f"{name}.png"), n)
