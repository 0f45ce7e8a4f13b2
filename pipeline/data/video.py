"""A video's frames, at the times when a player shows them.

All frames are decoded in order, as seeking lands on the wrong frame in some containers.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from PIL import Image

from logitbank.cache.errors import LogitbankError

# Containers round a frame's time, some to the millisecond.
ROUNDING_SECONDS = 0.001
USUAL_RATE = 25
# A time that goes back by more has started again, where recordings were joined. Less is jitter.
RESTART_SECONDS = 1.0


@dataclass(frozen=True)
class Showing:
    """A frame, and the seconds from which and until which it is on the screen."""

    frame: Any
    start: float
    end: float

    def image(self) -> Image.Image:
        return self.frame.to_image().rotate(self.frame.rotation, expand=True)


def sampled_frames(video: Path, every: float) -> Iterator[tuple[int, Image.Image]]:
    """The first frame of every so many seconds, with its number in the video."""
    first, taken = None, -1.0
    for number, showing in enumerate(_showings(video)):
        first = showing.start if first is None else first
        if (interval := (showing.start - first + ROUNDING_SECONDS) // every) > taken:
            taken = interval
            yield number, showing.image()


def frames_at(video: Path, times: Iterable[float]) -> Iterator[Image.Image | None]:
    """For times in rising order. There is no frame after the video's end."""
    with closing(_showings(video)) as showings:
        showing: Showing | None = next(showings)
        for seconds in times:
            while showing and showing.end <= seconds + ROUNDING_SECONDS:
                showing = next(showings, None)
            yield showing.image() if showing else None


def _showings(video: Path) -> Generator[Showing, None, None]:
    try:
        with video.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise LogitbankError(f"{video} has no picture.")
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            step = 1 / float(stream.guessed_rate or USUAL_RATE)
            # Players and transcripts count from the start of the sound, if that is earlier.
            origin = (container.start_time or 0) / av.time_base
            last, since = None, -step
            for frame in container.decode(stream):
                seconds = since + step if frame.pts is None else frame.time - origin
                if last and seconds < since - RESTART_SECONDS:
                    origin, seconds = frame.time - since - step, since + step
                if last:
                    yield Showing(last, since, max(since, seconds))
                last, since = frame, max(since, seconds)
            if not last:
                raise LogitbankError(f"{video} has no frames.")
            yield Showing(last, since, max(since + step, (container.duration or 0) / av.time_base))
    except av.FFmpegError as error:
        raise LogitbankError(f"{video} is not a video that can be read ({error}).") from None
