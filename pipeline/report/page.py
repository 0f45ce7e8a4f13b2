"""The HTML report: one file, which loads nothing from elsewhere."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from logitbank.pipeline.report.figures import accuracy_figure, weights_figure
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.table import Table


def render_page(results: Results, tables: Mapping[str, Table]) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(
        notice=" ".join(results.notices),
        tables=tables,
        methods=results.methods,
        seeds=results.summary.seed.nunique(),
        floor=FLOOR,
        accuracy_figure=tables and accuracy_figure(results),
        weights_figure=tables and weights_figure(results),
    )
