"""The timeline of a video: for each question, a lane for each answer, filled where it was given."""

import warnings
from collections import defaultdict
from datetime import timedelta

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator
from numpy.typing import NDArray
from PIL import Image

from logitbank.pipeline.data.text import counted
from logitbank.pipeline.report.figures import drawing

Spans = NDArray[np.float64]
BINS = 1024  # of which over half are used, and each gets at least a pixel
LANES = 12  # for a question's commonest answers
WIDTH, LANE_HEIGHT, DPI = 11, 0.2, 140  # inches
LABEL_LENGTH, TITLE_LENGTH = 32, 130  # characters
ANSWERED, OTHERS, ABSTAINED = "#0072b2", "#666666", "#d55e00"
# The opacity of a bin that an answer had for only a moment, which must still be seen.
FAINTEST = 0.2
TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)


class Band:
    """How long each answer to one question was given in each of a fixed number of bins of time.

    The bins widen as the video goes on, so a day of video takes no more memory than a minute.
    """

    def __init__(self) -> None:
        self.width = 1 / BINS
        # By answer, in the order in which they first came. None stands for an abstention.
        self.spans = defaultdict[str | None, Spans](lambda: np.zeros(BINS))

    def add(self, answer: str | None, start: float, end: float) -> None:
        while end > self.width * BINS:
            self.width *= 2
            for spans in self.spans.values():
                spans[:] = np.pad(spans.reshape(-1, 2).sum(1), (0, BINS // 2))
        self.spans[answer] += np.diff(np.clip(self.width * np.arange(BINS + 1), start, end))

    def lanes(self) -> list[tuple[str, str, Spans]]:
        """Each lane's label and colour, and its share of each bin."""
        total = np.maximum(np.sum(list(self.spans.values()), axis=0), np.finfo(float).tiny)
        shares = {answer: spans / total for answer, spans in self.spans.items()}
        abstained = shares.pop(None, np.zeros(BINS))
        rare = sorted(shares, key=lambda answer: -shares[answer].sum())[LANES:]
        lanes = [(str(name), ANSWERED, share) for name, share in shares.items() if name not in rare]
        if rare:
            label = f"({counted(len(rare), 'other answer')})"
            lanes.append((label, OTHERS, np.sum([shares[name] for name in rare], axis=0)))
        return [*lanes, ("(no answer)", ABSTAINED, abstained)]


class Timeline:
    """Takes the answers as they come. Each holds until the next one to its question."""

    def __init__(self, title: str, in_seconds: bool) -> None:
        self._title, self._in_seconds = title, in_seconds
        self.bands = defaultdict[str, Band](Band)
        # By question: the last answer, its place, and how long the one before it held.
        self._last: dict[str, tuple[str | None, float, float]] = {}

    def add(self, question: str, answer: str | None, place: float) -> None:
        held = 1.0
        if question in self._last:
            earlier, start, _ = self._last[question]
            self.bands[question].add(earlier, start, place)
            held = place - start
        self._last[question] = answer, place, held

    def finish(self) -> Image.Image:
        """The picture. The last frame holds for as long as the one before it did."""
        end = max(place + (held or 1) for _, place, held in self._last.values())
        for question, (answer, place, _) in self._last.items():
            self.bands[question].add(answer, place, end)
        lanes = {question: band.lanes() for question, band in self.bands.items()}
        labels = [label for listed in lanes.values() for label, _, _ in listed]
        with drawing("".join([self._title, *lanes, *labels])), warnings.catch_warnings():
            # The table has the text that no installed font can show.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            height = 0.7 + 0.4 * len(lanes) + LANE_HEIGHT * len(labels)
            figure = Figure((WIDTH, height), DPI, layout="constrained")
            figure.suptitle(_cut(self._title, TITLE_LENGTH), fontweight="bold")
            ratios = list(map(len, lanes.values()))
            panels = figure.subplots(len(lanes), sharex=True, squeeze=False, height_ratios=ratios)
            for panel, (question, listed) in zip(panels[:, 0], lanes.items(), strict=True):
                _draw_lanes(panel, listed, self.bands[question].width * BINS)
                panel.set_title(_cut(question, TITLE_LENGTH), loc="left")
            self._draw_axis(panels[-1, 0], end)
            (canvas := FigureCanvasAgg(figure)).draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    def _draw_axis(self, panel: Axes, end: float) -> None:
        panel.set_xlim(0, end)
        if not self._in_seconds:
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
            panel.set_xlabel("image, in order")
        elif end < 60:
            panel.set_xlabel("time, in seconds")
        else:
            step = next((s for s in TICK_SECONDS if end / s <= 12), TICK_SECONDS[-1])
            panel.xaxis.set_major_locator(MultipleLocator(step))
            panel.xaxis.set_major_formatter(lambda at, _: str(timedelta(seconds=round(at))))
            panel.set_xlabel("time, in hours, minutes and seconds")


def _draw_lanes(panel: Axes, lanes: list[tuple[str, str, Spans]], reach: float) -> None:
    for n, (_, colour, share) in enumerate(lanes):
        opacity = np.where(share > 0, FAINTEST + (1 - FAINTEST) * np.minimum(share, 1), 0)
        pixels = np.column_stack([np.tile(to_rgb(colour), (BINS, 1)), opacity])[None]
        panel.axhline(n, color="0.9", linewidth=0.5, zorder=-1)
        extent = 0, reach, n + 0.4, n - 0.4
        panel.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent)
    panel.set_yticks(range(len(lanes)), [_cut(label, LABEL_LENGTH) for label, _, _ in lanes])
    panel.set_ylim(len(lanes) - 0.5, -0.5)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
