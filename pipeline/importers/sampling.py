"""Taking a video's frames at a steady rate."""

from collections.abc import Iterator
from pathlib import Path

import av
from PIL import Image

from logitbank.cache.errors import LogitbankError

# Containers round a frame's time, some to the millisecond.
ROUNDING_SECONDS = 0.001
USUAL_RATE = 25


def sampled_frames(video: Path, every: float) -> Iterator[tuple[int, Image.Image]]:
    """The first frame of every so many seconds, upright, with its number in the video.

    All frames are decoded in order, as seeking lands on the wrong frame in some containers.
    """
    try:
        with video.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise LogitbankError(f"{video} has no picture.")
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            rate = float(stream.guessed_rate or USUAL_RATE)
            start, taken = None, None
            for number, frame in enumerate(container.decode(stream)):
                # A bare stream has no times.
                seconds = number / rate if frame.pts is None else frame.time
                start = seconds if start is None else start
                interval = (seconds - start + ROUNDING_SECONDS) // every
                # Times start again where recordings were joined, and may jitter by a frame.
                if taken is None or interval > taken or interval < taken - 1 - 1 / every:
                    taken = interval
                    yield number, frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        raise LogitbankError(f"{video} is not a video that can be read ({error}).") from None
    if taken is None:
        raise LogitbankError(f"{video} has no frames.")
