"""Each list of choices matches the table that it keys."""

from typing import get_args

import pytest

from logitbank.pipeline import defaults, settings
from logitbank.pipeline.bench import models, suite
from logitbank.pipeline.importers.datasets import READERS
from logitbank.pipeline.lvlm.conversations import writer
from logitbank.pipeline.students import factory
from logitbank.pipeline.teachers.vlm import TOLERANCES

TABLES = {
    "data sets": (defaults.DataSet, READERS),
    "benchmarks": (defaults.Benchmark, suite.benchmarks()),
    "sizes of the tower": (defaults.BenchmarkSize, models.VISION),
    "sizes of the Q-Former": (defaults.BenchmarkSize, models.QFORMER),
    "sizes of T5": (defaults.BenchmarkSize, models.T5),
    "conversations": (defaults.ConversationKind, writer.KINDS),
    "precisions": (defaults.Precision, TOLERANCES),
    "students": (settings.StudentKind, factory.KINDS),
}


@pytest.mark.parametrize(("choices", "table"), TABLES.values(), ids=TABLES)
def test_every_choice_has_an_entry_and_every_entry_can_be_chosen(choices, table):
    assert set(get_args(choices)) == set(table)


def test_every_benchmark_is_the_function_of_its_name():
    for part, function in suite.benchmarks().items():
        assert function.__name__ == part.replace("-", "_")


def test_a_model_can_score_at_any_precision_that_it_can_be_tuned_at():
    assert set(get_args(defaults.TuningPrecision)) <= set(get_args(defaults.Precision))
