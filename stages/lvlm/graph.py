"""A study's stages. Adapters and tasks are loops inside them, so the graph never changes."""

from pathlib import Path

from logitbank.stages.continual.graph import IN_GIT, KEPT, Stage, code_stamp, first_stages, marked
from logitbank.stages.lvlm.project import ADAPTERS, CONVERSATIONS, EVALUATION, GROUNDING, REPLIES
from logitbank.stages.project.layout import RESULTS

RESULT_FILES = ("lvlm.csv", "validation.csv", "predictions.csv", "report.html", "tables")
# Each stage's sections of params.yaml, what it reads, and what it writes.
STAGES: dict[str, tuple[list[str], list[Path], Path]] = {
    "write-conversations": (["writer"], [], CONVERSATIONS),
    "tune-lvlm": (["adapters", "seed", "vlm", "tuning"], [CONVERSATIONS], ADAPTERS),
    "cache-replies": (["vlm", "rivals"], [CONVERSATIONS, ADAPTERS], REPLIES),
    "train-grounding": (["seed", "features", "grounding"], [ADAPTERS, REPLIES], GROUNDING),
    "evaluate-lvlm": (["judge"], [CONVERSATIONS, ADAPTERS, REPLIES, GROUNDING], EVALUATION),
}


def stages(demo: bool) -> dict[str, Stage]:
    graph = first_stages(demo)
    for name, (params, reads, out) in STAGES.items():
        graph[name] = {
            "cmd": f"logitbank {name}",
            "deps": marked([code_stamp(name), *reads]),
            "params": list(params),
            "outs": marked([out], KEPT),
        }
    graph["report"] = {
        "cmd": "logitbank report",
        "deps": marked([code_stamp("report"), EVALUATION]),
        "outs": marked([RESULTS / name for name in RESULT_FILES], IN_GIT),
        "metrics": marked([RESULTS / "metrics.json"], IN_GIT),
    }
    return graph
