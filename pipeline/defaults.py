"""The choices and values that settings share with the command line.

They are apart from `settings.py`, so that `--help` need not import pydantic.
"""

from pathlib import Path
from typing import Literal

Precision = Literal["float32", "mixed", "bfloat16", "int8"]
EncoderPrecision = Literal["float32", "mixed"]
CandidateChoice = Literal["all", "question"]
ScoreKind = Literal["logits", "probabilities"]
TuningPrecision = Literal["float32", "bfloat16"]
AdapterKind = Literal["none", "lora", "vp-lora"]
# Of a grounding model. The first two read a VLM's replies, and the baselines the question alone.
ReplyDesign = Literal["unaligned", "aligned"]
BaselineDesign = Literal["cat-vil", "gvle"]
Design = Literal[ReplyDesign, BaselineDesign]
ConversationKind = Literal["conversation", "detailed description", "complex reasoning"]
ConversationLayout = Literal["qwen-vl", "llava"]
Split = Literal["train", "val", "test"]
Benchmark = Literal[
    "instructblip",
    "instructblip-mixed",
    "decoder",
    "top",
    "blip",
    "second-prompt",
    "epochs",
    "commands",
    "precisions",
    "compiled",
    "encoders",
    "llama-cpp",
]
BenchmarkSize = Literal["tiny", "mid", "true"]
DataSet = Literal[
    "endovis18",
    "endovis17",
    "cholec80",
    "daisi",
    "lrsp",
    "vqa-med",
    "vqa-rad",
    "slake",
    "daquar",
    "pitvqa",
    "ssg-vqa",
    "m2cai16",
    "cholect50",
    "kvasir-seg",
]

INSTRUCTBLIP = "Salesforce/instructblip-flan-t5-xl"
BLIP = "Salesforce/blip-vqa-base@787b3d35d57e49572baabd22884b3d5a05acf072"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
PROMPT = "Question: {question} Short answer:"
# In its place, for a teacher that matches an image with a text, as CLIP does.
CONTRASTIVE_PROMPT = "{question} {answer}"
# Pinned, because students outlive their data and must keep the encoder that they were trained on.
DINOV2 = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
RESNET = "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e"
SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
ENCODER = DINOV2
OWN_ENCODERS = Path("encoders")  # a project's folder for them
GRID, GROUNDING_GRID = 10, 8
# Convolutional encoders halve an image five times.
SMALLEST_SIZE = 32
FEWEST_IMAGE_TOKENS = 4
# In place of a model's name: the features or scores that came with each task.
IMPORTED = "imported"
# The answers of the LMT++ paper, spelled and ordered as in its tables' `labels` and `t5_loss`.
# The 18 losses that follow these belong to answers that the authors never name.
PAPER_ANSWERS = [
    *("kidney", "Idle", "Grasping", "Retraction", "Tissue_Manipulation", "Tool_Manipulation"),
    *("Cutting", "Cauterization", "Suction", "Looping", "Suturing", "Clipping", "Staple"),
    *("Ultrasound_Sensing", "left-top", "right-top", "left-bottom", "right-bottom"),
    *("no", "yes", "left", "right"),
]
