"""Images with more than 8 bits or more than one page, and the keys that images get."""

import io
import json
import struct
import time
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import write_csv
from PIL import Image, TiffImagePlugin

from logitbank.cache import digests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import file_digest, row_key
from logitbank.pipeline.data.images import stills
from logitbank.pipeline.data.images.stills import load_image, read_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import ImageKeys, read_task
from logitbank.pipeline.lvlm.conversations.files import read_conversations
from logitbank.pipeline.vlm.adapters.adapter import LvlmModel

FILE = Path("image")
SCENE = np.random.default_rng(0).integers(0, 256, (5, 7, 3))
SCENE[0, 0], SCENE[0, 1] = 0, 255
GREY = SCENE[..., :1]


def tiff(samples, order="<", planar=False, bits=16, body=None, **more):
    """Uncompressed, with one strip for each plane. `more` has tags, as t274=6."""
    height, width, channels = samples.shape
    body = (
        body or (samples.transpose(2, 0, 1) if planar else samples).astype(f"{order}u2").tobytes()
    )
    strips = channels if planar else 1
    size = len(body) // strips
    tags = {256: [width], 257: [height], 258: [bits] * channels, 259: [1], 277: [channels]}
    tags |= {262: [2 if channels > 2 else 1], 278: [height], 284: [2 if planar else 1]}
    tags |= {273: [8 + n * size for n in range(strips)], 279: [size] * strips}
    tags |= {338: [2]} if channels in (2, 4) else {}
    tags |= {int(name[1:]): [value] for name, value in more.items()}
    entries = b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), packed)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def by_ffmpeg(samples, codec="png", order="be", **options):
    height, width, channels = samples.shape
    frame = av.VideoFrame(
        width, height, ("gray16", "ya16", "rgb48", "rgba64")[channels - 1] + order
    )
    lines = np.zeros((height, frame.planes[0].line_size // 2), ">u2" if order == "be" else "<u2")
    lines[:, : width * channels] = samples.reshape(height, -1)
    frame.planes[0].update(lines.tobytes())
    return encoded(frame, codec, **options)


def encoded(frame, codec, **options):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.options = options
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def pnm(samples, highest=65535):
    height, width, channels = samples.shape
    header = f"P{5 if channels == 1 else 6}\n# 255\n{width} {height}\n{highest}\n"
    return header.encode() + samples.astype(">u2").tobytes()


def read(content):
    """The pixels, and whether the key is the file's digest, as every key of version 0.1.0 was."""
    FILE.write_bytes(content)
    image, key = read_image(FILE)
    return np.asarray(image), key == file_digest(FILE)[:32]


def in_colour(samples):
    return np.broadcast_to(samples, (*samples.shape[:2], 3))


FORMATS = {
    "png": (by_ffmpeg, (1, 2, 3, 4)),
    "tiff": (tiff, (1, 2, 3, 4)),
    "big-endian tiff": (lambda samples: tiff(samples, ">"), (1, 2, 3, 4)),
    "lzw tiff": (lambda s: by_ffmpeg(s, "tiff", "le", compression_algo="lzw"), (1, 2, 3, 4)),
    "planar tiff": (lambda samples: tiff(samples, planar=True), (3,)),
    "pnm": (pnm, (1, 3)),
    "jpeg 2000": (lambda s: by_ffmpeg(s, "jpeg2000", "le", pred="dwt53"), (1, 3)),
}


@pytest.mark.parametrize(
    ("form", "channels"), [(form, n) for form, (_, counts) in FORMATS.items() for n in counts]
)
def test_every_depth_in_a_16_bit_file_spans_black_to_white(form, channels):
    scene = SCENE if channels > 2 else GREY
    for bits in (8, 10, 12, 14, 16):
        samples = scene << (bits - 8)
        if channels in (2, 4):
            samples = np.dstack([samples, np.full_like(GREY, 65535)])
        pixels, same_key = read(FORMATS[form][0](samples))
        if bits == 16 and same_key:
            with Image.open(FILE) as opened:
                before = np.asarray(opened)
            before = before[..., :3] if before.ndim == 3 else before[..., None] >> 8
            np.testing.assert_array_equal(pixels, in_colour(before))
        # Pillow rounds in some formats.
        np.testing.assert_allclose(pixels, in_colour(scene), atol=1 if same_key else 0)
        was_refused = (form, channels) == ("pnm", 1) or ("tiff" in form and channels == 2)
        assert same_key == (bits == 16 and not was_refused and form != "planar tiff")


@pytest.mark.parametrize("scene", [GREY, SCENE])
def test_black_and_dark_widened_images_stay_as_they_were(scene):
    for dark in (0 * scene, scene // 8):
        pixels, same_key = read(by_ffmpeg(dark * 257))
        assert same_key and (pixels == dark).all()


LARGE_SCENE = np.tile(SCENE, (8, 8, 1))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("label", [[65535], [4096] * 20, [65535, 65535, 41000, 20000]])
def test_a_burnt_in_label_is_white_and_darkens_nothing(channels, label):
    scene = LARGE_SCENE[..., :channels].copy()
    samples = scene << 4
    samples[0, : len(label)], scene[0, : len(label)] = np.array(label)[:, None], 255
    pixels, same_key = read(by_ffmpeg(samples))
    assert (pixels == scene).all() and not same_key


@pytest.mark.parametrize("channels", [1, 3])
def test_a_dark_16_bit_image_with_a_highlight_stays_as_it_was(channels):
    samples = LARGE_SCENE[..., :channels] << 4
    samples[0, :5] = np.array([5000, 9000, 20000, 40000, 65535])[:, None]
    pixels, same_key = read(by_ffmpeg(samples))
    assert (pixels == samples >> 8).all() and same_key


@pytest.mark.parametrize("offset", [0, 32768])
def test_ct_is_windowed_with_or_without_a_sign_and_despite_padding_or_a_label(offset):
    values = np.array([-32768, 32767, *[-1024, -205, 3071] * 40])[None, :, None] + offset
    pixels, same_key = read(tiff(values, t339=1 if offset else 2))
    assert pixels[0, :5, 0].tolist() == [0, 255, 0, 51, 255] and not same_key


@pytest.mark.parametrize("values", [[32768, 32768], [0, 32768], [120 * 257, 130 * 257]])
def test_plain_mid_grey_is_no_ct(values):
    pixels, same_key = read(tiff(np.array(values)[None, :, None]))
    assert pixels[0, :, 0].tolist() == [value >> 8 for value in values] and same_key


def test_a_stated_depth_is_believed_however_dark_the_image():
    dark = np.array([[[0], [800]]])
    for content in (tiff(dark, bits=12, body=b"\x00\x03\x20\x00"), pnm(dark, 4095)):
        assert read(content)[0][0, :, 0].tolist() == [0, 50]


@pytest.mark.parametrize(("bits", "highest"), [(12, 254), (12, 255), (16, 255)])
def test_white_stays_white_in_colour_jpeg_2000(bits, highest):
    scene = SCENE.clip(0, highest)
    samples = np.where(scene == 255, 2**bits - 1, scene << (bits - 8)).astype(np.uint16)
    if bits == 16:
        content = by_ffmpeg(samples, "jpeg2000", "le", pred="dwt53")
    else:
        content = encoded(av.VideoFrame.from_ndarray(samples, "gbrp12le"), "jpeg2000", pred="dwt53")
    pixels, same_key = read(content)
    assert (pixels == scene).all() and same_key == (highest < 255)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([-1024, -205, 3071], [0, 51, 255]),
        ([-32768, -1024, -205, 3071], [0, 0, 51, 255]),
        ([-32768, -16384, 32767], [0, 64, 255]),
        ([0, 2048, 4095], [0, 128, 255]),
        ([0, 16384, 32767], [0, 128, 255]),
        ([-5, -5], [0, 0]),
    ],
)
def test_signed_values_span_black_to_white(order, values, shown):
    pixels, _ = read(tiff(np.array(values)[None, :, None], order, t339=2))
    assert pixels[0, :, 0].tolist() == shown


def test_signed_jpeg_2000_spans_black_to_white():
    stored = np.array([[-1024, -205, 3071]], np.int16).view(np.uint16)
    Image.fromarray(stored).save(FILE, "JPEG2000", signed=True)
    assert read(FILE.read_bytes())[0][0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("order", "<>")
def test_a_radiograph_with_white_as_zero_is_inverted(order):
    pixels, same_key = read(tiff(GREY << 8, order, t262=0))
    assert (pixels == 255 - GREY).all() and not same_key


@pytest.mark.parametrize("scene", [GREY, SCENE])
def test_a_rescaled_image_is_turned_upright(scene):
    np.testing.assert_array_equal(read(tiff(scene << 4, t274=6))[0], in_colour(np.rot90(scene, -1)))


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_transparency_is_laid_on_white_at_any_depth(opaque):
    samples = np.array([[[2048, opaque], [4095, opaque], [0, 0]]])
    assert read(by_ffmpeg(samples))[0][0, :, 0].tolist() == [128, 255, 255]


def save_frames(form, *sizes):
    first, *others = (Image.new("RGB", size, (90 * n, 0, 0)) for n, size in enumerate(sizes))
    first.save(FILE, form, save_all=True, append_images=others)


@pytest.mark.parametrize("form", ["TIFF", "GIF", "PNG", "WEBP"])
def test_several_pages_or_frames_are_refused(form):
    save_frames(form, (32, 24), (32, 24))
    with pytest.raises(LogitbankError, match="as a file of its own"):
        read_image(FILE)
    save_frames(form, (32, 24))
    assert read(FILE.read_bytes())[1]


def test_previews_are_not_pages():
    for form, preview in [("MPO", (32, 24)), ("TIFF", (8, 6))]:
        save_frames(form, (32, 24), preview)
        pixels, same_key = read(FILE.read_bytes())
        assert same_key and pixels.shape == (24, 32, 3)
    with TiffImagePlugin.AppendingTiffWriter(content := io.BytesIO()) as file:
        for size, kind in [((32, 24), 0), ((20, 20), 1)]:
            Image.new("L", size).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
        assert read(content.getvalue())[0].shape == (24, 32, 3)
    save_frames("TIFF", (8, 6), (32, 24))
    with pytest.raises(LogitbankError, match="2 pages"):
        read_image(FILE)


@pytest.fixture
def remembered(tmp_path, bank, monkeypatch):
    """Makes a task of FILE, whose digest the bank knows, as version 0.1.0 left it."""
    monkeypatch.setattr(digests, "SETTLED_NS", -time.time_ns())

    def make():
        write_csv(Path("qa.csv"), [{"image": FILE, "question": "What?", "answer": "bone"}])
        with bank.digests(tmp_path) as known:
            return known.of(tmp_path.resolve() / FILE)[:32]

    return make


def test_a_remembered_file_gets_its_new_key_and_is_decoded_once(remembered, bank, monkeypatch):
    FILE.write_bytes(by_ffmpeg(GREY << 4))
    old_key = remembered()
    (row,) = read_task(".", bank).rows
    assert row.image_key != old_key and load_image(row).getextrema()[0] == (0, 255)
    assert ImageKeys(row.folder, bank.digests(row.folder)).of_file(row.image) == old_key
    with pytest.raises(LogitbankError, match="Run again"):
        load_image(Row(row.folder, row.image, old_key, ""))

    monkeypatch.setattr(stills, "decode", lambda *_: pytest.fail("decoded again"))
    assert read_task(".", bank).rows == [row]
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "Bone."}]
    Path("talks.json").write_text(json.dumps([{"image": row.image, "conversations": turns}]))
    (talk,) = read_conversations(Path("talks.json"), None, bank)
    assert talk.turns[0].parts[0].image_key == row.image_key


def test_a_remembered_file_with_several_pages_is_refused(remembered, bank):
    save_frames("TIFF", (32, 24), (32, 24), (32, 24))
    remembered()
    with pytest.raises(LogitbankError, match="3 pages"):
        read_task(".", bank)


def test_a_model_that_lists_an_image_by_its_files_digest_has_seen_it(remembered):
    FILE.write_bytes(by_ffmpeg(GREY << 4))
    old_key, rows = remembered(), read_task(".").rows
    model = LvlmModel.__new__(LvlmModel)
    for listed, asked in ([old_key], []), ([], [row_key(old_key, "What?")]):
        model.trained_images, model.about = listed, {"held_rows": asked}
        assert model.tuned_on(rows) == rows and model.tuned_on(rows, apart_from=rows) == []
    model.trained_images, model.about = ["0" * 32], {}
    assert model.tuned_on(rows) == []
