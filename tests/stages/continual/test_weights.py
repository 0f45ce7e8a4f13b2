"""The stage `weights`: useless teachers, each method's `distill`, and a stale weights.json."""

from dataclasses import replace
from pathlib import Path

import pytest
from projects import mark_as_retired, prepare, run, set_params, step_of

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.pipeline.api.trainer import Trainer
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.step.builder import RunBuilder
from logitbank.stages.continual.retire.frozen_steps import require_frozen_steps
from logitbank.stages.continual.runs import builder_of, weighted_run
from logitbank.stages.kinds import open_continual


def give_every_row_the_first_rows_scores(path):
    store = Store(path)
    loss = store.read(store.keys[:1] * len(store.keys), array="loss")
    names = "teacher", "fingerprint", "quantity", "accuracy", "tokens"
    about = {name: getattr(store, name) for name in names}
    write_store(path, LooseCells(store.keys, store.labels, lambda part: loss[part]), about)


@pytest.mark.parametrize("transform", ["inverse", "centred"])
def test_a_teacher_that_ignores_its_rows_teaches_no_student(project, capsys, transform):
    set_params(distill={"transform": transform})
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    assert run("weights", "--step", 3) == run("train-student", "--step", 3) == 1
    assert capsys.readouterr().err.count("teacher of step 3, gives every row the same scores") == 2
    set_params(methods=["ft"])
    assert run("weights", "--step", 3) == 0


def test_the_control_and_a_task_of_one_answer_need_no_telling_teacher(every_method):
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    set_params(methods=["uniform-llm", "no-llm"])
    assert run("weights", "--step", 3) == 0
    set_params(methods=["lmt++"])
    assert run("weights", "--step", 3) == 1
    prepare(3, lambda row: replace(row, answer="yes"))
    assert run("weights", "--step", 3) == 0


OTHER = {"alpha": 0.5, "temperature": 4, "transform": "centred"}


def run_of(name):
    step = step_of(2)
    assert run("weights", "--step", 2) == 0
    return weighted_run(step, builder_of(step), METHODS[name], 0)


def test_a_methods_distill_does_for_it_alone_what_the_projects_does(every_method):
    set_params(methods=["lmt", "lmt++"])
    before = {name: run_of(name).key for name in ("lmt", "lmt++")}
    set_params(options={"lmt": {"distill": OTHER}})
    changed = run_of("lmt")
    assert changed.key != before["lmt"] and run_of("lmt++").key == before["lmt++"]
    assert (changed.alpha, changed.distill.temperature) == (0.5, 4)
    set_params(options={"lmt": {}}, distill=OTHER)
    assert run_of("lmt").key == changed.key


def test_a_methods_default_distill_gives_way_setting_by_setting(project, monkeypatch):
    monkeypatch.setattr(METHODS["lmt++"], "with_pooling", {"distill": OTHER})
    set_params(student={"kind": "pooling"}, options={"lmt++": {"distill": {"alpha": 0.3}}})
    assert open_continual().options["lmt++"].distill == OTHER | {"alpha": 0.3}
    trainer = Trainer(distill={"alpha": 0.3}, options={"distill": {"temperature": 1}})
    assert trainer._options.distill == OTHER | {"alpha": 0.3, "temperature": 1}


@pytest.mark.parametrize(
    ("distill", "message"),
    [
        ({"alfa": 1}, "options.lmt++.distill: unknown setting 'alfa'. Did you mean 'alpha'?"),
        ({"alpha": 2}, "options.lmt++.distill.alpha: Input should be less than or equal to 1"),
        (0.5, "options.lmt++.distill: Input should be a valid dictionary"),
    ],
)
def test_a_mistake_in_a_methods_distill_is_named(project, capsys, distill, message):
    set_params(options={"lmt++": {"distill": distill}})
    assert run("weights", "--step", 2) == 1 and message in capsys.readouterr().err


def test_a_step_that_was_frozen_without_a_methods_distill_never_gains_one(project, monkeypatch):
    mark_as_retired(1)
    frozen = read_versioned(Path("frozen.json"), 1)
    del frozen["options.lmt++"]["distill"]
    write_versioned(Path("frozen.json"), frozen, 1)
    monkeypatch.setattr(METHODS["lmt++"], "defaults_for", lambda kind: {"distill": OTHER})
    assert open_continual().options["lmt++"].distill == {}
    set_params(options={"lmt++": {"distill": {"alpha": 0.5}}})
    with pytest.raises(LogitbankError, match=r"Changing `options.lmt\+\+.distill` from {} to"):
        require_frozen_steps(open_continual())


def test_training_works_out_no_weights_unless_their_inputs_have_changed(project, monkeypatch):
    worked_out, weights = [], RunBuilder.weights
    monkeypatch.setattr(RunBuilder, "weights", lambda *a: worked_out.append(1) or weights(*a))

    def train():
        step = step_of(3)
        return weighted_run(step, builder_of(step), METHODS["lmt++"], 0)

    assert train().key == step_of(3).checkpoint("lmt++", 0).run and not worked_out
    set_params(options={"lmt++": {"rate_factor": 0.77}})
    assert train().options.rate_factor == 0.77 and worked_out
    assert run("weights", "--step", 3) == 0
    prepare(3, lambda row: replace(row, answer="yes"))
    with pytest.raises(LogitbankError, match=r"weights\.json is out of date"):
        train()
