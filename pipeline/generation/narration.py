"""Cutting a narrated video into segments, and taking distinct frames from each."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from logitbank.pipeline.data.video import frames_at
from logitbank.pipeline.generation.transcripts import read_segments

# Frames are compared as 32 × 32 thumbnails, in levels of 255.
THUMBNAIL = (32, 32)
DUPLICATE_BELOW = 3.0
BLANK_BELOW = 2.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cutting:
    segment_seconds: float = 20.0
    frames_per_segment: int = 3


def narrated_frames(
    video: Path, transcript: Path, cutting: Cutting
) -> Iterator[tuple[str, dict[float, Image.Image]]]:
    """Each segment's narration and frames, by time, less blank frames and near-duplicates."""
    segments, count = read_segments(transcript, cutting.segment_seconds), cutting.frames_per_segment
    # Sorted, as one segment may begin before another has ended.
    moments = sorted(
        (segment.start + (segment.end - segment.start) * (n + 0.5) / count, segment.text)
        for segment in segments
        for n in range(count)
    )
    images = frames_at(video, (seconds for seconds, _ in moments))
    kept: list[NDArray[np.float32]] = []
    beyond = 0
    for text, own in groupby(moments, itemgetter(1)):
        frames = {}
        for seconds, _ in own:
            if (image := next(images)) is None:
                beyond += 1
            elif _is_new(image, kept):
                frames[seconds] = image
        if frames:
            yield text, frames
    dropped = count * len(segments) - len(kept) - beyond
    log.info(
        "%s: %d segments, %d frames, %d blank or repeated", video, len(segments), len(kept), dropped
    )
    if beyond:
        log.warning("%s runs on after %s ends. Is it this video's transcript?", transcript, video)


def _is_new(image: Image.Image, kept: list[NDArray[np.float32]]) -> bool:
    small = np.asarray(image.resize(THUMBNAIL, Image.Resampling.BOX), np.float32)
    if small.std(axis=(0, 1)).max() < BLANK_BELOW:
        return False
    if any(np.abs(small - other).mean() < DUPLICATE_BELOW for other in kept):
        return False
    kept.append(small)
    return True
