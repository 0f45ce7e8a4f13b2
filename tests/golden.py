"""Golden values: what each computation gives for fixed inputs, at its version.

After you raise a number in pipeline/versions.py, record the new values: `python tests/golden.py`.
"""

import contextlib
import json
import re
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tiny_contrastive
import tiny_encoders
import tiny_models
import torch
from helpers import REPOSITORY, make_task, read_csv
from PIL import Image
from projects import run, run_stages, set_params, shrink

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import read_json
from logitbank.cache.keys import digest, question_key
from logitbank.cache.store import Store
from logitbank.cache.values import Reply
from logitbank.pipeline.api import Trainer
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.conversations.writer import KINDS, write_about
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.methods import METHODS, TRANSFER
from logitbank.pipeline.portable.known_images import KnownImages
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.settings import POOLING, StudentSettings
from logitbank.pipeline.step import fitted_heads
from logitbank.pipeline.students import factory, top
from logitbank.pipeline.students.attention import box_losses
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.questions import with_features
from logitbank.pipeline.students.words import bucket_of
from logitbank.pipeline.teachers.encoders import EncoderSpec, TextEncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import ImageStatesSpec, PromptStateSpec, TowerStatesSpec
from logitbank.pipeline.training.dataset import Batch
from logitbank.pipeline.training.fisher import fisher
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.kinds import open_project
from logitbank.stages.project.params import load_yaml, save_yaml

FILE = REPOSITORY / "tests" / "golden.json"
SIZES = {"width": 8, "layers": 2, "dropout": 0.1}
PROJECT = ["preparation", "encoding", "scoring", "inference", "training", "weights"]
# What each computation's values are made from, apart from itself.
INPUTS = {
    **{name: [] for name in ("preparation", "encoding", "scoring", "inference", "conversations")},
    "text-encoding": [],
    "views": ["encoding"],
    "pooling": [],
    "boxes": [],
    "by-frame": ["preparation", "encoding", "inference", "training", "pooling"],
    "row-gradients": [],
    "vlm-states": ["scoring"],
    **{name: [] for name in ("contrastive", "own-teacher")},
    "training": ["preparation", "encoding", "inference"],
    "transfer-rows": ["preparation"],
    "fitted-head": ["preparation", "encoding", "inference", "training", "transfer-rows"],
    "weights": PROJECT[:-1],
    **{
        name: [
            *PROJECT,
            "transfer-rows",
            "fitted-head",
            *(base.name for base in method.__mro__[1:-2]),
        ]
        for name, method in METHODS.items()
    },
    "scope": [*PROJECT, "ft"],
    "evaluation": [*PROJECT, *METHODS, "scope"],
    "report": [*PROJECT, *METHODS, "scope", "evaluation"],
    "tuning": ["preparation", "scoring"],
    "replying": ["preparation", "scoring", "tuning"],
    "grounding": ["preparation", "encoding", "scoring", "tuning", "replying"],
}
INPUTS["lvlm-evaluation"] = [*INPUTS["grounding"], "grounding"]
INPUTS["lvlm-report"] = [*INPUTS["lvlm-evaluation"], "lvlm-evaluation"]


def fix_weights(model):
    """From NumPy's frozen generator, so that no library's way of starting a model matters."""
    for name, weight in model.named_parameters():
        drawn = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, weight.shape)
        is_gain = weight.ndim == 1 and "norm" in name.lower() and name.endswith("weight")
        weight.data = torch.tensor(drawn + is_gain, dtype=torch.float32)
    return model


def saved(name):
    model, processor = tiny_models.BUILDERS[name]()
    for part in (fix_weights(model), processor):
        part.save_pretrained(Path("models", name))
    return str(Path("models", name).resolve())


def contrastive(name):
    model, processor = tiny_contrastive.build(name)
    for part in (fix_weights(model), processor):
        part.save_pretrained(Path("contrastive", name))
    return Path("contrastive", name)


def by_colour(images, questions, answers):
    pairs = zip(images, questions, strict=True)
    return [[np.mean(image) / len(question + a) for a in answers] for image, question in pairs]


