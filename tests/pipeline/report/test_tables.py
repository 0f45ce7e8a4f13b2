"""The report's statistics and formats, by hand."""

import csv
import io
import math

import pandas as pd
import pytest

from logitbank.pipeline.report.figures import MIX, TeacherLogits, logits_table
from logitbank.pipeline.report.latex import latex
from logitbank.pipeline.report.results import continual_measures
from logitbank.pipeline.report.table import Spread, Table


def test_continual_measures_by_hand():
    matrix = pd.DataFrame([[0.8, None, None], [0.9, 0.7, None], [0.5, 0.8, 0.2]])
    assert continual_measures(matrix) == pytest.approx(
        {
            "final": 0.5,
            "incremental": (0.8 + 0.8 + 0.5) / 3,
            "forgetting": (0.4 - 0.1) / 2,
            "backward": (-0.3 + 0.1) / 2,
        }
    )


def test_users_text_stays_text_in_every_format():
    text = "=1+1 | <b>*x*</b> \\input{y} 5% $&_#^~\n[a](b)"
    made = Table("t", "T", "", ["name", text], [[text, Spread(-0.5, 0.25)]])
    header, row = csv.reader(io.StringIO(made.csv()))
    assert (header[1], row) == (f"'{text}", [f"'{text}", "-0.5", "0.25"])
    assert made.markdown().splitlines()[-1] == (
        r"| =1+1 \| \<b\>\*x\*\</b\> \\input{y} 5% \$\&\_\#^\~ \[a\](b) | -0.500 ± 0.250 |"
    )
    assert (
        r"=1+1 \textbar{} \textless{}b\textgreater{}{*}x{*}\textless{}/b\textgreater{} "
        r"\textbackslash{}input\{y\} 5\% \$\&\_\#\textasciicircum{}\textasciitilde{} {[}a](b) "
        r"& $-$50.0{\tiny\,$\pm$25.0}"
    ) in latex(made)


def test_the_mix_by_hand():
    past = TeacherLogits("past", 0.15, pd.Series({"a": 2 * math.log(3), "b": 0.0}))
    vlm = TeacherLogits("VLM", 0.05, pd.Series({"c": 1.0, "b": 1.0, "a": 1.0}))
    mix = logits_table([past, vlm], pd.Series(0.0, list("abc")), temperature=2)[MIX]
    assert mix.tolist() == pytest.approx([9 / 16 + 1 / 12, 3 / 16 + 1 / 12, 1 / 12])
