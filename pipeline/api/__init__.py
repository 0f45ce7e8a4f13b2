"""The Python API: cache a teacher, read its logits by row, and ask a student, without DVC."""

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.api.caching import cache_llm
from logitbank.pipeline.api.model import Model
from logitbank.pipeline.api.rows import read_task
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row

__all__ = ["LogitbankError", "Model", "Row", "Store", "cache_llm", "load_image", "read_task"]
