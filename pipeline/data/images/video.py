"""A video's frames as a player shows them, and at the times when it does.

All frames are decoded in order, as seeking lands on the wrong frame in some containers.
"""

import logging
import math
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.codec.context import Flags
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from logitbank.cache.errors import LogitbankError

# Containers round a frame's time, some to the millisecond.
ROUNDING_SECONDS = 0.001
USUAL_RATE = 25
# A time that goes back by more has started again, where recordings were joined. Less is jitter.
RESTART_SECONDS = 1.0
# The most by which frames are stored out of the order that they are shown in.
REORDERED_FRAMES = 16
# FFmpeg's numbers for a colour matrix that is not stated, and for progressive scan.
UNSTATED_MATRIX, PROGRESSIVE = 2, 1
# Players take a taller picture for high definition, whose usual colour matrix is BT.709.
STANDARD_LINES = 576
HIGH_DYNAMIC_RANGE = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoded:
    frame: Any
    start: float
    pixel_aspect: Fraction | None


class Screen:
    """Turns a stream's decoded frames into the pictures that a player shows."""

    def __init__(self, stream: Any) -> None:
        self._margins = _margins_of(stream)
        self._field_order: int = stream.codec_context.field_order
        # One for the whole video, as preparing to map its tones takes seconds.
        self._reformatter = VideoReformatter()

    def image(self, shown: Decoded, before: Decoded | None, after: Decoded | None) -> Image.Image:
        frame = shown.frame
        if frame.interlaced_frame or self._field_order > PROGRESSIVE:
            frame = self._deinterlaced(frame, before and before.frame, after and after.frame)
        image, (left, right, top, bottom) = self._in_colour(frame), self._margins
        if left + right < image.width and top + bottom < image.height:
            image = image.crop((left, top, image.width - right, image.height - bottom))
        if (aspect := shown.pixel_aspect) and 0.1 < aspect < 10:
            image = image.resize((max(1, round(image.width * aspect)), image.height))
        return _upright(image, shown.frame)

    def _deinterlaced(self, frame: Any, before: Any, after: Any) -> Any:
        """The frame's first field, filled in from its own lines and from its neighbours."""
        earlier, later = ([f] if f and _form(f) == _form(frame) else [] for f in (before, after))
        # Where only the container says so, an odd field order has the bottom field first.
        parity = "auto" if frame.interlaced_frame else ("tff", "bff")[self._field_order % 2]
        graph = av.filter.Graph()
        source = graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            time_base=f"1/{USUAL_RATE}",
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
        )
        bwdif = graph.add("bwdif", mode="send_frame", parity=parity)
        graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
        for pushed in (*earlier, frame, *later, None):
            graph.push(pushed)
        return [graph.pull() for _ in (*earlier, frame)][-1]

    def _in_colour(self, frame: Any) -> Image.Image:
        options: dict[str, Any] = {}
        if frame.colorspace == UNSTATED_MATRIX and frame.height > STANDARD_LINES:
            options["src_colorspace"] = "ITU709"
        if frame.color_trc in HIGH_DYNAMIC_RANGE:
            options |= {"dst_color_trc": ColorTrc.BT709}
            options |= {"dst_color_primaries": ColorPrimaries.BT709}
        return self._reformatter.reformat(frame, format="rgb24", **options).to_image()


@dataclass(frozen=True)
class Showing:
    """A frame, its neighbours, and the second until which it is on the screen."""

    screen: Screen
    before: Decoded | None
    shown: Decoded
    after: Decoded | None
    end: float

    def image(self) -> Image.Image:
        return self.screen.image(self.shown, self.before, self.after)


class Decoder:
    """Goes through a stream's frames, and past those that are damaged."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self._step = 1 / float(stream.guessed_rate or USUAL_RATE)
        # Players and transcripts count from the start of the sound, if that is earlier.
        self._origin = (container.start_time or 0) / av.time_base
        self._seconds = -self._step  # of the last frame
        self._last_packet_ends = 0.0
        self._last_starts = deque[float](maxlen=REORDERED_FRAMES)
        self.damaged_at: list[float] = []

    @property
    def end(self) -> float:
        """The second at which the frames read so far end. A cut file states a longer duration."""
        return max(self._seconds + self._step, self._last_packet_ends - self._origin)

    def __iter__(self) -> Iterator[Decoded]:
        stream, codec = self._stream, self._stream.codec_context
        stream.thread_type = "AUTO"
        # Or else it crops less at the left than the codec says, to keep its memory aligned.
        codec.flags |= Flags.unaligned
        # The container's aspect ratio overrules the codec's, which may change along the video.
        stated = stream.sample_aspect_ratio
        overruled = stated if stated != codec.sample_aspect_ratio else None
        for frame in self._frames():
            following = self._seconds + self._step
            seconds = following if frame.pts is None else frame.time - self._origin
            if seconds < self._seconds - RESTART_SECONDS and self._seconds >= 0:
                self._origin, seconds = frame.time - following, following
            self._seconds = max(self._seconds, seconds)
            yield Decoded(frame, self._seconds, overruled or codec.sample_aspect_ratio)
        # Damage among the last packets loses frames without an error.
        if max(self._last_starts, default=0) - self._origin > self._seconds + 0.75 * self._step:
            self._note_damage()

    def _frames(self) -> Iterator[Any]:
        for packet in self._packets():
            with self._noting_damage():
                frames = self._stream.decode(packet)
                if (packet and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
                    self._note_damage()
                yield from (frame for frame in frames if not frame.is_corrupt)

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, and then None, at which the decoder gives up its last frames."""
        with self._noting_damage():
            for packet in self._container.demux():
                is_picture = packet.size and packet.stream_index == self._stream.index
                if packet.pts is not None and not packet.is_discard:
                    tick = float(packet.time_base)
                    ends = (packet.pts + (packet.duration or 0)) * tick
                    self._last_packet_ends = max(self._last_packet_ends, ends)
                    if is_picture:
                        self._last_starts.append(packet.pts * tick)
                if is_picture:
                    yield packet
        yield None

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError:
            self._note_damage()

    def _note_damage(self) -> None:
        self.damaged_at.append(self._seconds + self._step)


