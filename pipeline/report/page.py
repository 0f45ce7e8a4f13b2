"""The HTML report: one file, which loads nothing from elsewhere."""

import base64
import io
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from logitbank.pipeline.report.results import SYNTHETIC, Results


def render_page(results: Results) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    weights = results.weights[results.weights.step > 1].dropna(subset="acc_past")
    return jinja2.Template(source, autoescape=True).render(
        notice=SYNTHETIC if results.synthetic else "",
        headline=results.headline(),
        curves=_curves(results),
        weights=[list(weights), *weights.round(4).itertuples(index=False)],
        summary=[list(results.summary), *results.summary.round(3).itertuples(index=False)],
    )


def _curves(results: Results) -> str:
    curves, picture = results.by_step("accuracy"), io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "logitbank"}):
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.plot(curves.index, curves, marker="o", label=list(curves))
        axes.set(xlabel="step", ylabel="mean test accuracy", xticks=curves.index)
        axes.set_title("synthetic data" * results.synthetic)
        axes.legend()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
