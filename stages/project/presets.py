"""Presets: what `init --preset` writes into params.yaml instead of the defaults."""

from typing import Any

from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.methods import ABLATIONS, BASELINES, TRANSFER, LmtPlusPlus
from logitbank.pipeline.settings import NEW_PROJECT

# EndoVis17, EndoVis18, DAISI-VQA and LRSP-VQA. Any later task takes the last one's.
PAPER_RATES_AND_EPOCHS = [(5e-6, 60), (5e-5, 80), (5e-6, 80), (1e-5, 80)]
PAPER_SPELLINGS = [text for text in defaults.PAPER_ANSWERS if text != answer_name(text)]


def paper(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """The set-up of the LMT++ paper."""
    schedule = PAPER_RATES_AND_EPOCHS + PAPER_RATES_AND_EPOCHS[-1:] * len(tasks)
    return {
        "tasks": [t | {"rate": r, "epochs": e} for t, (r, e) in zip(tasks, schedule, strict=False)],
        "methods": [method.name for method in (*BASELINES, LmtPlusPlus, *ABLATIONS)],
        "teacher": {
            "model": defaults.INSTRUCTBLIP,
            "spellings": {answer_name(text): text for text in PAPER_SPELLINGS},
        },
        "transfer": None,
        "features": {"encoder": defaults.ENCODER, "grid": defaults.GRID},
        "student": {"kind": "visualbert", "width": 2048, "layers": 6, "heads": 8},
        "train": {"schedule": "constant"},
    }


def transfer(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """`lmt-transfer`, its controls and a baseline, on a cheaper encoder than its teachers'."""
    return {
        "methods": [method.name for method in TRANSFER],
        "features": {"encoder": defaults.ENCODER, "grid": defaults.GRID, "views": 2},
        "teacher": {"model": defaults.DINOV2},
        # The best of this baseline's candidates, on this encoder.
        "options": {"lmt-recall": {"strength": 300, "rehearsal": 0.3}},
    }


def demo(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """With one control and LMT++, in minutes: one encoder serves at two sizes of image."""
    teacher = {"model": defaults.ENCODER, "fitted": {"grid": 4, "size": 128, "folds": 2}}
    small = {"features": 1024, "analytic_share": 0.2}
    return transfer(tasks) | {
        "methods": ["lmt-transfer", "lmt-self", "lmt-recall", "lmt++", "ft"],
        "seeds": [0, 1, 2],
        "features": {"encoder": defaults.ENCODER, "grid": 2, "size": 64},
        "teacher": {"model": defaults.SMOLVLM},
        "transfer": {"teachers": [teacher]},
        "student": NEW_PROJECT["student"] | {"width": 64},
        "train": {"rate": 5e-3, "epochs": 40},
        "options": {"lmt-recall": small, "lmt-transfer": small | {"epoch_factor": 3}},
    }


PRESETS = {"paper": paper, "transfer": transfer}
# The paper's DeiT has the same layers, but we load only safetensors, which this one has.
VIT_BASE = "google/vit-base-patch16-224"
# The paper's Qwen-VL-Chat runs code from its own repository. This is its successor of that size.
LVLM_PAPER = {
    # Qwen-VL-Chat gives every image 256 tokens.
    "vlm": {"model": "Qwen/Qwen2-VL-7B-Instruct", "precision": "bfloat16", "image_tokens": 256},
    "tuning": {
        "rate": 1e-5,
        "epochs": 20,
        "batch_size": 16,
        "rank": 64,
        "alpha": 16,
        "targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"],
        # At the input, the VSS blocks of this model would have 10 billion weights.
        "placement": "low-rank",
    },
    "features": {"encoder": defaults.ENCODER, "grid": defaults.GRID},
    "grounding": {
        **{"rate": 1e-5, "epochs": 20, "batch_size": 16, "weight_decay": 0.0},
        **{"width": 768, "heads": 8, "coattention_layers": 6, "encoder_layers": 12},
        **{"encoder": VIT_BASE, "gate": "flat", "readout": "mean"},
    },
}
LVLM_PRESETS: dict[str, dict[str, Any]] = {"lvlm": {}, "lvlm-paper": LVLM_PAPER}
