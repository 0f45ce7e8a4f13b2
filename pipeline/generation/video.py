"""Cutting a narrated video into segments, and taking distinct frames from each."""

import html
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import pysubs2
from numpy.typing import NDArray
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.text import read_text

# Frames are compared as 32 × 32 thumbnails, in levels of 255.
THUMBNAIL = (32, 32)
DUPLICATE_BELOW = 3.0
BLANK_BELOW = 2.0
LONGEST_PAUSE_SECONDS = 5.0
SOUNDS = re.compile(r"\[[^\]]*\]|♪")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cutting:
    segment_seconds: float = 20.0
    frames_per_segment: int = 3


@dataclass
class Segment:
    start: float
    end: float
    text: str


def read_segments(transcript: Path, seconds: float) -> list[Segment]:
    """Cues are joined up to `seconds`, but not across a long pause."""
    text = read_text(transcript)
    kind = "vtt" if text.startswith("WEBVTT") else "srt"
    if kind == "vtt":
        # Only blocks with a time are cues, and what stands above the time is the cue's name.
        cues = (re.search(r"^.*-->(?s:.*)", block, re.MULTILINE) for block in text.split("\n\n"))
        text = "\n\n".join(re.sub(r"<[^>]*>", "", cue[0]) for cue in cues if cue)
    segments: list[Segment] = []
    shown: list[str] = []
    for cue in sorted(pysubs2.SSAFile.from_string(text, kind)):
        # Automatic captions roll: each cue repeats a line of the one before.
        lines = [tidy(SOUNDS.sub("", html.unescape(line))) for line in cue.plaintext.splitlines()]
        new = tidy(" ".join(line for line in lines if line not in shown))
        shown = lines
        if not new:
            continue
        start, end = cue.start / 1000, cue.end / 1000
        last = segments[-1] if segments else None
        if last and end - last.start <= seconds and start - last.end <= LONGEST_PAUSE_SECONDS:
            last.end, last.text = max(last.end, end), f"{last.text} {new}"
        else:
            segments.append(Segment(start, end, new))
    if not segments:
        raise LogitbankError(f"{transcript} has no timed text. It must be SRT or WebVTT.")
    return segments


def narrated_frames(
    video: Path, transcript: Path, cutting: Cutting
) -> Iterator[tuple[str, dict[float, Image.Image]]]:
    """Each segment's narration and frames, by time, less blank frames and near-duplicates."""
    segments, count = read_segments(transcript, cutting.segment_seconds), cutting.frames_per_segment
    kept: list[NDArray[np.float32]] = []
    beyond = 0
    try:
        with video.open("rb") as file, av.open(file, "r") as container:
            for segment in segments:
                frames = {}
                for n in range(count):
                    seconds = segment.start + (segment.end - segment.start) * (n + 0.5) / count
                    if (image := _frame_at(container, seconds)) is None:
                        beyond += 1
                    elif _is_new(image, kept):
                        frames[seconds] = image
                if frames:
                    yield segment.text, frames
    except (av.FFmpegError, IndexError) as error:
        raise LogitbankError(f"{video} is not a video that can be read ({error}).") from None
    dropped = count * len(segments) - len(kept) - beyond
    log.info(
        "%s: %d segments, %d frames, %d blank or repeated", video, len(segments), len(kept), dropped
    )
    if beyond:
        log.warning("%s runs on after %s ends. Is it this video's transcript?", transcript, video)


def _frame_at(container: Any, seconds: float) -> Image.Image | None:
    stream = container.streams.video[0]
    target = (stream.start_time or 0) + int(seconds / stream.time_base)
    container.seek(target, stream=stream)
    for frame in container.decode(stream):
        if frame.pts is not None and frame.pts + (frame.duration or 1) > target:
            return frame.to_image().rotate(frame.rotation, expand=True)
    return None


def _is_new(image: Image.Image, kept: list[NDArray[np.float32]]) -> bool:
    small = np.asarray(image.resize(THUMBNAIL, Image.Resampling.BOX), np.float32)
    if small.std(axis=(0, 1)).max() < BLANK_BELOW:
        return False
    if any(np.abs(small - other).mean() < DUPLICATE_BELOW for other in kept):
        return False
    kept.append(small)
    return True
