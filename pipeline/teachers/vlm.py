"""A vision-language model as a teacher: what identifies it, and which scorer runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.layer_names import may_have_old_names
from logitbank.pipeline.runtime.model_files import Location, ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import (
    BLIP_VQA,
    IMAGE_SETTINGS,
    PROCESSOR_SETTINGS,
    image_settings,
)
from logitbank.pipeline.runtime.processors import (
    are_equal,
    corrections_entry,
    cuts_images,
    noise,
    require_edges,
)
from logitbank.pipeline.teachers.base import (
    CallSize,
    Teacher,
    TeacherRequest,
    TeacherSpec,
    Tower,
    Unmoved,
)
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.pipeline.vlm.adapters.peft_adapter import PeftAdapter

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.model import LoadedVlm
    from logitbank.pipeline.vlm.tokenization import Tokenization

PRECISIONS = get_args(defaults.Precision)
# How far two machines' V may differ on average, in nats, by rounding alone.
TOLERANCES = {"float32": 0.005, "mixed": 0.5, "bfloat16": 1.0, "int8": 4.0}
# The models and language models whose masks and positions the trie reproduces.
FAST_DECODERS = {
    *(("idefics3", "llama"), ("smolvlm", "llama"), ("llava", "llama")),
    ("gemma3", "gemma3_text"),
}
QWEN_VL = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
# Settings of those language models that the trie does not follow.
BEYOND_THE_TRIE = ("use_sliding_window", "use_bidirectional_attention", "final_logit_softcapping")
# Their tokenizer closes the prompt, so that its cache is not the start of an answer's.
BERT_LIKE = {"blip", "git"}
BARE_QUESTION = "{question}"


def _prompt_for(model: str, prompt: str | None) -> str:
    """The prompt to use, as far as it is known without the model's config.

    An adapter keeps its own under the usual prompt too, as older projects have that for none.
    """
    if prompt in (None, defaults.PROMPT) and Adapter.is_at(model):
        return Adapter(model).prompt
    return prompt or defaults.PROMPT


def _default_prompt(files: ModelFiles) -> str:
    """A model that was made only to answer questions has read no instructions, and gets none."""
    saved_as = (files.config.get("architectures") or [""])[0]
    return BARE_QUESTION if saved_as.endswith("ForQuestionAnswering") else defaults.PROMPT


@dataclass(frozen=True)
class VlmSpec(TeacherSpec):
    """A VLM with its prompt, its precision and any adapter. Its scores are V."""

    files: ModelFiles
    prompt: str
    precision: str
    adapter: Adapter | None = None
    # The vision tower's output for the images where it is known, by image key.
    embeddings: Mapping[str, Values] | None = None
    # With one of these, `files` are its base's.
    peft: PeftAdapter | None = None
    # The most tokens that an image is given, for a model that gives a larger image more.
    image_tokens: int | None = None
    quantity = "loss"
    counts_tokens = True

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self:
        """The requested VLM. Any other model is refused, with the reason."""
        model, location = request.model, request.location
        spec = cls.find(
            model, request.prompt, request.precision, request.memo, request.pinned, location
        )
        return spec.capped(request.image_tokens)

    @classmethod
    def expected_description(cls, request: TeacherRequest) -> dict[str, Any]:
        prompt = _prompt_for(request.model, request.prompt)
        return {"name": short_name(request.model), "prompt": prompt, "precision": request.precision}

    @classmethod
    def find(
        cls,
        model: str,
        prompt: str | None = None,
        precision: str = "float32",
        memo: DigestMemo | None = None,
        pinned: Callable[[str], str] = str,
        location: Location | None = None,
    ) -> Self:
        """The teacher with this hub name, or in this folder, which may be an adapter's.

        `pinned` gives a peft adapter's base its commit. `location` spares asking the hub again.
        """
        if prompt is not None and "{question}" not in prompt:
            raise LogitbankError(
                f"The prompt {prompt!r} has no {{question}}. Add it where it belongs."
            )
        if precision not in PRECISIONS:
            raise LogitbankError(f"The precision {precision!r} must be one of {PRECISIONS}.")
        if Adapter.is_at(model):
            adapter = Adapter(Path(model).expanduser().resolve())
            spec = cls(adapter.base(memo), _prompt_for(model, prompt), precision, adapter)
            return spec.capped(adapter.about.get("image_tokens"))
        location = location or Location.find(model)
        peft = PeftAdapter.at(location, memo) if location.has_only_adapter() else None
        files = peft.base(pinned) if peft else ModelFiles.at(location, memo)
        _require_processor(files, files.name if peft else model)
        return cls(files, prompt or _default_prompt(files), precision, peft=peft)

    def capped(self, image_tokens: int | None) -> Self:
        """The teacher with a cap on an image's tokens. Any model but Qwen-VL stays as it is."""
        if image_tokens is None or self.files.config.get("model_type") not in QWEN_VL:
            return self
        if image_tokens < defaults.FEWEST_IMAGE_TOKENS:
            raise LogitbankError(f"image_tokens must be {defaults.FEWEST_IMAGE_TOKENS} or more.")
        return replace(self, image_tokens=image_tokens)

    @property
    def name(self) -> str:
        return short_name(
            str(self.adapter.folder) if self.adapter else (self.peft or self.files).name
        )

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "vlm",
            "files": self.files.digests,
            "prompt": self.prompt,
            "precision": self.precision,
            "scoring_version": VERSIONS["scoring"],
            **({"adapter": self.adapter.recipe} if self.adapter and self.adapter.tuned else {}),
            **({"peft": self.peft.recipe} if self.peft else {}),
            **({"image_tokens": self.image_tokens} if self.image_tokens else {}),
            **corrections_entry(
                whole_image=self._cuts_images,
                answer_as_suffix=self._had_leading_space,
                layer_names=may_have_old_names(self.peft or self.files),
                adapter_files=self._adapter_files,
            ),
        }

    @property
    def _cuts_images(self) -> bool:
        saved = (image_settings(files.other_settings) for files in (self.peft, self.files) if files)
        return any(map(cuts_images, saved))

    @property
    def _had_leading_space(self) -> bool:
        is_paligemma = self.files.config.get("model_type") == "paligemma"
        return is_paligemma and not (self._chats or self.prompt[-1].isspace())

    @property
    def _adapter_files(self) -> dict[str, str]:
        """The digests of a peft adapter's processor files, where they are not its base's."""
        saved = self.peft.processor_digests if self.peft else {}
        return {name: key for name, key in saved.items() if key != self.files.digests.get(name)}

    @property
    def _chats(self) -> bool:
        names = [*self.files.digests, *self._adapter_files]
        return any(name.startswith("chat_template.") for name in names)

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision]

    @property
    def tuned_adapter(self) -> Adapter | None:
        return self.adapter

    @property
    def fingerprints(self) -> list[str]:
        return [self.fingerprint, *self.vision_fingerprints]

    @property
    def tower(self) -> Tower | None:
        """Its vision tower, if its scorer is fast: only those run it apart from the rest."""
        if not self.is_fast:
            return None
        return Tower(f"{self.name} (vision tower)", self.vision_fingerprint)

    def with_embeddings(self, embeddings: Mapping[str, Values]) -> Self:
        return replace(self, embeddings=embeddings)

    @property
    def vision_fingerprint(self) -> str:
        """The tower's fingerprint: its base's, unless a peft adapter has weights for it."""
        return self.vision_fingerprints[-1 if self.peft and self.peft.may_change_tower else 0]

    @property
    def vision_fingerprints(self) -> list[str]:
        """The fingerprints that the tower may have, found without an adapter's weights."""
        tower = ["vision", self.files.digests, self.precision, VERSIONS["scoring"]]
        # Releases before 0.3.0 did not rotate int8, and new cells must not start from their output.
        tower += ["rotated"] if self.precision == "int8" else []
        cap = [self.image_tokens] if self.image_tokens else []
        pixels = {
            "whole_image": self._cuts_images,
            **{
                name: self._adapter_files.get(name) for name in (IMAGE_SETTINGS, PROCESSOR_SETTINGS)
            },
        }

        def fingerprint(files: ModelFiles, *adapter: object) -> str:
            corrections = corrections_entry(**pixels, layer_names=may_have_old_names(files))
            return digest([*tower, *adapter, *cap, *corrections.values()])

        tuned = [fingerprint(self.peft, self.peft.recipe)] if self.peft else []
        return [fingerprint(self.files), *tuned]

    @property
    def is_fast(self) -> bool:
        return self.scorer in ("decoder", "instructblip", "blip")

    @property
    def scorer(self) -> str:
        config = self.files.config
        text = config.get("text_config") or config
        family = config.get("model_type"), (config.get("text_config") or {}).get("model_type")
        if family == ("instructblip", "t5"):
            return "instructblip"
        if config.get("architectures") == [BLIP_VQA]:
            return "blip"
        if family[0] in BERT_LIKE or family[1] == "t5" or config.get("is_encoder_decoder"):
            return "plain"
        usual = not any(map(text.get, BEYOND_THE_TRIE))
        is_known = family[0] in QWEN_VL or family in FAST_DECODERS
        return "decoder" if self._chats and usual and is_known else "copied-cache"

    @property
    def call_size(self) -> CallSize:
        if self.scorer == "plain":
            return CallSize(rows=1, gpu_rows=8, answers=8, frame_rows=1)
        if self.scorer == "copied-cache":
            return CallSize(rows=1, gpu_rows=8, answers=256, frame_rows=1)
        return CallSize(rows=16, gpu_rows=256, usual_answers=128)

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        """Refuse a teacher that cannot work, without downloading or loading any weight."""
        from logitbank.pipeline.runtime.kernels import require_quick
        from logitbank.pipeline.vlm.adapters.peft_merge import require_fit
        from logitbank.pipeline.vlm.decoder import Decoder

        require_quick(self.precision)
        vlm = self._outline()
        vlm.inputs(load_image(rows[0]), rows[0].question)
        require_edges(lambda image: vlm.inputs(image, "?"), self.name)
        self._counted(vlm.tokenization, answers)
        if self.scorer == "decoder":
            Decoder(vlm)  # which refuses a chat template that it cannot follow
        if self.peft:
            require_fit(vlm.model, self.peft)

    def unmoved(self) -> Unmoved | None:
        """The cells for which the model gets the same pixels and tokens as before."""
        from logitbank.pipeline.vlm.adapters.peft_merge import was_misread

        now, before = self._outline(), self._outline(corrected=False)
        if self._had_leading_space or was_misread(now.model, self.peft or self.files):
            return None

        @cache
        def is_same(size: tuple[int, int], question: str) -> bool:
            image = noise(size)
            return are_equal(now.inputs(image, question), before.inputs(image, question))

        tokens, old_tokens = now.tokenization.answer_tokens, before.tokenization.answer_tokens
        return Unmoved(
            lambda row: is_same(load_image(row).size, row.question),
            lambda answer: tokens(answer) == old_tokens(answer),
        )

    def _outline(self, corrected: bool = True) -> "LoadedVlm":
        from logitbank.pipeline.vlm.model import LoadedVlm

        folder, adapter = (
            self.files.fetch(weights=False),
            self._peft_folder() if corrected else None,
        )
        vlm = LoadedVlm.outline(folder, self.prompt, adapter, corrected)
        if self.image_tokens:
            vlm.cap_image_tokens(self.image_tokens)
        return vlm

    def _peft_folder(self) -> Path | None:
        return self.peft.fetch(weights=False) if self.peft and self._adapter_files else None

    def tokenization(self) -> "Tokenization":
        from logitbank.pipeline.vlm.tokenization import Tokenization

        return Tokenization.load(self.files.fetch(weights=False), self.prompt, self._peft_folder())

    def token_counts(self, answers: Sequence[str]) -> dict[str, int]:
        return self._counted(self.tokenization(), answers)

    def _counted(self, tokenization: "Tokenization", answers: Sequence[str]) -> dict[str, int]:
        """Each answer's number of tokens. One that has only the end token is refused."""
        counts = {answer: len(tokenization.answer_tokens(answer)) for answer in answers}
        for answer, count in counts.items():
            if count == 1:
                raise LogitbankError(
                    f"The answer {answer!r} has no tokens for {self.name}, so its score would "
                    "mean nothing. Give another spelling, with --labels or teacher.spellings."
                )
        return counts

    def stock(self) -> "LoadedVlm":
        """The model, with its adapter, on PyTorch's stock kernels."""
        return self._finished(self._on_cpu())

    def loaded(self, for_tries: bool = True) -> "LoadedVlm":
        """The model, with its adapter, on the quickest kernels that suit it.

        Without `for_tries`, the language model is made quick for its own `forward` instead.
        """
        from logitbank.pipeline.runtime.kernels import pack_weights, use_onednn
        from logitbank.pipeline.vlm.decoder import fuse_language_model
        from logitbank.pipeline.vlm.fused import fuse_tower

        vlm = self._on_cpu()
        # A model that we do not know may read a layer's weight itself, which packing rules out.
        if not self.is_fast:
            use_onednn(self._finished(vlm).model)
            return vlm
        if self.precision != "int8":
            fuse_tower(vlm)
            has_adapter = self.adapter and self.adapter.tuned
            if for_tries and self.scorer == "decoder" and not has_adapter:
                fuse_language_model(vlm)
        pack_weights(self._finished(vlm).model)
        return vlm

    def _on_cpu(self) -> "LoadedVlm":
        """The model with any peft adapter merged into it, before its layers are rounded."""
        from logitbank.pipeline.runtime.kernels import require_quick
        from logitbank.pipeline.vlm.model import LoadedVlm

        require_quick(self.precision)
        vlm = LoadedVlm.on_cpu(self.files.fetch(), self.prompt, self.precision, self._peft_folder())
        require_edges(lambda image: vlm.inputs(image, "?"), self.name)
        if self.image_tokens:
            vlm.cap_image_tokens(self.image_tokens)
        if self.peft:
            from logitbank.pipeline.vlm.adapters.peft_merge import merge

            merge(vlm.model, self.peft)
        return vlm

    def _finished(self, vlm: "LoadedVlm") -> "LoadedVlm":
        """The same model, rounded, on the best device, and with any adapter that we tuned."""
        from logitbank.pipeline.runtime.device import say_loaded
        from logitbank.pipeline.runtime.kernels import round_layers
        from logitbank.pipeline.runtime.pretrained import move_to_best_device

        round_layers(vlm.model, self.precision)
        # Only now, as a GPU that holds the rounded model may not hold it in float32.
        move_to_best_device(vlm.model)
        say_loaded(self.name)
        if self.adapter and self.adapter.tuned:
            from logitbank.pipeline.vlm.adapters.lora import load_adapter

            load_adapter(vlm, self.adapter)
        return vlm

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.row_scorers import PlainScorer, copied_cache_or_plain
        from logitbank.pipeline.teachers.trie_scorers import FAST_SCORERS

        vlm = self.loaded()
        if self.is_fast:
            return FAST_SCORERS[self.scorer](vlm, embeddings=self.embeddings)
        if self.scorer == "copied-cache":
            return copied_cache_or_plain(vlm, self.name, self.tolerance)
        return PlainScorer(vlm)


def _require_processor(files: ModelFiles, model: str) -> None:
    if not {IMAGE_SETTINGS, PROCESSOR_SETTINGS} & files.digests.keys():
        raise LogitbankError(
            f"{model} has no image processor. The teacher must be an image-text model, "
            "saved together with its processor."
        )
    if "tokenizer_config.json" not in files.digests:
        raise LogitbankError(f"{model} has no tokenizer. The teacher must be an image-text model.")
    # transformers would silently give the Q-Former the language model's tokenizer.
    has_qformer = any(file.startswith("qformer_tokenizer/") for file in files.digests)
    if files.config.get("model_type") == "instructblip" and not has_qformer:
        raise LogitbankError(f"{model} has no folder qformer_tokenizer. Copy it with the model.")
