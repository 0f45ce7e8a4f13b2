"""The frame at a time, in each container, and the transcript that goes with a video."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.video import frames_at
from logitbank.pipeline.generation.narration import (
    DUPLICATE_BELOW,
    DistinctFrames,
    Segment,
    read_segments,
    transcript_of,
)

SRT = "1\n00:00:01,000 --> 00:00:05,000\nThe hook lifts.\n"
VTT = "WEBVTT\n\n00:01.000 --> 00:05.000\nThe hook lifts.\n"


def film(path, codec, ticks):
    """Each frame is as bright as twice its tick, of which there are 25 in a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, width=64, height=64, pix_fmt="yuv420p")
        for tick in ticks:
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 64), 3 * (2 * tick,)))
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def ticks_at(video, times):
    return [image and np.mean(image) / 2 for image in frames_at(video, times)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mpg", "mp4", "ts", "mkv")),
        *(("a.mpg", "mpeg2video"), ("a.avi", "mpeg4")),
    ],
)
def test_the_frame_is_the_one_that_a_player_shows(name, codec):
    *shown, beyond = ticks_at(film(name, codec, range(120)), [0, 1, 1, 2.5, 4.7, 6])
    assert shown == pytest.approx([0, 25, 25, 62, 117], abs=1.6) and beyond is None


def test_a_frame_stays_until_the_next_one():
    shown = ticks_at(film("a.mkv", "libx264", [0, 50, 100]), [0.1, 1.9, 2, 3.9, 4])
    assert shown == pytest.approx([0, 0, 50, 50, 100], abs=1.6)


def test_time_goes_on_where_two_recordings_were_joined():
    Path("both.ts").write_bytes(2 * film("a.ts", "mpeg2video", range(100)).read_bytes())
    assert ticks_at(Path("both.ts"), [3, 5]) == pytest.approx([75, 25], abs=1.6)


@pytest.mark.parametrize(
    "names",
    [
        ["talk.srt", "talk.vtt"],
        ["talk.mp4.srt"],
        ["talk.wav.vtt"],
        ["talk.en-US.vtt", "talk.en.srt"],
        ["talk.zh-Hans-en.vtt"],
    ],
)
def test_a_transcript_is_found_under_the_names_that_programs_give_it(names):
    Path("talk.part2.srt").write_text(SRT.replace("hook", "other"))
    for name in names:
        Path(name).write_text(SRT if name.endswith("srt") else VTT)
    assert read_segments(transcript_of(Path("talk.mp4")), 20) == [Segment(1, 5, "The hook lifts.")]


def test_of_two_languages_the_spoken_one_is_taken_if_it_is_marked():
    Path("talk.de.vtt").write_text(VTT.replace("hook", "Haken"))
    Path("talk.en.vtt").write_text(VTT)
    with pytest.raises(LogitbankError, match=r"differ: talk.de.vtt, talk.en.vtt"):
        transcript_of(Path("talk.mp4"))
    Path("talk.en-orig.vtt").write_text(VTT)
    assert transcript_of(Path("talk.mp4")).name == "talk.en-orig.vtt"


@pytest.mark.parametrize("timing", ["0:0:1.0 --> 0:0:9.40", "0:01 --> 0:09.4 align:start"])
def test_times_need_no_padding(timing):
    Path("a.vtt").write_text(f"WEBVTT\n\n{timing}\n<v Speaker 1>At 1:2 it lifts.</v>\n")
    assert read_segments(Path("a.vtt"), 20) == [Segment(1, 9.4, "At 1:2 it lifts.")]


def test_a_frame_is_dropped_only_if_its_pixels_are_near_an_earlier_ones():
    chance, frames, kept = np.random.default_rng(0), DistinctFrames(), []
    scenes = chance.integers(20, 230, (5, 32, 32, 3))
    for _ in range(300):
        # A change of brightness shows in the blocks' means, and noise hardly does.
        noise = chance.integers(-1, 2, scenes[0].shape) * chance.integers(4)
        pixels = scenes[chance.integers(5)] + chance.integers(-9, 10) + noise
        is_new = all(np.abs(pixels - other).mean() >= DUPLICATE_BELOW for other in kept)
        assert frames.admits(Image.fromarray(pixels.astype(np.uint8))) == is_new
        kept += [pixels] * is_new
    assert 20 < len(frames) == len(kept) < 200
