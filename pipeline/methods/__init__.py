"""Ways of learning continually, one to a file. Listing them does not import torch."""

import re
from collections.abc import Mapping
from inspect import getattr_static
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.methods.ablations import (
    DomainShiftOnly,
    FixedWeights,
    ImbalanceOnly,
    NoLlm,
    UniformLlm,
)
from logitbank.pipeline.methods.der import DarkExperienceReplay
from logitbank.pipeline.methods.er import ExperienceReplay
from logitbank.pipeline.methods.ewc_plus_plus import EwcPlusPlus
from logitbank.pipeline.methods.ft import FineTuning
from logitbank.pipeline.methods.joint import Joint
from logitbank.pipeline.methods.lmt import Lmt
from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus
from logitbank.pipeline.methods.lmt_recall import LmtRecall
from logitbank.pipeline.methods.lmt_rehearse import LmtRehearse, RehearseNoLlm, RehearseUniform
from logitbank.pipeline.methods.lmt_transfer import LmtSelf, LmtTransfer, NoTransfer
from logitbank.pipeline.methods.lwf import LearningWithoutForgetting
from logitbank.pipeline.methods.online_ewc import OnlineEwc
from logitbank.pipeline.runtime.own_code import load_own_file
from logitbank.pipeline.training.method import Method

BASELINES = (FineTuning, ExperienceReplay, LearningWithoutForgetting, OnlineEwc, EwcPlusPlus, Lmt)
# Those that the paper does not have.
LATER_BASELINES = (DarkExperienceReplay, Joint)
ABLATIONS = (DomainShiftOnly, ImbalanceOnly, FixedWeights, NoLlm, UniformLlm)
REHEARSAL = (LmtRehearse, RehearseUniform, RehearseNoLlm)
# The method, its two controls, and the baseline that it is built on.
TRANSFER = (LmtTransfer, LmtSelf, NoTransfer, LmtRecall)
METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (*BASELINES, LmtPlusPlus, *REHEARSAL, *TRANSFER, *ABLATIONS, *LATER_BASELINES)
}
# All that may differ between a control and its method: how it is described, and who teaches it.
DESCRIPTION = ("name", "keeps", "controls", "candidates", "source")
TEACHING = ("uses_vlm", "vlm_logits", "takes_flat_vlm", "weights", "transfer_source")


def with_own_methods(folder: Path) -> dict[str, type[Method]]:
    """The built-in methods, and those that the Python files in `folder` define."""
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


def controlled_methods(methods: Mapping[str, type[Method]]) -> dict[str, type[Method]]:
    """For the name of each control, the method that it is compared with."""
    controlled = {}
    for method in methods.values():
        for name in vars(method).get("controls", ()):
            require_control(methods.get(name), name, method)
            controlled[name] = method
    return controlled


def require_control(control: type[Method] | None, name: str, method: type[Method]) -> None:
    """Refuse a control that could differ from its method in more than who teaches it."""
    if not control or method not in control.__mro__[1:]:
        fault = "it is not a subclass of it"
    else:
        compared = {"__init__", *(member for member in dir(method) if not member.startswith("__"))}
        differing = [
            member
            for member in sorted(compared - {*DESCRIPTION, *TEACHING})
            if getattr_static(control, member) != getattr_static(method, member)
        ]
        if not differing:
            return
        fault = f"it also changes `{differing[0]}`"
    raise LogitbankError(
        f"{name} is no control of {method.name}, as {fault}. A control is a subclass that "
        f"overrides nothing but these: {', '.join(TEACHING)}."
    )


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
