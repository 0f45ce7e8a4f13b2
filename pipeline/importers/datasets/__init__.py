"""Readers of published layouts, one to a file. Each joins images to annotations by name."""

from collections.abc import Callable
from pathlib import Path

from logitbank.pipeline.defaults import DataSet
from logitbank.pipeline.importers.datasets import (
    cholec80,
    cholect50,
    endovis,
    kvasir_seg,
    lmt_tables,
    m2cai16,
    pitvqa,
    radiology_tables,
    ssg_vqa,
    vqa_med,
)
from logitbank.pipeline.importers.datasets.source import Source

READERS: dict[DataSet, Callable[[Path], Source]] = {
    "endovis18": endovis.read_2018,
    "endovis17": endovis.read_2017,
    "cholec80": cholec80.read,
    "daisi": lmt_tables.read_daisi,
    "lrsp": lmt_tables.read_lrsp,
    "vqa-med": vqa_med.read,
    "vqa-rad": radiology_tables.read_vqa_rad,
    "slake": radiology_tables.read_slake,
    "pitvqa": pitvqa.read,
    "ssg-vqa": ssg_vqa.read,
    "m2cai16": m2cai16.read,
    "cholect50": cholect50.read,
    "kvasir-seg": kvasir_seg.read,
}
