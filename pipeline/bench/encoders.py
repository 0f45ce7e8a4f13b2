"""Our image encoder beside the same model in other engines, each used as its own manual shows."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.portable.exported import SLOW_OPTIMISERS
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.runtime.engine import compile_options, example_of, openvino
from logitbank.pipeline.runtime.kernels import is_quick
from logitbank.pipeline.runtime.model_folder import settings_of
from logitbank.pipeline.teachers.backbones import TransformersBackbone
from logitbank.pipeline.teachers.encoder_kinds import trained_size
from logitbank.pipeline.teachers.encoders import EncoderSpec

IMAGES, BATCHES = 16, (1, 8)
# Takes a batch of pixels, and gives its grids.
Network = Callable[[Tensor], Any]
# Makes one from the stock model, a precision and an example batch.
Rival = Callable[[torch.nn.Module, str, Tensor], Network]


def encoders(work: Workload) -> Iterator[Figure]:
    if best_device().type != "cpu":
        raise LogitbankError('The engines are timed on the CPU. Set CUDA_VISIBLE_DEVICES="".')
    spec = EncoderSpec.find(work.encoder)
    stock = TransformersBackbone(folder := spec.files.fetch(), settings_of(folder)).eval()
    pixels = example_of(IMAGES, 3, *trained_size(spec.files))
    exact = stock(pixels).numpy()
    for precision in filter(is_quick, ("float32", "mixed")):
        rivals: dict[str, Rival] = {"PyTorch": _in_pytorch, "OpenVINO": _in_openvino}
        if precision == "float32":  # It has no bfloat16 products for a CPU.
            rivals["ONNX Runtime"] = partial(_in_onnx_runtime, work)
        ours = partial(_in_batches, spec.at(precision).load().network, pixels, max(BATCHES))
        theirs = [_quickest(partial(make, stock, precision), pixels) for make in rivals.values()]
        runs: list[Callable[[], np.ndarray]] = [ours, *theirs]
        our_error, *errors = (np.abs(run() - exact).mean() for run in runs)
        our_times, *times = interleaved(work.rounds, *runs)
        for name, spent, error in zip(rivals, times, errors, strict=True):
            note = (
                f"{1000 * median(our_times) / IMAGES:.3g} ms an image against "
                f"{1000 * median(spent) / IMAGES:.3g}; features off by a mean of {our_error:.1g} "
                f"against {error:.1g}"
            )
            title = f"{spec.name} in {precision} against {name}"
            yield Figure(title, ratios(spent, our_times), "×", note)


def _in_batches(network: Network, pixels: Tensor, size: int) -> np.ndarray:
    return np.concatenate([np.asarray(network(some)) for some in pixels.split(size)])


def _quickest(make: Callable[[Tensor], Network], pixels: Tensor) -> Callable[[], np.ndarray]:
    """The run over all the pixels, in the size of batch that suits the engine best."""
    # Tracers warn of every size that they take as fixed.
    with warnings.catch_warnings(action="ignore"):
        runs = [partial(_in_batches, make(pixels[:size]), pixels, size) for size in BATCHES]
    return min(runs, key=lambda run: min(seconds(run) for _ in range(2)))


def _in_pytorch(stock: torch.nn.Module, precision: str, example: Tensor) -> Network:
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed")
    return autocast(lambda pixels: stock(pixels).float())


def _in_openvino(stock: torch.nn.Module, precision: str, example: Tensor) -> Network:
    graph = openvino().convert_model(stock, example_input=example, input=[[*example.shape]])
    compiled = openvino().compile_model(graph, "CPU", compile_options(precision))
    return lambda pixels: compiled(pixels.numpy())[0]


def _in_onnx_runtime(
    work: Workload, stock: torch.nn.Module, precision: str, example: Tensor
) -> Network:
    # It reports home unless this is set before it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    file, options = work.folder / f"{len(example)}.onnx", onnxruntime.SessionOptions()
    torch.onnx.export(stock, (example,), file, input_names=["pixels"], dynamo=False)
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would spin into the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=SLOW_OPTIMISERS
    )
    return lambda pixels: session.run(None, {"pixels": pixels.numpy()})[0]
