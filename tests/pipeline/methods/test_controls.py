"""A control has its method's options and code, and nothing else is called a control."""

import re
from pathlib import Path

import pytest
from helpers import make_task
from projects import mark_as_retired, run, set_params

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.pipeline.methods import METHODS, controlled_methods
from logitbank.stages.continual.results import gather_results
from logitbank.stages.continual.retire.frozen_steps import require_frozen_steps
from logitbank.stages.kinds import open_continual

PAIRS = {
    "lmt-self": "lmt-transfer",
    "no-transfer": "lmt-transfer",
    "uniform-llm": "lmt++",
    "no-llm": "lmt++",
    "rehearse-uniform": "lmt-rehearse",
    "rehearse-no-llm": "lmt-rehearse",
}
USERS_METHODS = """
from logitbank.pipeline.methods import LmtPlusPlus

class Mine(LmtPlusPlus):
    name = "mine"
    controls = ("{control}",)

class Flat(Mine):
    name = "flat"
    takes_flat_vlm = True
    {more}

    @classmethod
    def vlm_logits(cls, logits):
        return 0 * logits
"""


@pytest.fixture
def unrun():
    assert run("init", ".", "--task", make_task(Path("a")), "--preset", "transfer") == 0


def write_methods(control="flat", more=""):
    Path("methods").mkdir()
    Path("methods/mine.py").write_text(USERS_METHODS.format(control=control, more=more))
    set_params(methods=["mine", "flat"])


def test_these_are_all_the_controls():
    assert {name: method.name for name, method in controlled_methods(METHODS).items()} == PAIRS


def test_the_preset_has_both_controls_and_no_options_for_them(unrun):
    project = open_continual()
    assert project.params.methods == ["lmt-transfer", "lmt-self", "no-transfer", "lmt-recall"]
    assert project.controls == {"lmt-transfer": ["lmt-self", "no-transfer"]}
    assert list(project.params.options) == ["lmt-transfer", "lmt-recall"]


@pytest.mark.parametrize(("control", "method"), [*PAIRS.items(), ("flat", "mine")])
def test_a_control_has_its_methods_options_and_is_none_with_others(unrun, control, method):
    write_methods()
    options = {"rate_factor": 0.37, "distill": {"alpha": 0.4}}
    set_params(methods=[method, control], options={method: options})
    project = open_continual()
    assert options.items() <= project.options[control].model_dump().items()
    assert control in project.controls[method]
    for other, is_matched in [
        ({"rate_factor": 0.5}, False),
        ({"distill": {"alpha": 0.8}}, False),
        ({"distill": {"temperature": 3}}, False),
        ({"distill": {"temperature": project.params.distill.temperature}}, True),
    ]:
        set_params(options={control: other})
        project = open_continual()
        assert (control in project.controls[method]) == is_matched
        assert project.unmatched_controls == ({} if is_matched else {control: method})


@pytest.mark.parametrize(
    ("control", "more", "fault"),
    [
        ("ft", "", "ft is no control of mine, as it is not a subclass"),
        ("uniform-llm", "", "not a subclass"),
        ("flat", "past_steps = classmethod(lambda cls, step: [])", "also changes `past_steps`"),
        ("flat", "with_pooling = {'rate_factor': 9}", "also changes `with_pooling`"),
        ("flat", "loss = lambda self, student, batch: 0", "also changes `loss`"),
    ],
)
def test_a_users_control_that_could_differ_in_more_is_refused(unrun, control, more, fault):
    write_methods(control, more)
    with pytest.raises(LogitbankError, match=fault):
        open_continual()


def test_a_control_that_was_frozen_with_other_options_goes_on_as_a_baseline(taught):
    mark_as_retired(1)
    frozen = read_versioned(Path("frozen.json"), 1)
    frozen["options.lmt-self"]["epoch_factor"] = 1
    write_versioned(Path("frozen.json"), frozen, 1)
    set_params(options={"lmt-self": {"epoch_factor": 1}})
    project = open_continual()
    require_frozen_steps(project)
    results = gather_results(project)
    assert results.controls == {"lmt-transfer": ["no-transfer"]} and "lmt-self" in results.methods
    assert re.search(
        "lmt-self .* than lmt-transfer, so it is no control", " ".join(results.notices)
    )
