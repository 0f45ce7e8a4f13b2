"""Figures can be read, whatever the number of tasks and the script of the text."""

from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.report import figures
from logitbank.pipeline.report.figures import MIX, draw_explanation, explanation_figure
from logitbank.pipeline.report.results import EPOCHS

FRAME = Image.new("RGB", (32, 24))


def test_the_curves_of_many_steps_each_have_room(monkeypatch):
    monkeypatch.setattr(figures, "_drawn", lambda figure, *_: figure)
    lines = [["ft", 0, step, n, "loss", step / n] for step, n in product(range(1, 30), (1, 2))]
    results = SimpleNamespace(epochs=pd.DataFrame(lines, columns=EPOCHS), every_method=["ft"])
    results.display_name = str
    figure = figures.epochs_figure(results)
    panels = [axes for axes in figure.axes if axes.get_visible()]
    drawn = [(axes.get_title(), axes.lines[0].get_ydata()[0]) for axes in panels]
    assert drawn == [(f"step {step}", step) for step in range(1, 30)]
    assert min(min(axes.get_position().size * figure.get_size_inches()) for axes in panels) > 0.8


def test_the_winning_answer_has_the_longest_bar():
    logits = {"negative": [-0.1, -2, -9], "shortlisted": [1, -3, -np.inf], MIX: [0.7, 0.2, 0.1]}
    figure = explanation_figure(pd.DataFrame(logits, ["a", "b", "c"]), "a", FRAME, "")
    for panel, values in zip(figure.axes[1:], logits.values(), strict=True):
        first, second, third = panel.patches
        assert first.get_width() > second.get_width() > third.get_width() >= 0
        assert first.get_x() + first.get_width() == pytest.approx(values[0])


def explained(answer, out):
    row = SimpleNamespace(question="Which?", answer=answer)
    draw_explanation(pd.DataFrame({"student": [1.0]}, [answer]), row, FRAME, "", out)
    return Path(out).read_bytes()


def test_chinese_is_drawn_with_an_installed_font_and_never_as_boxes(monkeypatch):
    installed = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    with pytest.raises(LogitbankError, match="No installed font has the characters 胆"):
        explained("胆", "row.png")
    assert not Path("row.png").exists() and ">胆<" in explained("胆", "row.svg").decode()

    # A font whose 胆 looks like its Ж.
    font = TTFont(font_manager.findfont(figures.FONT))
    for table in (table for table in font["cmap"].tables if table.isUnicode()):
        table.cmap[ord("胆")] = table.cmap[ord("Ж")]
    for name in (name for name in font["name"].names if name.nameID in (1, 4, 6, 16)):
        name.string = "Drawn"
    font.save("drawn.ttf")
    installed += [str(Path("drawn.ttf").resolve()), "unreadable.ttf"]
    assert explained("胆", "row.png") == explained("Ж", "row.png") != explained("a", "row.png")
