"""A contrastive model of the library open_clip, such as BiomedCLIP, as a teacher."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.runtime.model_files import Location, ModelFiles
from logitbank.pipeline.runtime.model_folder import OPEN_CLIP
from logitbank.pipeline.teachers.base import Teacher, TeacherRequest
from logitbank.pipeline.teachers.contrastive import (
    ContrastiveProcessor,
    ContrastiveScorer,
    ContrastiveSpec,
)
from logitbank.pipeline.versions import VERSIONS

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class OpenClipSpec(ContrastiveSpec):
    # Of a text tower from transformers. open_clip keeps only the name of the model that has it.
    text_config: dict[str, Any] | None = None
    model_types = frozenset({OPEN_CLIP})

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self | None:
        if not (spec := super().requested(request)):
            return None
        text = spec.files.config["model_cfg"].get("text_cfg", {})
        if text.get("hf_tokenizer_name") and not spec.files.has_vocabulary:
            raise LogitbankError(f"{spec.name} has no tokenizer. Save its own into its folder.")
        if tower := text.get("hf_model_name"):
            config = ModelFiles.config_at(Location.find(request.pinned(tower)))
            return replace(spec, text_config=config)
        return spec

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": OPEN_CLIP,
            "files": self.files.digests,
            "text_config": digest(self.text_config),
            "prompt": self.prompt,
            "precision": self.precision,
            "contrastive_version": VERSIONS["contrastive"],
        }

    def processor(self) -> "OpenClipProcessor":
        return OpenClipProcessor(self.files.fetch(weights=False), self.text_config)

    def load(self) -> Teacher:
        from logitbank.pipeline.runtime.device import best_device
        from logitbank.pipeline.runtime.kernels import use_onednn
        from logitbank.pipeline.runtime.other_libraries import load_open_clip

        processor = self.processor()
        model = load_open_clip(self.files.fetch(), self.text_config, self.precision)
        use_onednn(model.to(best_device()))
        return OpenClipScorer(model, processor, self.text)


class OpenClipProcessor(ContrastiveProcessor):
    def __init__(self, folder: Path, text_config: dict[str, Any] | None) -> None:
        from logitbank.pipeline.runtime.other_libraries import load_open_clip_processors

        self._tokenizer, self._transform = load_open_clip_processors(folder, text_config)
        self._encode, self._most = self._tokenizer.encode, self._tokenizer.context_length
        # CLIP's own tokenizer can write anything.
        self._unknown = getattr(getattr(self._tokenizer, "tokenizer", None), "unk_token_id", None)

    def pixels(self, image: Image) -> dict[str, "Tensor"]:
        return {"pixel_values": self._transform(image)[None]}

    def _padded(self, texts: list[str]) -> "Tensor":
        return self._tokenizer(texts)


class OpenClipScorer(ContrastiveScorer):
    def _image_features(self, inputs: Any) -> "Tensor":
        return self.model.encode_image(inputs["pixel_values"])

    def _text_features(self, inputs: Any) -> "Tensor":
        return self.model.encode_text(inputs)
