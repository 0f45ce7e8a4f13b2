"""Banking the frozen vision tower's output, which tuning and replying read again and again."""

from collections.abc import Iterable
from itertools import groupby

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.scoring.filling import Writer
from logitbank.pipeline.vlm.image_encoder import Sights


def bank_sights(sights: Sights, rows: Iterable[Row]) -> None:
    """A cell's label is its grid, as cells of one label must have one shape."""
    lacking = sorted(sights.lacking(rows), key=lambda row: (row.folder, row.split))
    if not (lacking and sights.shelf):
        return
    with progress("vision tower", len(lacking), "images") as done:
        for source, group in groupby(lacking, lambda row: (row.folder, row.split)):
            own = list(group)
            with Writer(sights.shelf, origin(*source)) as writer:
                for n, row in enumerate(own):
                    sights.expect(own[n : n + 8])
                    sight = sights.of([row])[row.image_key]
                    cell = sight.embeddings.float().cpu().numpy()[None, None]
                    writer.add([row.image_key], ["{}x{}".format(*sight.grid)], cell)
                    done(1)
    sights.refresh()
