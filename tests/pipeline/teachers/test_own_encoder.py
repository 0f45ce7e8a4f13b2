"""An encoder of the user's own, as a file and as a module."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY
from projects import SMALL_HEADS, cells_scored, run
from safetensors.torch import save_file
from tiny_backbones import EXAMPLE, noise
from torch import nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import Model, Trainer, cache_llm, read_task
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.own_encoder import find_encoder

SMALL = {"student": {"width": 8, "heads": 2}, "train": {"epochs": 1}}


def module(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), activation(), nn.Dropout())


def test_the_manual_shows_the_example():
    assert EXAMPLE.read_text() in (REPOSITORY / "docs/students.md").read_text()


def test_editing_the_file_or_its_weights_encodes_again_and_moving_it_does_not(task, capsys):
    def encoded(file):
        assert run("cache-features", task, "--encoder", file, "--out", "f.h5") == 0
        return cells_scored(capsys.readouterr().err)

    Path("first").mkdir()
    assert [encoded(shutil.copy(EXAMPLE, "first")) for _ in range(2)] == [7, 0]
    file = Path("first").rename("moved") / "encoder.py"
    assert encoded(file) == 0
    weights = find_encoder(file, 2).made.state_dict()
    save_file({name: 2 * value for name, value in weights.items()}, "moved/encoder.safetensors")
    assert encoded(file) == 7
    file.write_text(file.read_text().replace("GELU", "ReLU"))
    assert encoded(file) == 7


def test_a_module_gets_levels_from_0_to_1_and_is_left_as_it_was():
    given, image = module(), noise(0, (48, 32))
    given.image_size = 32, 48
    found = find_encoder(given, 2).load().encode([image]).cpu()
    assert given.training and not given[1].running_mean.any()
    pixels = torch.tensor(np.asarray(image) / 255).float().permute(2, 0, 1)
    with torch.no_grad():
        grid = given.eval()(pixels[None])[0]
    torch.testing.assert_close(found[0, 1], grid[:, :2, 3:].mean((1, 2)))


def test_a_module_trains_students_and_its_checkpoint_takes_no_other(task, caplog):
    given, row = module(), read_task(task).rows[0]
    trainer = Trainer("ft", features={"encoder": given, "size": 32, "grid": 2, "views": 1}, **SMALL)
    second = trainer.train_step(task, "b", after=trainer.train_step(task, "a"))
    given[0].bias.data += 1
    expected = second.ask(row.path, row.question)
    assert Model("b", module()).ask(row.path, row.question) == expected
    assert "Warning" not in caplog.text
    for other in (given, module(nn.Tanh)):
        with pytest.raises(LogitbankError, match="another version of the encoder Sequential"):
            Model("b", other).ask(row.path, row.question)
    with pytest.raises(LogitbankError, match="comes from another encoder"):
        trainer.train_step(task, "c", after=second)
    with pytest.raises(LogitbankError, match="`code=`"):
        Model("b").predict([row], bank="empty")

    # As a new release of torch might add.
    (later := module()).new_attribute = 1
    assert Model("b", later).ask(row.path, row.question) == expected
    assert "its settings or a library have changed" in caplog.text

    # A file that makes the same module serves too.
    imports = "import torch\nfrom torch import nn\n"
    Path("same.py").write_text(f"{imports}{inspect.getsource(module)}load = module")
    assert run("predict", "b", task, "--out", "p.csv", "--code", "same.py", "--bank", "new") == 0


@pytest.mark.slow
def test_workers_encode_as_one_process_does(task):
    read, fitted = read_task(task), SMALL_HEADS | {"size": 32}
    asked = read.rows, read.answers(), module()
    alone = cache_llm(*asked, "alone.zarr", fitted=fitted, bank="first")
    shared = cache_llm(*asked, "shared.zarr", fitted=fitted, bank="second", workers=2)
    np.testing.assert_allclose(shared.read(alone.keys), alone.read(alone.keys), atol=1e-3)


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ("pixels.mean((2, 3))", r"gave \(2, 3\) for 2 images of 32 × 32"),
        ("pixels.permute(0, 2, 3, 1)", "images × features × rows × columns"),
        ("{'grid': pixels}", "gave dict"),
        ("pixels - pixels.mean(0)", "beside other images"),
        ("torch.rand_like(pixels)", "change from call to call"),
        ("pixels / 0", "not finite"),
        ("pixels.nothing", r'(?s)failed:.*mine\.py", line 4.*AttributeError'),
    ],
)
def test_a_network_that_breaks_the_rules_is_refused(result, said):
    lines = "import torch", "class Mine(torch.nn.Module):", "  def forward(self, pixels):"
    Path("mine.py").write_text("\n".join([*lines, f"    return {result}", "load = Mine"]))
    with pytest.raises(LogitbankError, match=said):
        find_encoder("mine.py", 2, size=32)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "There is no encoder's file"),
        ("x = 1", "that returns the encoder"),
        ("from torch.nn import Identity as load", "attribute `image_size`"),
        ("def load(): return load\nload.image_size = 32", "is a function. Give an `nn.Module`"),
        ("def load(): return load\nload.image_size = 'large'", "Reading `image_size`"),
    ],
)
def test_a_file_that_gives_no_encoder_is_refused(source, said):
    if source:
        Path("mine.py").write_text(source)
    with pytest.raises(LogitbankError, match=said):
        find_encoder("mine.py", 2)


def test_a_grounding_model_takes_no_code():
    with pytest.raises(LogitbankError, match="a grounding model's encoder cannot"):
        EncoderSpec.find(str(EXAMPLE))
