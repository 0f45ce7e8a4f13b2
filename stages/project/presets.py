"""Presets: what `init --preset` writes into params.yaml instead of the defaults."""

from typing import Any

from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.methods import ABLATIONS, BASELINES, LmtPlusPlus

# EndoVis17, EndoVis18, DAISI-VQA and LRSP-VQA. Any later task takes the last one's.
PAPER_RATES_AND_EPOCHS = [(5e-6, 60), (5e-5, 80), (5e-6, 80), (1e-5, 80)]
PAPER_SPELLINGS = [
    *("Idle", "Grasping", "Retraction", "Tissue_Manipulation", "Tool_Manipulation", "Cutting"),
    *(
        "Cauterization",
        "Suction",
        "Looping",
        "Suturing",
        "Clipping",
        "Staple",
        "Ultrasound_Sensing",
    ),
]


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
        "student": {"kind": "visualbert", "width": 2048, "layers": 6, "heads": 8},
        "train": {"schedule": "constant"},
    }


PRESETS = {"paper": paper}
