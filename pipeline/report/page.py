"""The HTML report: one file, which loads nothing from elsewhere."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from logitbank.cache.software import in_words, software
from logitbank.pipeline.report.figures import accuracy_figure, weights_figure
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.table import Table


def render(template: str, **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    return pages.get_template(template).render(floor=FLOOR, software=in_words(software()), **values)


def render_page(results: Results, tables: Mapping[str, Table]) -> str:
    scored = not results.summary.empty
    return render(
        "page.html.jinja",
        notice=" ".join(results.notices),
        metrics_notices=results.metrics_notices,
        scored=scored,
        tables=tables,
        methods=results.methods,
        seeds=results.summary.seed.nunique(),
        accuracy_figure=scored and accuracy_figure(results),
        weights_figure=scored and weights_figure(results),
    )
