"""The readers, on small made-up files in each published layout."""

import json
import shutil
from pathlib import Path
from unittest import mock

import build_stream
import h5py
import numpy as np
import pytest
from helpers import REPOSITORY, contents, noise_image, read_csv, write_csv
from PIL import Image
from projects import run, run_stages, set_params, step_of, students_trained

from logitbank.cache.features import Features
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.data.task import OVERLAP_NOTE, read_task
from logitbank.pipeline.defaults import PAPER_ANSWERS, RESNET

DAISI = REPOSITORY.parent / "shared/data/daisi/daisi_data.csv"


def lay(files, root="source"):
    """Text is written as it is. A number seeds an image or a features file."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif path.suffix == ".hdf5":
            with h5py.File(path, "w") as file:
                file["visual_features"] = features(content)
        else:
            noise_image(path, content)


def features(seed):
    return np.random.default_rng(seed).random((25, 512), np.float32)


def imported(layout, source="source", out="task"):
    assert run("import", layout, source, "--out", out) == 0
    return [(Path(r.image).stem, r.answer, r.split, r.box) for r in read_task(out).rows]


def test_endovis18_joins_by_name_and_reports_both_sides(capsys):
    lay(
        {
            "seq_1/left_frames/frame007.png": 0,
            "seq_2/left_frames/frame007.png": 1,
            "seq_2/left_frames/frame008.png": 2,
            "seq_1/vqa/Classification/frame007_QA.txt": "\ufeffWhat organ?|kidney\r\n\r\n",
            "seq_2/vqa/Classification/frame007_QA.txt": "State?|Tissue_Manipulation \n",
            "seq_2/vqa/Classification/frame009_QA.txt": "State?|Idle\n",
            "seq_2/vqa/Classification/frame010_QA.txt": "",
            "seq_2/vqa/Sentence/frame007_QA.txt": "State?|it is idle\n",
        }
    )
    rows = imported("endovis18")
    assert rows == [
        ("frame007", "kidney", "test", None),
        ("frame007", "tissue manipulation", "train", None),
    ]
    assert (
        Path("task/images/seq_2/frame007.png").read_bytes()
        == Path("source/seq_2/left_frames/frame007.png").read_bytes()
    )
    assert json.loads(Path("task/source.json").read_text())["unmatched"] == {
        "annotations without an image": ["seq_2/frame009"],
        "images without annotations": ["seq_2/left_frames/frame008.png"],
        "frames without questions": ["seq_2/frame010"],
    }
    assert "annotations without an image: 1 (seq_2/frame009" in capsys.readouterr().out


def test_endovis_boxes_count_from_one_and_are_clipped():
    labels = "Where?|right-top|641, 1, 961, 513\nWhat?|kidney|0,0,1281,1025\n"
    lay({"EndoVis-18-VQLA/seq_2/vqla/label/frame007_QA.txt": labels})
    Path("source/EndoVis-18-VQLA/seq_2/left_frames").mkdir()
    Image.new("RGB", (1280, 1024)).save("source/EndoVis-18-VQLA/seq_2/left_frames/frame007.png")
    assert [box for *_, box in imported("endovis18")] == [(640, 0, 960, 512), (0, 0, 1280, 1024)]
    lay({"left_frames/seq_1_a.jpg": 0, "vqla/label/seq_1_a.txt": labels}, "2017")
    assert imported("endovis17", "2017", "other")[0] == (
        "seq_1_a",
        "right-top",
        "test",
        (16, 0, 24, 12),
    )


def test_an_image_with_a_box_is_decoded_once_and_a_damaged_one_is_named(capsys):
    lay({"left_frames/a.png": 0, "vqla/label/a.txt": "Where?|left|1,1,641,513\n"})
    with mock.patch("PIL.Image.open", wraps=Image.open) as decoding:
        assert run("import", "endovis17", "source", "--out", "task") == 0
    assert decoding.call_count == 1
    lay({"left_frames/a.png": "no image"})
    assert run("import", "endovis17", "source", "--out", "other") == 1
    assert "source/left_frames/a.png is unreadable" in capsys.readouterr().err


def test_endovis17_without_boxes():
    for n in (6, 8):
        lay({f"seq_{n}/left_frames/frame001.png": n, f"seq_{n}/vqa/frame001_QA.txt": "State?|Idle"})
    assert [split for _, _, split, _ in imported("endovis17")] == ["train", "test"]


def test_cholec80_keeps_every_hundredth_frame():
    for video, frame in ((1, 300), (1, 325), (5, 300)):
        lay(
            {
                f"Classification/{video}/{frame}_qa.txt": "how many?|2",
                f"cropped_images/{video}/{frame}.png": video,
            }
        )
    assert imported("cholec80") == [("300", "2", "train", None), ("300", "2", "test", None)]


def test_vqa_med_has_four_types_and_several_accepted_answers():
    lay(
        {
            "Training/All_QA_Pairs_train.txt": "synpic1|what is abnormal?|a long story",
            "Training/QAPairsByCategory/C2_Plane_train.txt": "synpic1|which plane?|axial",
            "Training/QAPairsByCategory/C4_Abnormality_train.txt": "synpic1|abnormal?|a cyst",
            "Val/QAPairsByCategory/C3_Organ_val.txt": "synpic2|organ?|lung, mediastinum, pleura",
            "Test/VQAMed2019_Test_Questions_w_Ref_Answers.txt": (
                "synpic3|organ|organ?|breast#skull\nsynpic3|abnormality|what?|(large) cyst"
            ),
            **{f"images/synpic{n}.jpg": n for n in (1, 2, 3)},
        }
    )
    imported("vqa-med")
    assert {(r.answer, r.also_accepted, r.type, r.split) for r in read_task("task").rows} == {
        ("axial", (), "plane", "train"),
        ("a cyst", (), "abnormality", "train"),
        ("lung, mediastinum, pleura", (), "organ", "val"),
        ("breast", ("skull",), "organ", "test"),
        ("(large) cyst", ("cyst",), "abnormality", "test"),
    }
    only = "--only=type=Plane", "--only=type=organ"
    assert run("import", "vqa-med", "source", "--out", "task", *only) == 0
    assert sorted(row.type for row in read_task("task").rows) == ["organ", "organ", "plane"]


def radiology_rows(image, *answers, **more):
    return [
        {**image, "question": f"Q{n}?", "answer": answer, "answer_type": "CLOSED ", **more}
        for n, answer in enumerate(answers)
    ]


def test_vqa_rad_in_both_of_its_releases():
    train = radiology_rows({"image_name": "synpic1.jpg"}, "Yes", 2, phrase_type="para")
    test = radiology_rows({"image_name": "synpic1.jpg"}, "No", phrase_type="test_para")
    lay({"data/trainset.json": json.dumps(train), "data/testset.json": json.dumps(test)})
    lay({"VQA_RAD Dataset Public.json": json.dumps(train + test)}, "original")
    for root in ("source", "original"):
        lay({"any folder/synpic1.jpg": 0}, root)
        rows = [row[1:3] for row in imported("vqa-rad", root)]
        assert rows == [("yes", "train"), ("2", "train"), ("no", "test")]
        task = read_task("task")
        assert task.declares_overlap and {row.type for row in task.rows} == {"closed"}


def test_slake_leaves_out_a_blank_row_and_never_takes_a_mask(capsys):
    for n, name in enumerate(["train", "validate", "test"]):
        image = {"img_name": f"xmlab{n}/source.jpg"}
        rows = radiology_rows(image, "CT", "", q_lang="en") + radiology_rows(
            image, "肺", q_lang="zh"
        )
        lay({f"{name}.json": json.dumps(rows), f"imgs/xmlab{n}/source.jpg": n})
        lay({f"imgs/xmlab{n}/mask.png": 9})
    assert [row[:3] for row in imported("slake")][-2:] == [
        ("source", "ct", "test"),
        ("source", "肺", "test"),
    ]
    assert (
        "rows with an empty question or answer: 3 (train.json, record 2" in capsys.readouterr().out
    )
    assert run("import", "slake", "source", "--out", "task", "--only", "q_lang=en") == 0
    assert [row.split for row in read_task("task").rows] == ["train", "val", "test"]


def test_daquar_is_split_by_its_lists_of_images(capsys):
    asked = ["what is it,garbage_bin,image1", 'what is on it,"book, lamp",image2', "how,2,image3"]
    lay({"data.csv": "\n".join(["question,answer,image_id", *asked])})
    lay({"train_images_list.txt": "image2\r\n", "test_images_list.txt": "image1"})
    lay({f"images/image{n}.png": n for n in (1, 2, 3)})
    found = [row[:3] for row in imported("daquar")]
    assert found == [("image2", "book, lamp", "train"), ("image1", "garbage bin", "test")]
    assert "annotated images that neither list has: 1 (image3" in capsys.readouterr().out
    for listed, cause in {"image1\nimage2": "image2 is in both lists", "\n": "no images"}.items():
        lay({"test_images_list.txt": listed})
        assert run("import", "daquar", "source", "--out", "task") == 1
        assert cause in capsys.readouterr().err


def test_pitvqa_is_grouped_and_split_by_video():
    said = "Which phase?|sellar\nWhich tool?|no_visible_instrument\n"
    for n in (1, 2):
        lay({f"QA/video_0{n}/00000.txt": "", f"QA/video_0{n}/00001.txt": said})
        lay({f"images/video_0{n}/00001.png": n})
    assert [row[1:3] for row in imported("pitvqa")] == [("sellar", "train"), ("sellar", "test")]
    assert [row.group for row in read_task("task").rows] == ["pitvqa/video_01", "pitvqa/video_02"]


def test_ssg_vqa_is_read_from_each_files_third_line():
    said = "Anatomy?|liver, gut\n\nTools?|hook\nAt the top?|liver|[157.0, 60.0]\n"
    said += "How many?|1|one_hop.json|count|NA\nAction?|dissect\n"
    for n, video in enumerate(["VID01", "VID02", "VID04"]):
        lay({f"qa_txt/{video}/5.txt": said, f"CholecT45/data/{video}/000005.png": n})
    for out in ("source/first", "source/second"):
        assert [row[1] for row in imported("ssg-vqa", out=out)] == 3 * ["liver", "1", "dissect"]
    rows = read_task("source/second").rows
    assert [row.type for row in rows[:3]] == ["", "count", ""]
    found = [(row.group, row.split) for row in rows[::3]]
    assert found == [("VID01", "val"), ("VID02", "test"), ("VID04", "train")]
    lay({"Classification/4/0_QA.txt": "Phase?|preparation", "cropped_image/4/0.png": 3}, "other")
    imported("cholec80", "other")
    assert read_task("task").rows[0].group == rows[-1].group


@pytest.mark.parametrize(
    ("layout", "questions", "image", "split"),
    [
        ("cholec80", "Classification/video05/0_QA.txt", "cropped_image/video05/0.png", "test"),
        ("endovis18", "seq_01/vqa/Classification/f_QA.txt", "seq_01/left_frames/f.png", "test"),
        ("vqa-med", "C1_Modality_validation.txt", "f.jpg", "val"),
    ],
)
def test_a_held_out_part_is_not_trained_on_under_another_spelling(layout, questions, image, split):
    lay({questions: "f|Which?|ct" if layout == "vqa-med" else "Which?|ct", image: 0})
    assert [row[2] for row in imported(layout)] == [split]


@pytest.mark.parametrize("label", ["vqla/label/frame1.txt", "seq_1/vqa/frame1_QA.txt"])
def test_the_two_endovis_sets_in_one_folder_stay_apart(label, capsys):
    box = "|1,1,9,9" if "label" in label else ""
    home = label.partition("vq")[0]
    lay({f"17/{label}": f"Set?|seventeen{box}", f"17/{home}left_frames/frame1.png": 0})
    lay({"18/seq_1/vqla/label/frame1_QA.txt": "Set?|eighteen|1,1,9,9"})
    lay({"18/seq_1/left_frames/frame1.png": 1})
    for layout, answer in (("endovis17", "seventeen"), ("endovis18", "eighteen")):
        assert [row[1] for row in imported(layout)] == [answer]
    assert run("import", "endovis17", "source/18", "--out", "other") == 1
    assert "Use the format endovis18" in capsys.readouterr().err


def test_one_missing_frame_is_named_and_the_others_keep_their_images(capsys):
    for n in range(3):
        lay({f"seq_2/vqa/Classification/f{n}_QA.txt": "A?|b", f"seq_2/left_frames/f{n}.png": n})
        lay({f"seq_2/vqa/img_features/5x5/f{n}.hdf5": n})
    Path("source/seq_2/left_frames/f1.png").unlink()
    assert [row[0] for row in imported("endovis18")] == ["f0", "f2"]
    assert "looked for as seq_2/left_frames/f1.png" in capsys.readouterr().out
    assert all(row.path.is_file() for row in read_task("task").rows)


@pytest.mark.parametrize("image", ["seq_2/left_frames/0.png", "seq_2/stills/frame0.png"])
def test_images_under_other_names_are_shown_beside_the_expected_one(image, capsys):
    lay({"seq_2/vqa/Classification/frame0_QA.txt": "A?|b", image: 0})
    assert run("import", "endovis18", "source", "--out", "task") == 1
    message = capsys.readouterr().err
    assert "as seq_2/left_frames/frame0.png, at any depth in source" in message and image in message


def lay_stream_sources():
    box = "<bndbox><xmin>0</xmin><ymin>60</ymin><xmax>50</xmax><ymax>120</ymax></bndbox>"
    size = "<size><width>200</width><height>120</height></size>"
    tool = f"<a>{size}<object><name>SpecimenBag</name>{box}</object></a>"
    for n, name in enumerate(["v01_1", "v01_2", "v02_1", "v10_1"]):
        lay({f"m2cai16/Annotations/{name}.xml": tool, f"m2cai16/JPEGImages/{name}.jpg": n})
    words = {
        "instrument": "hook",
        "verb": "null_verb",
        "target": "cystic_duct",
        "phase": "carlot-triangle",
    }
    labels = {
        "categories": {kind: {"0": word} for kind, word in words.items()},
        "annotations": {
            "16": [[0, 0, 1, 0.5, 0, 0.25, 0.5, 0, 0, 1, -1, -1, -1, -1, 0]],
            "17": [[-1] * 15],
        },
    }
    for n, video in enumerate(["VID68", "VID70"]):
        lay(
            {
                f"cholect50/labels/{video}.json": json.dumps(labels),
                f"cholect50/videos/{video}/000016.png": n,
            }
        )
    polyp = {"xmin": 0, "ymin": 0, "xmax": 5, "ymax": 4}
    records = {
        name: {"width": 10, "height": 10, "bbox": [polyp] * count}
        for name, count in (("p", 1), ("q", 2))
    }
    lay(
        {
            "kavsir_bboxes.json": json.dumps(records),
            "images/p.jpg": 0,
            "images/q.jpg": 1,
            "train.txt": "p",
            "val.txt": "q",
        },
        "source/kvasir-seg",
    )
    for split, count in (("train", 241), ("val", 1)):
        lines = "".join(f"{split}{n}|plane?|axial\n" for n in range(2 * count))
        lay(
            {f"C2_Plane_{split}.txt": lines, **{f"{split}{n}.jpg": n for n in range(2 * count)}},
            "source/vqa-med-2019",
        )


def test_the_sources_of_the_benchmark():
    lay_stream_sources()
    tools = imported("m2cai16", "source/m2cai16", "tools")
    assert read_task("tools").rows[0].group == "m2cai16/v01"
    assert [row[1:] for row in tools[:4]] == [
        ("left-bottom", "train", (0, 12, 8, 24)),
        ("specimen bag", "train", (0, 12, 8, 24)),
        ("yes", "train", None),
        ("no", "train", None),
    ]
    assert {row[0]: row[2] for row in tools} == {"v01_1": "train", "v01_2": "val", "v10_1": "test"}
    actions = imported("cholect50", "source/cholect50", "actions")
    assert [row[1] for row in actions[:4]] == ["idle", "right-top", "cystic duct", "calot triangle"]
    assert actions[0][2:] == ("test", (16, 0, 24, 12))
    polyps = [row[1:3] for row in imported("kvasir-seg", "source/kvasir-seg", "polyps")]
    assert polyps == [("no", "train"), ("left-top", "train"), ("medium", "train"), ("yes", "test")]

    build_stream.main(["source", "stream", "--unlabelled"])
    assert [task.name for task in sorted(Path("stream").iterdir())] == build_stream.NAMES
    radiology = read_task("stream/4-radiology")
    assert [len(radiology.split(split)) for split in ("train", "val", "test")] == [41, 50, 1]


def lay_lmt_table(name, root, first_seed):
    chance = np.random.default_rng(first_seed)
    records = [
        {
            "q": f"Is {n} there? ",
            "labels": 18 + n % 2,
            "t5_loss": json.dumps((9 * chance.random(40)).tolist()),
            "path": n,
            "type": "train" if n < 7 else "val",
        }
        for n in range(1, 9)
    ]
    where = (
        "data/{0}/vqa/img_features/5x5/{0}.hdf5"
        if name != "data.csv"
        else "vqa/img_features/5x5/{0}.hdf5"
    )
    lay({where.format(n): first_seed + n for n in range(1, 9)}, root)
    write_csv(Path(root, name), records)
    return np.float32([json.loads(record["t5_loss"]) for record in records])


@pytest.mark.slow
def test_the_authors_features_and_scores_train_with_no_image_and_no_model(
    task, monkeypatch, capsys
):
    monkeypatch.setattr("logitbank.pipeline.runtime.model_files.ModelFiles.find", None)
    lay(
        {
            "seq_2/vqa/Classification/frame001_QA.txt": "A?|Idle\nB?|unheard of",
            "seq_2/vqa/img_features/5x5/frame001.hdf5": 0,
        }
    )
    lay_lmt_table("daisi_data.csv", "daisi", 10)
    losses = lay_lmt_table("data.csv", "lrsp", 20)
    for layout, source in (("endovis18", "source"), ("daisi", "daisi"), ("lrsp", "lrsp")):
        imported(layout, source, f"tasks/{layout}")
    assert (
        run(
            "init",
            "p",
            *(f"--task=tasks/{name}" for name in ("endovis18", "daisi", "lrsp")),
            "--method",
            "lmt++",
        )
        == 0
    )
    monkeypatch.chdir("p")
    set_params(train={"epochs": 1})
    run_stages()
    step = step_of(3)
    rows = step.rows("train")
    np.testing.assert_array_equal(
        Features(step.features("train")).read([rows[2].image_key])[0], features(23)
    )
    assert Store(step.vlm_store).teacher["kind"] == "imported"
    best = np.array([1, 18, 19])[losses[:6, [1, 18, 19]].argmin(1)]
    assert step.weights("lmt++", 0)["acc_llm"] == pytest.approx(np.mean(best == [19, 18] * 3))
    assert len(read_csv(Path("results/summary.csv"))) == 3

    lay({"vqa/img_features/5x5/1.hdf5": 99}, "../lrsp")
    imported("lrsp", "../lrsp", "../tasks/lrsp")
    capsys.readouterr()
    run_stages()
    assert students_trained(capsys.readouterr().err) == [0, 0, 1]

    assert run("add-task", task) == 0 and run("survey") == 1
    assert "cannot be mixed" in capsys.readouterr().err
    set_params(features={"encoder": RESNET})
    assert run("survey") == 1 and "imported without images" in capsys.readouterr().err


@pytest.mark.skipif(
    not DAISI.exists(), reason="the authors' DAISI table is not beside the checkout"
)
def test_the_real_daisi_table():
    assert len(imported("daisi", DAISI)) == 545
    rows, store = read_task("task").split("train"), Store("task/teacher.zarr")
    assert store.accuracy == 222 / 431 and store.keys == [row.key for row in rows]
    best = store.read(store.keys, PAPER_ANSWERS[:20], "loss").argmin(1)
    assert (
        sum(answer_name(PAPER_ANSWERS[n]) == row.answer for n, row in zip(best, rows, strict=True))
        == 228
    )


def test_a_table_under_other_names_keeps_its_text():
    lay(
        {
            "frames/a.png": 0,
            "sheet.csv": "File;Prompt;answer;Label\nframes\\a.png;=Where?;wrong;NA\n",
        }
    )
    columns = ["--column=image=File", "--column=question=prompt", "--column=answer=Label"]
    assert run("import", "table", "source/sheet.csv", "--out", "task", *columns) == 0
    assert read_csv(Path("task/qa.csv"))[0]["question"] == "'=Where?"
    assert [(row.question, row.answer) for row in read_task("task").rows] == [("=Where?", "na")]


@pytest.mark.parametrize(
    ("layout", "files", "cause"),
    [
        ("endovis18", {"notes.txt": ""}, "holds nothing like"),
        (
            "endovis18",
            {"seq_2/vqa/Classification/f_QA.txt": "A?|b"},
            "No annotated frame has",
        ),
        (
            "endovis18",
            {"seq_2/vqa/Classification/f_QA.txt": "\nA?"},
            "f_QA.txt, line 2, needs 2 parts",
        ),
        (
            "daisi",
            {"daisi_data.csv": "q,labels,t5_loss,path,type\nA?,1,print(1),1,train"},
            "line 2, does not",
        ),
        ("m2cai16", {"Annotations/v01_1.xml": "<a>"}, "v01_1.xml does not have the published form"),
        ("endovis", {"notes.txt": ""}, "Did you mean"),
    ],
)
def test_a_wrong_source_is_named(capsys, layout, files, cause):
    lay(files)
    assert run("import", layout, "source", "--out", "task") == 1
    assert cause in capsys.readouterr().err and not Path("task").exists()


def test_an_edited_task_is_never_replaced():
    lay({"seq_2/left_frames/f.png": 0, "seq_2/vqa/Classification/f_QA.txt": "A?|b"})
    assert imported("endovis18") == imported("endovis18")
    Path("task/qa.csv").write_text(Path("task/qa.csv").read_text().replace(",b,", ",corrected,"))
    before = contents(Path("task"))
    assert (
        run("import", "endovis18", "source", "--out", "task") == 1
        and contents(Path("task")) == before
    )


def test_a_stray_picture_does_not_displace_the_scored_rows():
    lay_lmt_table("data.csv", "source", 0)
    shutil.rmtree("source/vqa")
    lay({"holiday/1.png": 0})
    assert len(imported("lrsp")) == 8


def test_a_table_with_a_bad_row_is_not_imported(capsys):
    lay({"a.png": 0, "sheet.csv": "Title\n\nimage,question,answer,split\na.png,A?,b,holdout\n"})
    assert run("import", "table", "source/sheet.csv", "--out", "task") == 1
    assert "line 4: the split is 'holdout'" in capsys.readouterr().err and not Path("task").exists()


def test_a_published_split_that_overlaps_is_declared_and_a_table_of_your_own_is_not(capsys):
    for sequence in (1, 2):
        questions = f"seq_{sequence}/vqa/Classification/f_QA.txt"
        lay({f"seq_{sequence}/left_frames/f.png": sequence, questions: "A?|b"})
    imported("endovis18")
    assert not read_task("task").declares_overlap
    lay({"seq_2/left_frames/f.png": 1})
    imported("endovis18")
    assert "1 test image is also in train" in capsys.readouterr().out and run("check", "task") == 0
    assert run("import", "table", "task/qa.csv", "--out", "own") == 0 and run("check", "own") == 1

    Path("task", OVERLAP_NOTE).unlink()
    assert run("check", "task") == 1
    # As an import that did not look for overlap wrote it.
    note = json.loads(Path("task/source.json").read_text())
    del note["overlap"]
    Path("task/source.json").write_text(json.dumps(note))
    assert run("check", "task") == 0
