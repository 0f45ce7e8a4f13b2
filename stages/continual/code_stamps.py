"""What stands for each stage's code, so that a new report never reruns a teacher."""

from logitbank.cache.keys import digest
from logitbank.pipeline.versions import VERSIONS
from logitbank.stages.continual.project import Project

METHODS = "the project's methods"
# A stage also runs when its inputs change, so only what it computes itself is listed.
COMPUTES = {
    "prepare": ["preparation"],
    "cache-features": ["encoding"],
    "cache-llm": ["scoring"],
    "cache-teacher": ["inference", METHODS],
    "weights": ["weights", METHODS],
    "train-student": ["training", "inference", METHODS],
    "evaluate": ["evaluation", "inference"],
    "report": ["report", METHODS],
}


def code_stamps(project: Project) -> dict[str, str]:
    code = {**VERSIONS, METHODS: {method.name: method.code() for method in project.methods}}
    return {stage: digest([code[part] for part in parts]) for stage, parts in COMPUTES.items()}
