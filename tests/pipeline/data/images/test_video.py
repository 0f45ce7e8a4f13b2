"""Each frame is the picture that a player shows, also in a video that is partly damaged."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.video import frames_at, sampled_frames
from logitbank.pipeline.importers.unlabelled import source_files

# Red, green, blue and grey quarters, by which each turn and each mirror is told from the others.
QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [128, 128, 128]]], np.uint8)
PICTURE = Image.fromarray(QUARTERS).resize((96, 64), Image.Resampling.NEAREST)


def film(name, images=(PICTURE,), options=None, colours=None, set_up=None, muxing=None, **codec):
    """H.264 at 25 frames a second. `colours` are for the conversion, and `codec` for the tags."""
    with av.open(name, "w", options=muxing or {}) as container:
        stream = container.add_stream("libx264", 25, {"crf": "5", **(options or {})})
        stream.width, stream.height = images[0].size
        for setting, value in codec.items():
            setattr(stream.codec_context, setting, value)
        if set_up:
            set_up(stream)
        for image in images:
            frame = av.VideoFrame.from_image(image).reformat(format="yuv420p", **colours or {})
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def assert_shows(video, wanted, within=4):
    for image in (next(sampled_frames(video, 1))[1], next(frames_at(video, [0]))):
        assert image.size == wanted.size
        assert np.abs(np.array(image, float) - np.array(wanted)).mean() < within


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_oblong_pixels_are_made_square_and_then_turned_and_mirrored(degrees, mirrored):
    video = film(
        "a.mp4",
        set_up=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
        sample_aspect_ratio=Fraction(4, 3),
    )
    turned = PICTURE.resize((128, 64)).rotate(degrees, expand=True)
    assert_shows(video, ImageOps.mirror(turned) if mirrored else turned)


def test_what_the_codec_or_the_container_crops_is_not_shown():
    wanted = PICTURE.crop((10, 4, 90, 64))
    assert_shows(film("a.mp4", options={"x264-params": "crop-rect=10,4,6,0"}), wanted)
    # The clean aperture is a size and its centre's offset. It goes into the boxes that hold avcC.
    content = bytearray(film("b.mp4").read_bytes())
    start, aperture = content.index(b"moov"), (80, 1, 60, 1, 2, 1, 2, 1)
    place = content.index(b"avcC", start) - 4
    content[place:place] = struct.pack(">I4s8i", 40, b"clap", *aperture)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        place = content.index(box, start) - 4
        struct.pack_into(">I", content, place, struct.unpack_from(">I", content, place)[0] + 40)
    Path("b.mp4").write_bytes(content)
    assert_shows(Path("b.mp4"), wanted)


@pytest.mark.parametrize(
    ("lines", "colours", "tags"),
    [
        (64, {"dst_colorspace": "ITU709"}, {"colorspace": 1}),
        (64, {"dst_color_range": "JPEG"}, {"color_range": 2}),
        (720, {"dst_colorspace": "ITU601"}, {"colorspace": 6}),
        (720, {"dst_colorspace": "ITU709"}, {}),
        (576, {"dst_colorspace": "ITU601"}, {}),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(lines, colours, tags):
    green = Image.new("RGB", (32, lines), (40, 200, 40))
    assert_shows(film("a.mp4", [green], colours=colours, **tags), green, within=3)


def test_high_dynamic_range_is_not_washed_out():
    # In PQ, the white of ordinary video is at 58% of the range.
    white = Image.new("RGB", (32, 32), 3 * (148,))
    video = film("a.mp4", [white], color_trc=16, color_primaries=9, colorspace=9)
    assert np.min(next(frames_at(video, [0]))) > 200


@pytest.mark.parametrize("first", ["tff", "bff"])
def test_an_interlaced_frame_is_its_first_field_without_combing(first):
    fields = np.zeros((8, 64, 96, 3), np.uint8)
    for n, field in enumerate(fields):
        field[:, 10 * n : 10 * n + 10] = 255
    woven, later = fields[::2].copy(), slice(first == "tff", None, 2)
    woven[:, later] = fields[1::2, later]
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=96, height=64, pix_fmt="yuv444p")
        stream.codec_context.field_order = {"tff": 2, "bff": 3}[first]
        for picture in woven:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())
    shown = [np.array(image, float) for _, image, _ in sampled_frames(Path("a.mkv"), 0.04)]
    assert np.abs(shown - fields[::2]).mean() < 3 < 20 < np.abs(1.0 * woven - fields[::2]).mean()


def greys(count):
    return [Image.new("RGB", (32, 32), 3 * (3 * n,)) for n in range(count)]


def damaged(numbers):
    video = film("a.mp4", greys(75), {"g": "10", "bf": "0"})
    with av.open(video) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()]
    content = bytearray(video.read_bytes())
    for start, size in (packets[n] for n in numbers):
        content[start : start + size] = size * b"\xff"
    video.write_bytes(content)
    return video


@pytest.mark.parametrize(("number", "near"), [(8, "0 s"), (28, "1 s"), (74, "3 s")])
def test_a_damaged_packet_is_skipped_and_named(caplog, number, near):
    shown = [np.mean(image) / 3 for _, image, _ in sampled_frames(damaged([number]), 1)]
    assert shown == pytest.approx([0, 25, 50], abs=0.7)
    assert f"a.mp4 is damaged near {near}" in caplog.text


def test_a_sound_video_is_read_without_a_word(caplog):
    assert len(list(sampled_frames(film("a.mp4", greys(30)), 0.04))) == 30 and not caplog.text


def test_a_video_that_is_wholly_broken_is_refused():
    with pytest.raises(LogitbankError, match="has no frames that can be decoded"):
        list(sampled_frames(damaged(range(75)), 1))
    Path("b.mp4").write_text("<html>Not found</html>")
    with pytest.raises(LogitbankError, match="is not a video that can be read"):
        list(sampled_frames(Path("b.mp4"), 1))


def test_a_video_that_breaks_off_has_no_frame_for_the_rest_of_its_transcript(caplog):
    video = film("a.mp4", greys(75), {"bf": "0"}, muxing={"movflags": "faststart"})
    with av.open(video) as container:
        end = [packet.pos for packet in container.demux()][25]
    video.write_bytes(video.read_bytes()[:end])
    assert [bool(image) for image in frames_at(video, [0.5, 2.5])] == [True, False]
    assert "a.mp4 breaks off at 1.0 s of its 3.0 s" in caplog.text


def test_a_folders_files_are_taken_or_named(caplog):
    Path("in").mkdir()
    for name in ("a.jp2", "b.MXF", "c.heic"):
        Path("in", name).touch()
    Path("in/IM0001").write_bytes(bytes(128) + b"DICM")
    found = {file.path.name: file.is_video for file in source_files([Path("in")], "")}
    assert found == {"IM0001": False, "a.jp2": False, "b.MXF": True}
    assert "Left out 1 file not named as an image or a video, such as in/c.heic" in caplog.text
