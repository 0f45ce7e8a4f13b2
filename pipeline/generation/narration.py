"""A narrated video: its transcript, cut into segments, and distinct frames from each."""

import html
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import pysubs2
from numpy.typing import NDArray
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import VIDEO_SUFFIXES
from logitbank.pipeline.data.images.video import frames_at
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.text import counted, read_text

LONGEST_PAUSE_SECONDS = 5.0
SOUNDS = re.compile(r"\[[^\]]*\]|♪")
# Whisper's programs may keep the suffix of what they heard, and yt-dlp adds the language.
MEDIUM, LANGUAGE = r"\.(mp[34g]|m4[av]|mpeg|webm|flac|opus|[a-z]{3})", r"\.[a-z]{2,3}([-_][\w-]+)?"
AFTER_STEM = rf"({MEDIUM})?({LANGUAGE})?\.(srt|vtt)"
# What yt-dlp calls the spoken language, beside the translations.
ORIGINAL = "-orig."
TAG = re.compile(r"</?([a-z][^<>]*|[\d:.]+)>")
TIMING = re.compile(r"^[ \t]*[\d:.,]+[ \t]*-->[ \t]*[\d:.,]+", re.MULTILINE)
TIME = re.compile(r"(?:(\d+):)?(\d+):(\d+)(?:[.,](\d+))?")
# Frames are compared as 32 × 32 thumbnails, in levels of 255.
THUMBNAIL = (32, 32)
DUPLICATE_BELOW = 3.0
BLOCKS = 4  # along each side of a thumbnail
BLANK_BELOW = 2.0
log = logging.getLogger(__name__)


def transcript_of(video: Path) -> Path:
    """The transcript beside a video. Several count as one if they say the same."""
    pattern = re.compile(re.escape(video.stem) + AFTER_STEM, re.IGNORECASE)
    beside = sorted(video.parent.iterdir())
    # talk.end.srt is not a language of talk.mp4, if there is a talk.end.mp4.
    others = {p.stem for p in beside if p.suffix.lower() in VIDEO_SUFFIXES} - {video.stem}
    found = [path for path in beside if pattern.fullmatch(path.name) and path.stem not in others]
    if not found:
        raise LogitbankError(
            f"{video} has no transcript. Put {video.stem}.srt or .vtt beside it, "
            "or give --transcript."
        )
    found = [path for path in found if ORIGINAL in path.name] or found
    if len({" ".join(s.text for s in read_segments(path, 0)) for path in found}) > 1:
        raise LogitbankError(
            f"{video} has transcripts that differ: {', '.join(path.name for path in found)}. "
            "Keep one beside it, or give this video alone with --transcript."
        )
    return found[0]


@dataclass
class Segment:
    start: float
    end: float
    text: str


def read_segments(transcript: Path, seconds: float) -> list[Segment]:
    """The transcript's cues, joined up to `seconds` but not across a long pause."""
    text = TIMING.sub(lambda timing: TIME.sub(_in_full, timing[0]), read_text(transcript))
    kind = "vtt" if text.lstrip().startswith("WEBVTT") else "srt"
    if kind == "vtt":
        # Only blocks with a time are cues, and what stands above the time is the cue's name.
        cues = (re.search(r"^.*-->(?s:.*)", block, re.MULTILINE) for block in text.split("\n\n"))
        text = "\n\n".join(TAG.sub("", cue[0]) for cue in cues if cue)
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


def _in_full(time: re.Match[str]) -> str:
    """The time as 00:00:09.400, for which some programs write 0:0:9.4."""
    hours, minutes, seconds, fraction = time.groups("0")
    return f"{hours:0>2}:{minutes:0>2}:{seconds:0>2}.{fraction[:3]:0<3}"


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
    kept = DistinctFrames()
    beyond = 0
    for text, of_segment in groupby(moments, itemgetter(1)):
        frames = {}
        for seconds, _ in of_segment:
            if (image := next(images)) is None:
                beyond += 1
            elif kept.admits(image):
                frames[seconds] = image
        if frames:
            yield text, frames
    dropped = count * len(segments) - len(kept) - beyond
    log.info(
        "%s: %s, %s, %d blank or repeated",
        video,
        counted(len(segments), "segment"),
        counted(len(kept), "frame"),
        dropped,
    )
    if beyond:
        log.warning("%s runs on after %s ends. Is it this video's transcript?", transcript, video)


class DistinctFrames:
    """The frames of one video that are neither blank nor nearly the same as an earlier one."""

    def __init__(self) -> None:
        self._thumbnails: list[NDArray[np.float32]] = []
        self._blocks = np.empty((0, BLOCKS * BLOCKS * 3), np.float32)

    def __len__(self) -> int:
        return len(self._thumbnails)

    def admits(self, image: Image.Image) -> bool:
        """Whether the frame is such a one. It then counts as earlier for those that follow."""
        small = np.asarray(image.resize(THUMBNAIL, Image.Resampling.BOX), np.float32)
        if small.std(axis=(0, 1)).max() < BLANK_BELOW:
            return False
        # Thumbnails differ by at least as much as their blocks' means, which rule out most at once.
        side = len(small) // BLOCKS
        blocks = small.reshape(BLOCKS, side, BLOCKS, side, 3).mean(axis=(1, 3)).ravel()
        near = np.flatnonzero(np.abs(self._blocks - blocks).mean(axis=1) < DUPLICATE_BELOW)
        if any(np.abs(small - self._thumbnails[n]).mean() < DUPLICATE_BELOW for n in near):
            return False
        self._thumbnails.append(small)
        self._blocks = np.vstack([self._blocks, blocks])
        return True
