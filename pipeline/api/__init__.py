"""The Python API: cache any teacher, train and use students, or feed a loop of your own."""

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.api.caching import cache_llm, import_scores
from logitbank.pipeline.api.epochs import Epoch
from logitbank.pipeline.api.model import Model
from logitbank.pipeline.api.own_loop import WithLogits, distillation_loss
from logitbank.pipeline.api.rows import make_task, read_task
from logitbank.pipeline.api.trainer import Trainer
from logitbank.pipeline.api.video import predict_frames
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.portable.answer import Answer
from logitbank.pipeline.portable.smoothing import Smoother

__all__ = [
    "Answer",
    "Epoch",
    "LogitbankError",
    "Model",
    "Row",
    "Smoother",
    "Store",
    "Trainer",
    "WithLogits",
    "cache_llm",
    "distillation_loss",
    "import_scores",
    "load_image",
    "make_task",
    "predict_frames",
    "read_task",
]
