"""The frozen image encoder."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from projects import cells_scored, run

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import RESNET
from logitbank.pipeline.teachers.encoders import EncoderSpec

OUT = Path("features.h5")


@pytest.mark.network
def test_resnet_18_is_pooled_to_5_by_5(task, capsys):
    assert run("cache-features", task, "--out", OUT, "--encoder", RESNET, "--grid", 5) == 0
    assert cells_scored(capsys.readouterr().err) == 7
    image = Image.open(task / "images/train-000.png").resize((256, 300), Image.BILINEAR)
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    resnet = transformers.ResNetModel.from_pretrained(EncoderSpec.find(RESNET).files.fetch())
    grid = resnet(torch.tensor(pixels).permute(2, 0, 1)[None].float()).last_hidden_state[0]
    with h5py.File(OUT) as file:
        assert file["patches"].shape == (7, 25, 512) and grid.shape == (512, 10, 8)
        # Patch 5r + c is row r and column c.
        expected = grid[:, 2:4, 6:8].mean((1, 2)).detach()
        np.testing.assert_allclose(file["patches"][0, 9], expected, atol=1e-4)


def test_a_transformer_encoder_gives_its_patches_without_the_class_token(task, model_folder):
    spec, row = EncoderSpec.find(str(model_folder("dinov2")), grid=16), read_task(task).rows[0]
    encoder, outputs = spec.load(), []
    encoder.network.model.register_forward_hook(
        lambda _, __, out: outputs.append(out.last_hidden_state)
    )
    np.testing.assert_allclose(encoder.score([row], ["patches"])[0, 0], outputs[0][0, 1:].cpu())