def sample(values):
    flat = np.asarray(values, float).ravel()
    return flat[:: max(1, len(flat) // 6)][:6].round(6).tolist()


def logits(folder):
    student, rows = factory.load_student(Checkpoint(folder)), read_task("../a").split("test")
    found = factory.logits_of(student, rows, Features("work/step-1/test/features/features.h5"))
    return [*sample(Checkpoint(folder).about["losses"]), *sample(found)]


def layout(*patterns):
    """The result files' text without their numbers, which the other values cover."""
    files = sorted(file for pattern in patterns for file in Path("results").glob(pattern))
    return digest([[f.name, re.sub(r"-?[\d.]+|not timed", "", f.read_text())] for f in files])


def vlm_states(rows):
    vlms = [VlmSpec.find(saved(name)) for name in ("idefics3", "instructblip")]
    return [
        sample(spec.load().score(rows, []).ravel()[1:])
        for vlm in vlms
        for spec in (TowerStatesSpec(vlm, 2), ImageStatesSpec(vlm, 2), PromptStateSpec(vlm))
    ]


def frozen_models():
    rows, answers = read_task("a").split("train")[:2], ["yes", "left-top"]
    patches = torch.linspace(-1, 1, 64).sin().view(1, 4, 16)
    students = [
        fix_weights(factory.new_student(StudentSettings(kind=kind, **SIZES), (4, 16), answers))
        for kind in ("light", "visualbert", "visualbert-resmlp")
    ]
    asked = []

    def reply(messages, _):
        asked.append(messages)
        return Reply("Q: Is it there?\nA: It is.")

    writer = SimpleNamespace(name="writer", recipe="writer", takes_images=False, reply=reply)
    talks = write_about(rows, list(KINDS), writer, Bank("bank"))
    return {
        "encoding": [
            sample(EncoderSpec.find(saved(name), 2).load().score(rows, []))
            for name in ("resnet", "dinov2")
        ],
        "views": sample(
            replace(EncoderSpec.find(saved("resnet"), 2), view=1).load().score(rows, [])
        ),
        "scoring": [
            sample(VlmSpec.find(saved(name)).load().score(rows, answers))
            for name in ("idefics3", "qwen2-vl", "instructblip", "llava-mistral")
        ],
        "vlm-states": vlm_states(rows),
        "contrastive": [
            sample(find_teacher(contrastive(name)).load().score(rows, answers))
            for name in ("clip", "siglip")
        ],
        "own-teacher": sample(find_teacher(by_colour).load().score(rows, answers)),
        "inference": [
            sample(student.eval()(patches, ["Where is it?"]).detach()) for student in students
        ],
        "conversations": digest([asked, [[turn.text for turn in talk.turns] for talk in talks]]),
    }


def with_other_encoders(values):
    """Adds the towers, the text encoders, and the students that read their features."""
    rows = read_task("a").split("train")[:2]
    folders = {
        n: tiny_encoders.save(n, f"encoders/{n}", fix_weights) for n in ("bert", "clip", "siglip")
    }
    towers = [EncoderSpec.find(folders["clip"], 2), EncoderSpec.find(folders["siglip"], 2, size=48)]
    patches, texts = torch.linspace(-1, 1, 128).sin().view(2, 4, 16), ["Where is it?", "Why?"]
    known = {question_key(text): np.cos(np.arange(6) * len(text)) for text in texts}
    questions = with_features(texts, known, patches.device)
    batch = Batch(patches, questions, positions=None, labels=torch.arange(2))
    ours = [StudentSettings(kind=kind, **SIZES) for kind in ("light", "pooling")]
    light, pooled, example = (
        fix_weights(factory.new_student(settings, (4, 16), ["yes", "no"], 6)).eval()
        for settings in (*ours, tiny_encoders.example_student(width=8))
    )
    pooled.order.swapped[bucket_of("is")] = pooled.order.swapped[bucket_of("it")] = True
    ordered = sample(pooled(patches, batch.questions).detach())
    # As a student of an earlier release is loaded.
    pooled.load_state_dict({k: v for k, v in pooled.state_dict().items() if "order." not in k})
    return values | {
        "pooling": ordered,
        "encoding": values["encoding"] + [sample(spec.load().score(rows, [])) for spec in towers],
        "text-encoding": [
            sample(TextEncoderSpec.find(folder).load().encode(texts)) for folder in folders.values()
        ],
        "inference": values["inference"]
        + [sample(own(patches, batch.questions).detach()) for own in (light, pooled)],
        "row-gradients": sample([own.sum().log() for own in fisher(example, [batch]).values()]),
    }


def with_a_top():
    """In float32 and without dropout, as the processor decides those."""
    trainer = Trainer(
        "ft",
        student={"width": 8, "heads": 2, "dropout": 0},
        features={"encoder": saved("dinov2"), "grid": 2, "tuned_blocks": 1},
        train={"epochs": 2, "batch_size": 8, "box_weight": 0, "top_factor": 5},
        bank="bank",
    )
    with mock.patch.object(top, "has_quick_bfloat16", lambda: False):
        trained = Checkpoint(trainer.train_step("a", "tuned").folder)
    attention = torch.linspace(-3, 3, 36).sin().view(2, 2, 9).softmax(2)
    boxes = torch.tensor([[0.1, 0.2, 0.5, 0.9], [0.7, 0.0, 0.8, 0.3]])
    return {
        "by-frame": sample(trained.about["losses"]),
        "boxes": sample(box_losses(attention, boxes)),
    }


def scope_values(student):
    points = 1 + np.random.RandomState(0).rand(40, 8)
    tasks = Checkpoint(student).scope.tasks
    return [
        sample(KnownImages.of(points[:30]).distances(points[30:])),
        [[task.temperature, digest(vars(task.questions))] for task in tasks],
    ]


def continual_project():
    recalling = {"features": 64, "min_images": 2}
    options = {"ewc++": {"window": 2}, **{method.name: recalling for method in TRANSFER}}
    options["lmt-rehearse"] = {"min_images": 2}
    shrink(Path(), "../models/resnet")
    # So that no value moves with the defaults of a new project.
    set_params(student={"kind": "light", "layers": 2})
    save_yaml(Path("params.yaml"), load_yaml(Path("params.yaml")) | {"options": options})
    # Without dropout, whose draws depend on the processor.
    set_params(methods=list(METHODS), student={"dropout": 0})
    set_params(train={"rate": 0.01})
    with mock.patch.object(fitted_heads, "POOLING", POOLING.model_copy(update={"dropout": 0})):
        run_stages()
    transfer = Store("work/step-1/train/transfer/transfer.zarr")
    prepared = sorted(Path("work/step-2").glob("*/rows/rows.json"))
    prepared += [Path("work/step-2/totals.json"), Path("work/step-2/floors.json")]
    weights = read_json(Path("work/step-3/weights.json"))["lmt++"]["seed-0"]
    del weights["seal"]
    scores = read_csv(Path("results/summary.csv"))[:6]
    return {
        "preparation": digest(list(map(read_json, prepared))),
        "training": logits("work/step-1/models/ft/seed-0"),
        "transfer-rows": digest(transfer.keys),
        "fitted-head": sample(transfer.read(transfer.keys)),
        "weights": sample(list(weights.values())[1:]),
        **{name: logits(f"work/step-3/models/{name}/seed-0") for name in METHODS},
        "scope": scope_values("work/step-3/models/ft/seed-0"),
        "evaluation": [sample([row["accuracy"], row["macro_f1"]]) for row in scores],
        "report": layout("*.csv", "*.json", "tables/*.tex"),
    }


def lvlm_project():
    set_params(
        adapters=["lora", "vp-lora"],
        tuning={"epochs": 2, "rate": 0.01, "rank": 4, "dropout": 0},
        features={"encoder": "../models/resnet", "grid": 2},
        grounding={"epochs": 1, "width": 16, "dropout": 0},
    )
    run_stages()
    project = open_project()
    replies = project.generators()["lora"].short_replies(project.used_rows)
    scores = read_csv(Path("results/lvlm.csv"))
    return {
        "tuning": [
            sample(Adapter(a).about["losses"]) for a in sorted(Path("work/adapters").iterdir())
        ],
        "replying": sorted(reply[:6] for reply in replies),
        "grounding": [
            sample(GroundingCheckpoint(g).about["losses"])
            for g in sorted(Path("work/grounding").iterdir())
        ],
        "lvlm-evaluation": [sample([row["accuracy"], row["miou"]]) for row in scores],
        "lvlm-report": layout("lvlm.csv", "*.json", "tables/*.tex"),
    }


def measure():
    """Every computation's values, made in the current folder."""
    tasks = [plain_task(Path(name), n) for n, name in enumerate("abc")]
    values = with_other_encoders(frozen_models()) | with_a_top()
    teacher = "--teacher", Path("models/idefics3").resolve()
    assert run("init", "continual", *(w for t in tasks for w in ("--task", t)), *teacher) == 0
    assert run("init", "lvlm", "--preset", "lvlm", "--task", tasks[0], *teacher) == 0
    with contextlib.chdir("continual"):
        values |= continual_project()
    with contextlib.chdir("lvlm"):
        values |= lvlm_project()
    return values


def plain_task(folder, domain):
    """In PPM, as the order of training goes by the images' bytes, which compression would vary."""
    for image in sorted(make_task(folder, domain).glob("images/*")):
        pixels = np.random.RandomState(zlib.crc32(str(image).encode())).randint(0, 256, (4, 4, 3))
        Image.fromarray(pixels.astype(np.uint8).repeat(64, 0).repeat(64, 1)).save(image, "PPM")
    return folder


def agree(found, golden):
    if isinstance(golden, list):
        return len(found) == len(golden) and all(map(agree, found, golden))
    return (
        abs(found - golden) <= 2e-4 * (1 + abs(golden))
        if isinstance(golden, float)
        else found == golden
    )


def unannounced(values, golden):
    """The computations whose values moved, though neither they nor their inputs were raised."""
    moved = {n for n in golden if not agree(values[n], golden[n]["values"])}
    raised = {name for name in golden if VERSIONS[name] > golden[name]["version"]}
    return sorted(name for name in moved - raised if (moved | raised).isdisjoint(INPUTS[name]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        measured = measure()
    if forgotten := unannounced(measured, read_json(FILE) if FILE.exists() else {}):
        sys.exit(f"First raise these in pipeline/versions.py: {', '.join(forgotten)}")
    lines = (
        f"  {json.dumps(name)}: {json.dumps({'version': version, 'values': measured[name]})}"
        for name, version in VERSIONS.items()
    )
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
