"""The code that each kind of stage runs, so that editing the report never reruns a teacher."""

from pathlib import Path

from logitbank import cache
from logitbank.pipeline.stamps import TRAINING, pipeline_files, stamp
from logitbank.stages.project.layout import OWN_METHODS

STAGES = Path(__file__).parent.parent
READING = ("data/rows.py", "data/prepared.py")
CACHING = (*READING, "caching.py", "filling.py", "scoring.py", "imported.py")
MODELS = ("data/images.py", "model_files.py", "pretrained.py", "device.py", "kernels.py")
ADAPTING = ("int8.py", "lvlm/adapting.py", "lvlm/vss.py", "lvlm/scan.py")
PIPELINE_CODE = {
    "prepare": (*READING, "data/*.py", "metrics.py"),
    "cache-features": (*CACHING, *MODELS, "encoder.py"),
    "cache-llm": (*CACHING, *MODELS, "token_counts.py", "teachers/*.py", *ADAPTING),
    "cache-teacher": (*CACHING, "past_student.py", "students/*.py", "methods/*.py"),
    "weights": (*READING, "weights.py", "targets.py", "settings.py", "methods/*.py"),
    "train-student": (*READING, *TRAINING, "runs.py", "settings.py", "methods/*.py"),
    "evaluate": (*READING, "metrics.py", "students/*.py"),
    "report": ("report/*.py", "report/*.jinja", "methods/*.py"),
}
PROJECT_CODE = {
    "cache-features": "stores.py",
    "cache-llm": "stores.py",
    "cache-teacher": "stores.py",
    "weights": "teaching.py",
    "train-student": "teaching.py",
    "evaluate": "evaluation.py",
    "report": "gathering.py",
}


def code_stamps() -> dict[str, str]:
    stamps = {}
    for kind, patterns in PIPELINE_CODE.items():
        files = [STAGES / "commands" / f"{kind.replace('-', '_')}.py", *pipeline_files(patterns)]
        files.append(STAGES / "project" / "step.py")
        files += [STAGES / "project" / PROJECT_CODE[kind]] if kind in PROJECT_CODE else []
        if "methods/*.py" in patterns:
            files += sorted(OWN_METHODS.glob("[!._]*.py"))
        if kind.startswith("cache-"):
            files += sorted(Path(cache.__file__).parent.glob("*.py"))
        stamps[kind] = stamp(files)
    return stamps
