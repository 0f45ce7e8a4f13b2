"""The report's statistics and formats, by hand."""

import csv
import io
import math

import pandas as pd
import pytest

from logitbank.pipeline.report.figures import MIX, TeacherLogits, logits_table
from logitbank.pipeline.report.latex import latex
from logitbank.pipeline.report.results import continual_measures
from logitbank.pipeline.report.table import MethodName, Size, Spread, Table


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


def test_methods_are_named_marked_and_set_apart_in_every_format():
    rows = [
        [MethodName("mine", "=<b>Mine & co"), Spread(0.6, 0.1), Size(1_500_000)],
        [MethodName("ft", "FT", is_below_floor=True), Spread(0.3, 0.1), Size(900)],
        [MethodName("er", "ER", keeps_rows=True), Spread(0.9, 0.1), Size(2 * 10**9)],
        ["question only", 0.4, ""],
    ]
    made = Table("t", "T", "", ["method", "mean", "kept"], rows, best=["mean"])
    assert made.csv().splitlines() == [
        "method,mean,mean sd,kept,display name,keeps rows,below floor",
        "mine,0.6,0.1,1500000,'=<b>Mine & co,False,False",
        "ft,0.3,0.1,900,FT,False,True",
        "er,0.9,0.1,2000000000,ER,True,False",
        "question only,0.4,,,,,",
    ]
    assert "| FT ↓ | 0.300 ± 0.100 | 900 bytes |\n| ER † |" in made.markdown()
    text = latex(made)
    assert r"=\textless{}b\textgreater{}Mine \& co & \textbf{60.0}" in text
    assert text.count("textbf") == 1 and "1.5 MB" in text and "$\\downarrow$ Ends below the" in text
    assert "\\midrule\nER $\\dagger$" in text and "\\midrule\nquestion only" in text


def test_the_mix_by_hand():
    past = TeacherLogits("past", 0.15, pd.Series({"a": 2 * math.log(3), "b": 0.0}))
    vlm = TeacherLogits("VLM", 0.05, pd.Series({"c": 1.0, "b": 1.0, "a": 1.0}))
    mix = logits_table([past, vlm], pd.Series(0.0, list("abc")), temperature=2)[MIX]
    assert mix.tolist() == pytest.approx([9 / 16 + 1 / 12, 3 / 16 + 1 / 12, 1 / 12])
