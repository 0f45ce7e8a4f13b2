"""A loaded VLM, and its inputs for an image and a question."""

from pathlib import Path
from typing import Any, Self

import transformers
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.pretrained import load_config, load_model
from logitbank.pipeline.teachers.wording import Wording


class LoadedVlm:
    def __init__(self, model: Any, wording: Wording) -> None:
        self.model, self.wording, self.processor = model, wording, wording.processor
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # Tiles cost 17 times the work, and add no detail to a frame of the usual size.
            self.processor.image_processor.do_image_splitting = False
        if hasattr(model.config, "num_query_tokens"):
            # Older checkpoints of the BLIP-2 family leave these out, and then ignore the image.
            self.processor.num_query_tokens = model.config.num_query_tokens
            model.config.image_token_index = wording.tokenizer.convert_tokens_to_ids("<image>")

    @classmethod
    def load(cls, folder: Path, prompt: str, precision: str = "float32") -> Self:
        wording = Wording.load(folder, prompt)
        # The automatic class would load BLIP's answering weights into its captioning model.
        saved_as = (load_config(folder).architectures or [""])[0]
        model_class = getattr(transformers, saved_as, transformers.AutoModelForImageTextToText)
        model = load_model(model_class, folder, precision)
        if not model.can_generate():
            raise LogitbankError(f"{folder} cannot write answers. Choose another teacher.")
        return cls(model, wording)

    def inputs(self, image: Image, question: str) -> Any:
        """What the model takes for one image and question, as the processor makes it."""
        wording, text = self.wording, self.wording.prompt_text(question)
        placeholder = getattr(self.processor, "image_token", None)
        placed = wording.chats or wording.has_encoder or hasattr(self.processor, "num_query_tokens")
        if not placed and isinstance(placeholder, str) and placeholder not in text:
            text = placeholder + text
        start = wording.tokenizer.bos_token
        inputs = self.processor(
            images=[[image]] if wording.chats else image,
            text=[text],
            return_tensors="pt",
            # A chat template may have written the start token already.
            **({"add_special_tokens": False} if start and text.startswith(start) else {}),
        )
        return inputs.to(self.model.device, self.model.dtype)
