"""A version number for each computation whose result is kept.

Raise a number when a change to the code moves that result, and what it decides is made again.
tests/test_versions.py holds each number to golden values, and names the one to raise.
"""

VERSIONS = {
    "preparation": 5,  # a task's rows, splits, counts and floors
    "encoding": 1,  # image features
    "views": 1,  # how an augmented view is made from an image
    "text-encoding": 1,  # question features
    "scoring": 1,  # a VLM's V and its vision tower's output. Raising it costs every teacher pass
    "vlm-states": 1,  # a VLM's states at the image and after the prompt
    "contrastive": 1,  # the logits of CLIP and its kin
    "own-teacher": 1,  # how a teacher of the user's own is called
    "fitted-head": 1,  # a fitted teacher's folds and heads
    "transfer-rows": 2,  # which frames are paired with which questions
    "inference": 1,  # a trained student's logits
    "weights": 2,  # the teachers' weights
    "training": 1,  # seeds, targets, losses, the backward pass and the loop
    "pooling": 3,  # how a pooling student is built and trained. A stored one keeps its logits
    "by-frame": 1,  # batches that go by frame, and how an encoder's top is trained in them
    "boxes": 1,  # the loss by which boxes guide attention
    "row-gradients": 1,  # the Fisher values of a student of the user's own
    "scope": 1,  # what a student abstains on, and its temperatures
    "evaluation": 7,
    "report": 10,
    # What each method adds to training.
    "ft": 1,
    "er": 1,
    "der++": 1,
    "lwf": 1,
    "online-ewc": 1,
    "ewc++": 1,
    "lmt++": 1,
    "lmt": 1,
    "lmt-rehearse": 1,
    "rehearse-uniform": 1,
    "rehearse-no-llm": 1,
    "lmt-recall": 6,
    "lmt-transfer": 2,
    "lmt-self": 1,
    "no-transfer": 1,
    "ds-only": 1,
    "di-only": 1,
    "fixed-weights": 1,
    "no-llm": 1,
    "uniform-llm": 1,
    "joint": 1,
    # Surgical-LVLM.
    "conversations": 1,
    "tuning": 1,
    "replying": 1,
    "grounding": 1,
    "lvlm-evaluation": 2,
    "lvlm-report": 4,
}

# Release 0.1.0 keyed its trained models by these digests of its source. They stand for version 1,
# so that its students, adapters and grounding models are reused.
FIRST_VERSION_KEYS = {
    "plain": "2b4fbaca4d5ef5c361e010219168f4ad",
    "ft": "812e528aff0c7f3f60f29f3c360c4200",
    "er": "74f50d4986a7e8a7d0a7f4040882a4ef",
    "lwf": "df6cf8472a05ad7ecab0dc8011ee9c8c",
    "online-ewc": "6a74333a3981f8769a9fc6f041c9cc82",
    "ewc++": "c03d91fdf2cd13ea348cb8ade915f42b",
    "lmt++": "2f6565204231cdda4e6d52ea7dff751a",
    "lmt": "dc73547899ccacf74f2df2b037295d0d",
    "ds-only": "dcc4ae15a948f4960f31c527853205e3",
    "di-only": "41843002294716555a4c91523560dfcf",
    "fixed-weights": "fe3cfea1b2b12a2ad25142f6b86b5d4f",
    "no-llm": "9516baf66572d381df04a3b85e4a951c",
    "uniform-llm": "0cf9dfec402a4c678a5928792a886feb",
    "joint": "095d43525fb1ca1a654a44d15d3bcd65",
    "tuning": "e122185679b6230ebc749ba56646fed1",
    "grounding": "009f1562fae36a54b5e910b2899eeb5c",
}


def raised(*computations: str) -> dict[str, int]:
    """Those past version 1, which goes without saying: naming it would change stored keys."""
    return {f"{name}_version": VERSIONS[name] for name in computations if VERSIONS[name] > 1}


def training_code(name: str, *computations: str) -> object:
    """What stands for the code in the key of a trained model. `name` is its kind or method."""
    return raised(*computations) or FIRST_VERSION_KEYS.get(name)
