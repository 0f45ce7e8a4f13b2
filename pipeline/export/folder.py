"""Writing an export's folder, which is published only if it answers as its checkpoint does."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import (
    checksums,
    is_litter,
    publishing,
    read_sealed,
    require_replaceable,
    write_sealed,
)
from logitbank.cache.software import software
from logitbank.pipeline import portable
from logitbank.pipeline.export.check import Checked, checked
from logitbank.pipeline.export.networks import Networks
from logitbank.pipeline.export.tokens import write_tokenizer
from logitbank.pipeline.portable.exported import ABOUT, FORMAT, FORMAT_VERSION
from logitbank.pipeline.runtime.device import on_the_cpu
from logitbank.pipeline.runtime.kernels import with_stock_layers
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OwnStudent

RUN = '''\
"""Ask this folder's student: `python run.py IMAGE QUESTION...`, or import `ExportedModel`.

It needs onnxruntime, NumPy and Pillow. It is research software, and no medical device.
"""

import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
if __package__:
    from .portable.exported import ExportedModel, ExportError, main
else:
    sys.path.insert(0, str(FOLDER))
    from portable.exported import ExportedModel, ExportError, main

__all__ = ["ExportError", "ExportedModel"]

if __name__ == "__main__":
    main(FOLDER)
'''
OWN_STUDENT = (
    " A student of your own must read its questions only through `hashed_words` and "
    "`question_features`, count rows and words with `.shape` and not with `len`, and not branch on "
    "a tensor's values."
)


def export(checkpoint: Checkpoint, out: Path) -> Checked:
    require_replaceable(out, "an export as logitbank wrote it", _is_export(out))
    with on_the_cpu(), with_stock_layers():
        networks = Networks(checkpoint)
        with publishing(out) as draft, _refusing(checkpoint):
            _write(draft, checkpoint, networks)
            return checked(draft, networks, checkpoint.scope)


def _write(folder: Path, checkpoint: Checkpoint, networks: Networks) -> None:
    (folder / "portable").mkdir(parents=True)
    text, resizer, scope = networks.text_encoder, networks.encoder.resizer, checkpoint.scope
    for source in Path(portable.__file__).parent.glob("*.py"):
        if text or source.name != "tokenizer.py":
            shutil.copyfile(source, folder / "portable" / source.name)
    (folder / "run.py").write_text(RUN)
    mean, deviation = resizer.statistics
    about = {
        "format": FORMAT,
        "run": checkpoint.run,
        "answers": checkpoint.answers,
        "image": {"size": resizer.size, "mean": mean, "deviation": deviation},
        "text": write_tokenizer(folder, text, scope.questions) if text else None,
        "scope": scope.record,
        "software": software(),
    }
    networks.write_graphs(folder)
    write_sealed(folder / ABOUT, about | {"files": checksums(folder)}, FORMAT_VERSION)


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The tracer raises any kind, and may add its whole graph.
        cause = str(error).partition("[Caused by the value")[0].strip() or type(error).__name__
        hint = OWN_STUDENT if isinstance(checkpoint.settings, OwnStudent) else ""
        raise LogitbankError(
            f"{checkpoint.folder} cannot be exported: {cause[:600].rstrip('.')}.{hint}"
        ) from error


def _is_export(folder: Path) -> bool:
    """Whether it is an earlier export, with no file that the user has added or changed."""
    with suppress(LogitbankError, OSError):
        about = read_sealed(folder / ABOUT, FORMAT_VERSION)
        if about.get("format") == FORMAT:
            return all(
                name == ABOUT or "__pycache__/" in name or about["files"].get(name) == checksum
                for name, checksum in checksums(folder).items()
                if not is_litter(Path(name))
            )
    return False