class Sample(NamedTuple):
    number: int  # in the video, from 0
    image: Image.Image
    time: float  # the second at which a player shows it


def sampled_frames(video: Path, every: float | None) -> Iterator[Sample]:
    """The first frame of every so many seconds, or with None, all the frames."""
    first, taken = None, -1.0
    for number, showing in enumerate(_showings(video)):
        time = showing.shown.start
        first = time if first is None else first
        if (interval := (time - first + ROUNDING_SECONDS) // every if every else number) > taken:
            taken = interval
            yield Sample(number, showing.image(), time)


def estimated_samples(video: Path, every: float | None) -> int:
    """About how many `sampled_frames` gives, by what the file states. A stream may state 0."""
    with _opened(video) as container:
        stream, seconds = _picture_in(video, container), (container.duration or 0) / av.time_base
        frames: int = stream.frames or round(seconds * (stream.guessed_rate or USUAL_RATE))
    return min(frames, math.ceil(seconds / every)) if every else frames


def frames_at(video: Path, times: Iterable[float]) -> Iterator[Image.Image | None]:
    """The frame at each of the times, which must rise, or None after the video's end."""
    with closing(_showings(video)) as showings:
        showing: Showing | None = next(showings)
        for seconds in times:
            while showing and showing.end <= seconds + ROUNDING_SECONDS:
                showing = next(showings, None)
            yield showing.image() if showing else None


def _showings(video: Path) -> Generator[Showing, None, None]:
    with _opened(video) as container:
        yield from _played(video, container)


@contextmanager
def _opened(video: Path) -> Iterator[Any]:
    try:
        with video.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        raise LogitbankError(f"{video} is not a video that can be read ({error}).") from None


def _picture_in(video: Path, container: Any) -> Any:
    moving = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
    if not moving or not moving[0].codec_context:
        raise LogitbankError(f"{video} has no picture.")
    return moving[0]


def _played(video: Path, container: Any) -> Iterator[Showing]:
    stream = _picture_in(video, container)
    screen, decoder = Screen(stream), Decoder(container, stream)
    frames = iter(decoder)
    before, shown = None, next(frames, None)
    if not shown:
        raise LogitbankError(f"{video} has no frames that can be decoded.")
    try:
        for after in frames:
            yield Showing(screen, before, shown, after, after.start)
            before, shown = shown, after
        # Some containers count their duration from zero, and not from their start.
        start, stated = (
            (t or 0) / av.time_base for t in (container.start_time, container.duration)
        )
        if stated > max(0, start) + decoder.end + RESTART_SECONDS:
            log.warning("%s breaks off at %.1f s of its %.1f s.", video, decoder.end, stated)
        yield Showing(screen, before, shown, None, decoder.end)
    finally:
        if times := list(dict.fromkeys(f"{seconds:.0f} s" for seconds in decoder.damaged_at)):
            log.warning(
                "%s is damaged near %s. The frames that could not be decoded were skipped, and "
                "those just after them may be smeared.",
                video,
                ", ".join(times if len(times) <= 10 else [*times[:9], f"\u2026 {times[-1]}"]),
            )


def _margins_of(stream: Any) -> tuple[int, ...]:
    """The pixels that the container crops at the left, right, top and bottom.

    The decoder crops what the codec says. PyAV gives the container's only in FFmpeg's summary.
    """
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        summary = stream.container.dumps_format()
    finally:
        av.logging.set_level(level)
    of_stream = rf"Stream #0:{stream.index}\b(?:(?!Stream #).)*?"
    found = re.search(rf"(?is){of_stream}Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", summary)
    return tuple(map(int, found.groups())) if found else (0, 0, 0, 0)


def _form(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    """The image, mirrored and turned as the frame's display matrix says."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if a * d < b * c:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(round(math.degrees(math.atan2(-b, a))), expand=True)
