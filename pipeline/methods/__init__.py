"""Ways of learning continually, one to a file. Listing them does not import torch."""

from logitbank.pipeline.methods.base import Method
from logitbank.pipeline.methods.ft import FineTuning
from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus

METHODS: dict[str, type[Method]] = {method.name: method for method in (LmtPlusPlus, FineTuning)}
