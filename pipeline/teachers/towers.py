"""CLIP and SigLIP, whose image and text towers can each be loaded alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitbank.pipeline.runtime.model_folder import image_settings, other_settings


@dataclass(frozen=True)
class Family:
    image_tower: str  # the classes in transformers
    text_tower: str
    # For files that leave out what is at transformers' default.
    patch_size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def pixel_statistics(self, folder: Path) -> tuple[Any, Any]:
        """From the file, as the processor would also load a tokenizer that may not be installed."""
        found = image_settings(other_settings(folder))
        return found.get("image_mean", self.mean), found.get("image_std", self.deviation)


CLIP = Family(
    "CLIPVisionModel",
    "CLIPTextModel",
    patch_size=32,
    mean=(0.48145466, 0.4578275, 0.40821073),
    deviation=(0.26862954, 0.26130258, 0.27577711),
)
SIGLIP = Family(
    "SiglipVisionModel", "SiglipTextModel", patch_size=16, mean=3 * (0.5,), deviation=3 * (0.5,)
)
# By `model_type`: a whole model, or one tower that was saved by itself.
IMAGE_TOWERS = {
    "clip": CLIP,
    "clip_vision_model": CLIP,
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
}
TEXT_TOWERS = {"clip": CLIP, "clip_text_model": CLIP, "siglip": SIGLIP, "siglip_text_model": SIGLIP}
