import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from logitbank.stages.options import AsJson


def inspect(
    store: Annotated[Path, Argument(help="A Zarr store.")], as_json: AsJson = False
) -> None:
    """Say what made a store, how large it is, and how good a teacher it is."""
    from rich.filesize import decimal

    from logitbank.cache.software import in_words
    from logitbank.cache.store import Store
    from logitbank.pipeline.scoring.inspection import describe_store

    about = describe_store(Store(store))
    if as_json:
        print(json.dumps(about))
        return
    teacher = about["teacher"]
    lines = {
        "teacher": teacher["name"],
        **{
            name: teacher[name]
            for name in ("prompt", "precision", "image_tokens")
            if name in teacher
        },
        **about["shortlist"],
        "fingerprint": about["fingerprint"],
        "scored with": "; ".join(map(in_words, about["software"])) or "not recorded",
        "size": f"{about['rows']:,} rows × {about['labels']:,} answers, {decimal(about['bytes'])}",
        "accuracy": f"{about['accuracy']:.3f}",
        "entropy": ", ".join(
            f"{share:.1%} of uniform ({k})" for k, share in about["entropy"].items()
        ),
        "favourites": ", ".join(f"{k} {share:.1%}" for k, share in about["favourites"].items()),
    }
    if about["fault"]:
        lines["fault"] = f"it {about['fault']}, so no student can learn from it"
    print("\n".join(f"{name:<12} {value}" for name, value in lines.items()))
