"""The user's own methods are keyed by their source, and by that of what they import."""

import math
import os
import py_compile
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import code_blocks, read_csv
from projects import model, run, run_stages, set_params, step_of, students_trained
from streams import made_up_task, run_on

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.store import Store
from logitbank.pipeline.api import Trainer
from logitbank.pipeline.data.rows import in_fixed_order
from logitbank.pipeline.methods import METHODS, Method, OnlineEwc, with_own_methods
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import load_student, logits_of

METHOD = """
from logitbank.pipeline.methods import Method
{top}

class Own(Method):
    name = "own"

    @classmethod
    def factor(cls):
        {inside}
        return FACTOR
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    # One date, as when two edits fall into the same second.
    os.utime(name, (1e9, 1e9))


@pytest.mark.parametrize(
    ("helper", "top", "inside"),
    [
        ("methods/_helper.py", "from _helper import FACTOR", ""),
        ("helper.py", "from helper import FACTOR", ""),
        ("tools/deep/helper.py", "from tools.shallow import FACTOR", ""),
        ("helper.py", "FACTOR = __import__('helper').FACTOR", ""),
        ("late_helper.py", "", "from late_helper import FACTOR"),
    ],
)
def test_an_edited_helper_is_a_new_method_and_other_files_are_not(helper, top, inside):
    def loaded():
        method = with_own_methods(Path("methods"))["own"]
        return method.code(), method.factor()

    write("methods/own.py", METHOD.format(top=top, inside=inside))
    write("tools/shallow.py", "from .deep.helper import FACTOR")
    write(helper, "FACTOR = 1")
    first = loaded()
    write("analysis.py", "print('imported by nothing')")
    assert loaded() == first and first[1] == 1
    stale = py_compile.compile(
        helper, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    write(helper, "FACTOR = 2")
    code, factor = loaded()
    assert code != first[0] and factor == 2 and Path(stale).exists()


def test_a_loss_from_a_mixin_counts_at_step_1_and_its_edit_trains_again(project, capsys):
    def first_loss(factor):
        write(
            "methods/_scaled.py",
            "class Scaled:\n    def loss(self, student, batch):\n"
            f"        return {factor} * super().loss(student, batch)",
        )
        for stage in ("weights", "train-student"):
            assert run(stage, "--step", 1) == 0
        assert students_trained(capsys.readouterr().err) == [1]
        return Checkpoint("work/step-1/models/own/seed-0").about["losses"][0]

    # The boxes' loss is added to the method's, and would not be scaled.
    set_params(train={"box_weight": 0})
    write(
        "methods/own.py",
        "from _scaled import Scaled\nfrom logitbank.pipeline.methods import Method\n"
        "class Own(Scaled, Method):\n    name = 'own'",
    )
    set_params(methods=["own"])
    plain = first_loss(1)
    assert first_loss(2) == pytest.approx(2 * plain, rel=1e-3)
    assert first_loss(3) == pytest.approx(3 * plain, rel=1e-3)


def test_only_a_class_that_says_so_starts_plainly():
    class Penalised(Method):
        def loss(self, student, batch):
            return super().loss(student, batch) + 1

    class Behind(OnlineEwc, Penalised):
        pass

    class Renamed(OnlineEwc):
        name = "renamed"

    assert Renamed.starts_plainly and not Behind.starts_plainly


def test_a_method_that_overrides_only_start_trains_with_it_at_step_1(bank):
    class Blinded(Method):
        source = "blinded"

        def start(self, student):
            student.head.register_forward_hook(lambda _, __, logits: 0 * logits)

    run = replace(run_on(made_up_task(0), bank, epochs=2), method=Blinded)
    assert run.finished(bank).about["losses"] == pytest.approx([math.log(2)] * 2)


@pytest.mark.parametrize("hook", ["__init__", "start", "loss", "finish", "validation_scores"])
@pytest.mark.parametrize("base", [Method, OnlineEwc])
def test_any_hook_gives_a_method_its_own_first_step(base, hook):
    mixin = type("Mixin", (), {hook: lambda *_: None})
    assert not type("Mine", (base,), {hook: lambda *_: None}).starts_plainly
    assert not type("Mixed", (mixin, base), {}).starts_plainly


def test_a_method_of_ones_own_is_one_file(project, capsys):
    source, *_ = code_blocks("docs/methods.md", "python")
    Path("methods").mkdir()
    Path("methods/mine.py").write_text(source)
    set_params(methods=["lmt++", "first-teacher"], options={"first-teacher": {"beta": 0.25}})
    set_params(compute={"workers": 2})
    run_stages()
    assert students_trained(capsys.readouterr().err) == [1, 1, 1]
    assert read_csv(Path("results/weights.csv"))[-1]["beta"] == "0.25"
    stamp = Path("work/inputs/code/train-student.json").read_text()
    Path("methods/mine.py").write_text(source + "# edited\n")
    assert run("survey") == 0 and Path("work/inputs/code/train-student.json").read_text() != stamp
    shutil.copy("methods/mine.py", "methods/twin.py")
    assert run("survey") == 1 and "a name of its own" in capsys.readouterr().err


def test_the_manuals_extensions_add_their_terms_to_lmt_plus_plus(project):
    _, blurred, crossed = code_blocks("docs/methods.md", "python")
    write("methods/blurred.py", blurred)
    write("methods/crossed.py", crossed)
    set_params(methods=["lmt++", "blurred", "crossed"])
    run_stages()
    terms = {name: model(name).about["curves"]["terms"] for name in ("lmt++", "blurred", "crossed")}
    assert terms["blurred"].keys() - terms["lmt++"].keys() == {"blurred"}
    assert min(terms["blurred"]["blurred"]) > 0
    assert terms["crossed"].keys() - terms["lmt++"].keys() == {"student 1", "student 2"}
    assert min(terms["crossed"]["student 1"]) > 0
    features = Features(step_of(3).features("train"))
    for step, name in enumerate(["rehearsal-1", "rehearsal"], 1):
        store = Store(step_of(3).past_stores / "crossed/seed-0" / f"{name}.zarr")
        rows = in_fixed_order(step_of(3).rows("train"))
        pairs = with_own_methods(Path("methods"))["crossed"].rehearsal(rows, None, None)
        live = logits_of(load_student(model("crossed", step)), pairs, features)
        np.testing.assert_allclose(store.read([row.key for row in pairs]), live, atol=1e-3)


def test_an_option_that_takes_the_name_distill_is_refused_with_the_cause():
    class Weighted(Method):
        name = "weighted"

        class Options(Method.Options):
            distill: float = 0.5

    with pytest.raises(LogitbankError, match="Rename the option"):
        Trainer(Weighted)


def test_listing_the_methods_loads_no_torch():
    code = "import sys, logitbank.pipeline.methods; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_method_with_its_own_loss_trains_its_own_first_step():
    class Own(METHODS["online-ewc"]):
        def loss(self, student, batch):
            return 2 * super().loss(student, batch)

    assert METHODS["online-ewc"].starts_plainly and not Own.starts_plainly
