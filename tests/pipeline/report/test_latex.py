"""The tables in a two-column article. They are compiled where TeX is installed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from logitbank.pipeline.report.latex import latex
from logitbank.pipeline.report.table import Spread, Table

needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")


def overflows(tables, packages="booktabs"):
    """What TeX finds too wide or too tall. It must compile."""
    body = "\n\\clearpage\n".join(tables)
    head = rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("paper.tex").write_text(f"{head}\n{body}\n\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:]
    return re.findall(r"Overfull.*|Float too large.*|.*multiply defined.*", done.stdout)


def test_a_table_has_per_cent_true_minus_signs_bold_and_a_label():
    rows = [
        ["ours", Spread(0.7124, 0.01), Spread(-0.02, 0.001), 0.5],
        ["theirs", Spread(0.5, 0.01), Spread(0.3, 0.02), 0.25],
        ["floor", 0.9, float("nan"), float("nan")],
    ]
    header = ["method", "end: mean", "end: lost", "β"]
    marks = {"best": header[1:3], "less_is_better": header[2:3], "not_shares": ["β"]}
    text = latex(Table("final", "T", "", header, rows, groups=["", "end", "end", ""], **marks))
    assert re.findall(r"\\textbf\{(.*?)\}", text) == ["71.2", "$-$2.0"]
    assert r"\multicolumn{2}{c}{end}" in text and r"method & mean & lost & $\beta$" in text
    assert r"\label{tab:final}" in text and r"\begin{table}" in text and "0.250" in text


@needs_tex
def test_wide_long_and_awkward_tables_fit():
    tasks = [f"Cholecystectomy_{n} & <more>" for n in range(12)]
    rows = [[f"method #{m}", *(Spread(-0.555, 0.111) for _ in tasks)] for m in range(60)]
    text = [["[a] 5% $x^2$ ~ \\input{y} Müller", "owner/name@" + 40 * "e" + 30 * " word"]]
    tables = [
        Table("long", "T", "", ["method", *tasks], rows, best=tasks),
        Table("text", "T", "", ["part", "value"], text),
    ]
    assert overflows(map(latex, tables)) == []
    assert overflows([rf"\hbox to 1pt{{{20 * 'wide'}}}"])


@needs_tex
def test_with_or_without_graphicx_even_the_widest_letters_fit():
    table = latex(Table("wide", "T", "", ["part", "value"], [["W", 90 * "W"]]))
    assert overflows([table]) == overflows([table], "booktabs,graphicx") == []
    assert overflows([table.replace(r"\fit{", "{")])


ANY_TEXT = [
    "\N{GREEK SMALL LETTER GAMMA} ≈ 2 µm",
    "胆囊在哪里" * 6,
    "Желчный пузырь",
    "Pęcherzyk «żółciowy»",
    "مرارة 🙂\x00",
]


def test_symbols_become_mathematics_and_other_characters_have_a_stand_in():
    text = latex(
        Table("types", "T", "", ["type"], [["\N{GREEK SMALL LETTER GAMMA} ≈ 胆"], ["Mu\u0308ller"]])
    )
    assert r"$\gamma$ $\approx$ 胆" in text and "Müller" in text
    assert re.findall(r"\\standin\{(.)\}\{(.*?)\}", text) == [("ü", "00FC"), ("胆", "80C6")]


@needs_tex
def test_text_of_any_script_compiles_and_fits():
    rows, head = [[text, 0.5, 0.5] for text in ANY_TEXT], ANY_TEXT[1]
    header = [ANY_TEXT[2], f"{head}: {head}", f"{head}: b"]
    table = Table("types", ANY_TEXT[3], ANY_TEXT[1], header, rows, groups=["", head, head])
    assert overflows([latex(table)]) == []


@needs_tex
def test_every_table_of_both_kinds_of_project_fits(every_method_project, finished_lvlm_project):
    for root in (every_method_project, finished_lvlm_project):
        tables = [file.read_text() for file in sorted(root.glob("results/tables/*.tex"))]
        assert len(tables) > 3 and overflows(tables) == []
