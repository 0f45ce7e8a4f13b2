"""Banking the frozen vision tower's output, which tuning and replying read again and again."""

from collections.abc import Iterable
from itertools import groupby

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.scoring.filling import ShardWriter
from logitbank.pipeline.vlm.image_encoder import ImageEncoder


def bank_embeddings(images: ImageEncoder, rows: Iterable[Row]) -> None:
    """A cell's label is its grid, as cells of one label must have one shape."""
    lacking = sorted(images.lacking(rows), key=lambda row: (row.folder, row.split))
    if not (lacking and images.partition):
        return
    with progress("vision tower", len(lacking), "images") as done:
        for source, group in groupby(lacking, lambda row: (row.folder, row.split)):
            own = list(group)
            with ShardWriter(images.partition, origin(*source)) as writer:
                for n, row in enumerate(own):
                    images.expect(own[n : n + 8])
                    embedded_image = images.of([row])[row.image_key]
                    cell = embedded_image.embeddings.float().cpu().numpy()[None, None]
                    writer.add([row.image_key], ["{}x{}".format(*embedded_image.grid)], cell)
                    done(1)
    images.refresh()
