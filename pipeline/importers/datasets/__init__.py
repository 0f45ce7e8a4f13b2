"""Readers of published data sets, by their form. Each joins images to annotations by name."""

from collections.abc import Callable
from pathlib import Path

from logitbank.pipeline.defaults import DataSet
from logitbank.pipeline.importers.datasets import (
    box_sets,
    daquar,
    frame_files,
    lmt_tables,
    radiology,
)
from logitbank.pipeline.importers.datasets.source import Source

READERS: dict[DataSet, Callable[[Path], Source]] = {
    "endovis18": frame_files.read_endovis18,
    "endovis17": frame_files.read_endovis17,
    "cholec80": frame_files.read_cholec80,
    "daisi": lmt_tables.read_daisi,
    "lrsp": lmt_tables.read_lrsp,
    "vqa-med": radiology.read_vqa_med,
    "vqa-rad": radiology.read_vqa_rad,
    "slake": radiology.read_slake,
    "daquar": daquar.read_daquar,
    "pitvqa": frame_files.read_pitvqa,
    "ssg-vqa": frame_files.read_ssg_vqa,
    "m2cai16": box_sets.read_m2cai16,
    "cholect50": box_sets.read_cholect50,
    "kvasir-seg": box_sets.read_kvasir_seg,
}
