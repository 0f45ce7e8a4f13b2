"""A report of either kind of project, and the one way to write it."""

import base64
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import pandas as pd

from logitbank.cache.files import publishing, write_bytes, write_json
from logitbank.cache.software import in_words, software
from logitbank.pipeline.report.figures import Drawing
from logitbank.pipeline.report.latex import latex
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.splits import Splits, overlap_metric, with_overlap
from logitbank.pipeline.report.table import Table, csv_text, with_notices

# For metrics.json, by which experiments are compared. A metric's name says which tasks it covers.
Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Report:
    tables: Mapping[str, Table]
    frames: Mapping[str, pd.DataFrame]  # each is written as NAME.csv
    documents: Mapping[str, object] = field(default_factory=dict)  # each as NAME.json
    figures: Mapping[str, Drawing] | None = None  # each in figures/, as NAME.pdf and NAME.svg
    metrics: Mapping[str, Metrics]  # by model
    splits: Splits
    synthetic: bool
    # What a reader must know before reading any number, and why a metric is absent.
    notices: Sequence[str]
    metrics_notices: Sequence[str]
    template: str
    page_values: Mapping[str, object]  # what else the template shows

    def write(self, folder: Path) -> None:
        for name, frame in self.frames.items():
            write_bytes(folder / f"{name}.csv", csv_text(frame).encode())
        metrics = {
            model: scores | overlap_metric(self.splits) for model, scores in self.metrics.items()
        }
        marked = {"synthetic": metrics} if self.synthetic else metrics
        for name, document in {"metrics": marked, **self.documents}.items():
            write_json(folder / f"{name}.json", document)
        with publishing(folder / "tables") as draft:
            draft.mkdir()
            for name, table in self.tables.items():
                forms = {"csv": table.csv(), "md": table.markdown(), "tex": latex(table)}
                for suffix, text in forms.items():
                    (draft / f"{name}.{suffix}").write_text(text, "utf-8")
        if self.figures is not None:
            with publishing(folder / "figures") as draft:
                draft.mkdir()
                for name, figure in self.figures.items():
                    (draft / f"{name}.pdf").write_bytes(figure.pdf)
                    (draft / f"{name}.svg").write_bytes(figure.svg)
        write_bytes(folder / "report.html", self._page().encode())

    def _page(self) -> str:
        """The HTML of the report, as one file that loads nothing from elsewhere."""
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        template = jinja2.Environment(loader=loader, autoescape=True).get_template(self.template)
        return template.render(
            floor=FLOOR,
            software=in_words(software()),
            notice=" ".join(self.notices),
            metrics_notices=self.metrics_notices,
            tables=self.tables,
            figures={k: base64.b64encode(v.svg).decode() for k, v in (self.figures or {}).items()},
            **self.page_values,
        )


def plain_report(
    study: Results,
    scores: Sequence[Table],
    about: Sequence[Table],
    summary: pd.DataFrame,
    metrics: Mapping[str, Metrics],
) -> Report:
    """A report of tables alone, for a study that was run several times. Its scores come first."""
    return Report(
        tables=with_notices(scores, study.notices) | {table.name: table for table in about},
        frames={"summary": with_overlap(summary, study.splits)},
        metrics=metrics,
        splits=study.splits,
        synthetic=study.synthetic,
        notices=study.notices,
        metrics_notices=(),
        template="plain.html.jinja",
        page_values={},
    )


def task_metrics(split: str, by_task: pd.DataFrame, tasks: Collection[str]) -> Metrics:
    """The means of tasks × scores if all of `tasks` are there, or else each task's scores."""
    if set(by_task.index) != set(tasks):
        return separate_metrics(split, by_task)
    return _rounded({f"{split}_{name}": by_task[name].mean(skipna=False) for name in by_task})


def separate_metrics(split: str, by_task: pd.DataFrame) -> Metrics:
    scores = ((name, task, value) for name in by_task for task, value in by_task[name].items())
    return _rounded({f"{split}_{name}_on_{task}": value for name, task, value in scores})


def _rounded(metrics: Metrics) -> Metrics:
    return {name: round(float(value), 4) for name, value in metrics.items() if pd.notna(value)}
