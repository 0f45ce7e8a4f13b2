"""Checking a study's inputs, and writing for each stage a digest of its own, and of its code."""

from dataclasses import asdict
from typing import Any

from logitbank.cache.files import read_json, write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.checking import findings
from logitbank.pipeline.data.conversations import content_of
from logitbank.pipeline.data.leaks import require_no_leaks
from logitbank.pipeline.data.task import require_images
from logitbank.pipeline.lvlm.boxes import boxes_of
from logitbank.pipeline.lvlm.grounding.run import require_boxes
from logitbank.pipeline.lvlm.tuning.run import require_tunable
from logitbank.pipeline.versions import VERSIONS
from logitbank.stages.continual.graph import code_stamp
from logitbank.stages.continual.surveying import warn
from logitbank.stages.lvlm.project import LvlmProject
from logitbank.stages.project.layout import INPUTS

COMPUTES = {
    "write-conversations": ["conversations"],
    "tune-lvlm": ["tuning"],
    "cache-replies": ["replying", "scoring"],
    "train-grounding": ["grounding"],
    "evaluate-lvlm": ["lvlm-evaluation", "grounding"],
    "report": ["lvlm-report"],
}
BOXES_CHECKED = INPUTS / "boxes.json"


def write_stamps(study: LvlmProject) -> None:
    params, tasks = study.params, study.tasks
    for task in tasks.values():
        require_images(task.folder, "A VLM needs them.")
    require_boxes(training := study.main.split("train"))
    held_out = [row for _, _, rows in study.held_out() for row in rows]
    require_tunable(base := study.vlm())
    rivals = [study.vlm(name) for name in params.rivals]
    for rival in rivals:
        if rival.adapter:
            rival.adapter.require_unseen(held_out, training, "held-out rows")
    require_no_leaks(list(tasks.values()))
    for name, report in zip(tasks, findings(list(tasks.values())), strict=True):
        warn(name, report)

    writer, judge = study.client(params.writer), study.client(params.judge)
    vit = study.vit()
    models: dict[str, Any] = {
        "write-conversations": writer and writer.recipe,
        "tune-lvlm": [base.recipe, base.files.pinned_name],
        "cache-replies": [bool(judge), *(rival.recipe for rival in rivals)],
        "train-grounding": [study.encoder().recipe, vit and vit.digests],
        "evaluate-lvlm": [judge and judge.recipe, params.rivals],
        "report": params.demo,
    }
    data = digest([_content(study, name) for name in tasks])
    if not BOXES_CHECKED.exists() or read_json(BOXES_CHECKED) != data:
        # This opens the images, so it is done only after a change.
        boxes_of([*training, *held_out])
        write_json(BOXES_CHECKED, data)
    for stage, computations in COMPUTES.items():
        code = [VERSIONS[name] for name in computations]
        write_json(code_stamp(stage), {"fingerprint": digest([code, data, models[stage]])})


def _content(study: LvlmProject, name: str) -> Any:
    task = study.tasks[name]
    rows = [[r.image, r.key, r.answer, r.split, r.box, r.group] for r in task.rows]
    talks = study.own_conversations(name)
    said = [[content_of(talk.turns), talk.kind, talk.split] for talk in talks]
    return [name, rows, asdict(task.split_record), said]
