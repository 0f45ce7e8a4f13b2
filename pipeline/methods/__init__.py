"""Ways of learning continually, one to a file. Listing them does not import torch."""

import re
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.methods.di_only import ImbalanceOnly
from logitbank.pipeline.methods.ds_only import DomainShiftOnly
from logitbank.pipeline.methods.er import ExperienceReplay
from logitbank.pipeline.methods.ewc_plus_plus import EwcPlusPlus
from logitbank.pipeline.methods.fixed_weights import FixedWeights
from logitbank.pipeline.methods.ft import FineTuning
from logitbank.pipeline.methods.joint import Joint
from logitbank.pipeline.methods.lmt import Lmt
from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus
from logitbank.pipeline.methods.lmt_recall import LmtRecall
from logitbank.pipeline.methods.lmt_self import LmtSelf
from logitbank.pipeline.methods.lmt_transfer import LmtTransfer
from logitbank.pipeline.methods.lwf import LearningWithoutForgetting
from logitbank.pipeline.methods.no_llm import NoLlm
from logitbank.pipeline.methods.online_ewc import OnlineEwc
from logitbank.pipeline.methods.uniform_llm import UniformLlm
from logitbank.pipeline.runtime.own_code import load_own_file
from logitbank.pipeline.training.method import Method

BASELINES = (FineTuning, ExperienceReplay, LearningWithoutForgetting, OnlineEwc, EwcPlusPlus, Lmt)
ABLATIONS = (DomainShiftOnly, ImbalanceOnly, FixedWeights, NoLlm, UniformLlm)
# The method, and its two controls.
TRANSFER = (LmtTransfer, LmtSelf, LmtRecall)
METHODS: dict[str, type[Method]] = {
    method.name: method for method in (*BASELINES, LmtPlusPlus, *TRANSFER, *ABLATIONS, Joint)
}


def with_own_methods(folder: Path) -> dict[str, type[Method]]:
    """Our methods, and those that the Python files in `folder` define."""
    methods = dict(METHODS)
    for file in sorted(folder.glob("[!._]*.py")):
        for method in _defined_in(file):
            if method.name in methods or not re.fullmatch(r"[a-z0-9][a-z0-9+_-]*", method.name):
                raise LogitbankError(
                    f"{file} names a method {method.name!r}. Give it a name of its own, "
                    "in lower-case letters, digits, '+', '-' and '_'."
                )
            methods[method.name] = method
    return methods


def _defined_in(file: Path) -> list[type[Method]]:
    module, source = load_own_file(file, project=file.parent.parent)
    methods = [
        found
        for found in vars(module).values()
        if isinstance(found, type) and issubclass(found, Method)
        if found.__module__ == module.__name__ and "name" in vars(found)
    ]
    for method in methods:
        method.source = source
    return methods
