"""DICOM, in files that the tests make, with the levels that the standard gives them."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import holding, write_csv
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import read_image
from logitbank.pipeline.data.task import read_task

PATIENT = "Made^Up"
RAMP = np.array([[0, 1000, 1040, 1080, 4000]], np.uint16)
CT = {"RescaleIntercept": -1000, "RescaleSlope": 1}


def item(**tags):
    made = pydicom.Dataset()
    made.update(tags)
    return made


def save(path, pixels=RAMP, kind="MONOCHROME2", rle=False, **tags):
    made = item(PatientName=PATIENT, SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    made.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    made.update(tags)
    if rle:
        made.compress(pydicom.uid.RLELossless)
    Path(path).parent.mkdir(exist_ok=True)
    made.save_as(path, enforce_file_format=True)
    return Path(path)


WINDOW = {"WindowCenter": [40.5, 900], "WindowWidth": [161, 10]}
TABLE = item(LUTDescriptor=[2, 1040, 16], LUTData=np.uint16([0, 65535]).tobytes())
ENHANCED = item(PixelValueTransformationSequence=[item(**CT)], FrameVOILUTSequence=[item(**WINDOW)])


@pytest.mark.parametrize(
    ("tags", "levels"),
    [
        ({}, [0, 64, 66, 69, 255]),
        ({"PixelPaddingValue": 0}, [0, 0, 3, 7, 255]),
        (CT | WINDOW, [0, 64, 128, 191, 255]),
        (CT | WINDOW | {"rle": True}, [0, 64, 128, 191, 255]),
        (CT | WINDOW | {"kind": "MONOCHROME1"}, [255, 191, 128, 64, 0]),
        (CT | WINDOW | {"VOILUTFunction": "SIGMOID"}, [0, 68, 127, 185, 255]),
        ({"SharedFunctionalGroupsSequence": [ENHANCED]}, [0, 64, 128, 191, 255]),
        ({"VOILUTSequence": [TABLE]}, [0, 0, 0, 255, 255]),
        ({"pixels": np.int16([[-1000, 0, 1000]])}, [0, 128, 255]),
        ({"pixels": np.uint8([[10, 20]])}, [10, 20]),
    ],
)
def test_grey_is_shown_through_its_window(tags, levels):
    TABLE["LUTData"].VR, TABLE["LUTDescriptor"].VR = "OW", "US"
    image, _ = read_image(save("slice", **tags))
    assert np.asarray(image)[0, :, 1].tolist() == levels


def test_colour_and_oblong_pixels():
    red = np.tile(np.uint8([76, 85, 255]), (2, 4, 1))
    image, _ = read_image(save("a.dcm", red, "YBR_FULL", PixelSpacing=[1.5, 0.5]))
    assert (
        image.size == (4, 6) and np.abs(np.subtract(image.getpixel((0, 0)), (255, 0, 0))).max() < 2
    )


def test_it_is_known_by_its_pixels_and_not_by_its_tags():
    keys = [read_image(save("a.dcm", **tags))[1] for tags in ({}, {"PatientName": ""}, WINDOW)]
    assert keys[0] == keys[1] != keys[2]


def test_a_cine_loop_and_a_cut_file_are_refused_without_a_word_of_their_tags():
    with pytest.raises(LogitbankError, match="it has 3 frames"):
        read_image(save("a.dcm", np.stack(3 * [RAMP])))
    content = save("a.dcm").read_bytes()
    for length in (140, len(content) // 2, len(content) - 3):
        Path("a.dcm").write_bytes(content[:length])
        with pytest.raises(LogitbankError, match="unreadable") as raised:
            read_image(Path("a.dcm"))
        assert PATIENT not in str(raised.value)


def test_no_tag_is_copied_into_a_task(server):
    chance = np.random.default_rng(0)
    files = [save(f"in/{name}.dcm", chance.integers(0, 999, (8, 8), np.uint16)) for name in "abc"]
    rows = [
        {"image": name, "question": "Q?", "answer": "a", "split": split}
        for name, split in (("a.dcm", "train"), ("b.dcm", "test"))
    ]
    write_csv(Path("in/qa.csv"), rows)
    Path("in/a.txt").write_text("A grasper.")
    assert run("import", "table", "in/qa.csv", "--out", "task") == 0
    assert run("generate-qa", "in", "--out", "written", *server.options) == 0
    assert run("add-unlabelled", "task", files[2]) == 0
    assert holding([PATIENT.encode()], "task", "written") == []
    copies = [read_image(row.path)[0] for row in read_task("task").with_unlabelled]
    assert copies == [read_image(file)[0] for file in files]
    # A held-out image is known again, whether the task has it as DICOM or as its copy.
    held_out = save("other/again.dcm", pydicom.dcmread(files[1]).pixel_array, PatientName="")
    assert [run("add-unlabelled", task, held_out) for task in ("task", "in")] == [1, 1]
