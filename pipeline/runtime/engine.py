"""Running a frozen PyTorch module in OpenVINO, which fuses the steps between its products.

The module is traced into a graph that takes its weights as inputs. That graph is small, is the same
for all weights of one architecture, and holds nothing of anyone's data, so it is kept in the user's
cache folder. Each load puts the module's weights into it, and compiles it for the processor.
"""

import inspect
import logging
import platform
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.cache.keys import digest, file_digest
from logitbank.cache.software import software
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.runtime.kernels import keeps_stock_layers

# A smaller module is quick enough as it is. A larger one spends nearly all its time in products,
# and would gain too little for the second copy of its weights that the engine holds.
FEWEST_WEIGHTS, MOST_WEIGHTS = 5e6, 6e8
# OpenVINO's mark for a size that may change from call to call.
ANY = -1
# How far a new graph's results may be from PyTorch's, as a share of their size.
TOLERANCE = 1e-4
GRAPH, CHECKSUM, TELEMETRY = "graph.xml", "checksum", "openvino_telemetry"
log = logging.getLogger(__name__)


class Engine:
    """A compiled module. It takes and gives float32 or integer tensors, and has no gradients."""

    def __init__(self, graph: Any, weights: Mapping[str, Tensor], precision: str) -> None:
        _bind(graph, list(weights.values()))
        self._outputs = len(graph.outputs)
        if precision == "mixed":
            _keep_float32_between_products(graph)
        compiled = _core().compile_model(graph, "CPU", compile_options(precision))
        self._request = compiled.create_infer_request()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = [tensor.contiguous().numpy() for tensor in inputs]
        results = self._request.infer(arrays, share_inputs=True).to_tuple()
        return [torch.from_numpy(result) for result in results[: self._outputs]]


def compile_options(precision: str) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "mixed" else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        # Or the threads of several workers would all be held to the first cores.
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
    }


def suits_engine(module: nn.Module) -> bool:
    """Whether the module's size, type and device are those at which the engine is quicker."""
    weights = list(module.parameters())
    return (
        (sys.platform, platform.machine()) == ("linux", "x86_64")
        and best_device().type == "cpu"
        and all(weight.dtype == torch.float32 for weight in weights)
        and FEWEST_WEIGHTS <= sum(weight.numel() for weight in weights) <= MOST_WEIGHTS
    )


def example_of(*shape: int) -> Tensor:
    """Noise to trace and check a module with, drawn without touching the process's generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def engine_for(
    module: nn.Module, inputs_of: Callable[[int], Sequence[Tensor]], precision: str
) -> Engine | None:
    """The module's engine, or None if it is better left to PyTorch.

    `inputs_of` gives an example of its inputs for 2 or 3 things, such as images or tokens. The
    sizes in which the two examples differ may change from call to call, and the others are fixed.
    """
    if keeps_stock_layers.get() or not suits_engine(module):
        return None
    weights = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    try:
        return Engine(_graph_of(module, inputs_of(2), inputs_of(3), weights), weights, precision)
    except Exception as error:  # A new release of a model may do what cannot be converted.
        log.warning("Warning: OpenVINO cannot run this model, so PyTorch will: %.300s", error)
        return None


def _graph_of(
    module: nn.Module,
    example: Sequence[Tensor],
    other: Sequence[Tensor],
    weights: Mapping[str, Tensor],
) -> Any:
    """The module's kept graph, or else one that is traced on `example` and checked on `other`."""
    shapes = [
        [size if size == then else ANY for size, then in zip(one.shape, two.shape, strict=True)]
        for one, two in zip(example, other, strict=True)
    ] + [[*weight.shape] for weight in weights.values()]
    folder = graphs_folder() / _key(module, list(weights), shapes)
    with suppress(OSError, LogitbankError):  # It is not there yet, or is damaged.
        if (folder / CHECKSUM).read_bytes() == _checksum(folder):
            return _core().read_model(folder / GRAPH)
    graph = _converted(module, example, weights, shapes)
    _require_agreement(Engine(graph.clone(), weights, "float32"), module, other)
    with suppress(OSError, LogitbankError), publishing(folder) as draft:
        draft.mkdir()
        openvino().save_model(graph, draft / GRAPH, compress_to_fp16=False)
        (draft / CHECKSUM).write_bytes(_checksum(draft))
    return graph


def graphs_folder() -> Path:
    from platformdirs import user_cache_path  # which a bare GPU host may lack

    return user_cache_path("logitbank") / "graphs"


@cache
def openvino() -> Any:
    """The library, without the package through which importing it would report home."""
    callers = sys.modules.get(TELEMETRY)
    # With None here that package cannot be imported, and OpenVINO takes its own silent stub.
    sys.modules[TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[TELEMETRY]
        if callers:
            sys.modules[TELEMETRY] = callers


@cache
def _core() -> Any:
    return openvino().Core()


def _key(module: nn.Module, names: list[str], shapes: list[list[int]]) -> str:
    """A digest of all that decides a graph: layers, settings, shapes and code, but no weight."""
    parts: list[Any] = list(module.modules())
    configs = {id(part.config): part.config for part in parts if hasattr(part, "config")}
    settings = [config.to_json_string() for config in configs.values()]
    folders = {Path(inspect.getfile(kind)).parent for kind in {Engine, *map(type, parts)}}
    sources = [file for folder in folders for file in folder.glob("*.py")]
    code = sorted(map(file_digest, sources)), software(), openvino().__version__
    return digest([repr(module), settings, names, shapes, code])


def _checksum(folder: Path) -> bytes:
    """Of a kept graph's two files: its steps, and its constants."""
    return digest([file_digest(file) for file in sorted(folder.glob("graph.*"))]).encode()


def _converted(
    module: nn.Module,
    example: Sequence[Tensor],
    weights: Mapping[str, Tensor],
    shapes: list[list[int]],
) -> Any:
    """The module's graph. Its inputs are the module's own, and then each of its weights."""
    # The tracer knows a tensor by its identity, so it sees the module read these inputs.
    inputs = (*example, *weights.values())

    def call(*given: Tensor) -> Any:
        return module(*given[: len(example)])

    # The tracer warns of every size that it takes as fixed.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return _as_graph(torch.jit.trace(call, inputs, check_trace=False), inputs, shapes)


@torch.no_grad()
def _require_agreement(engine: Engine, module: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Raise unless both give the same first result, on inputs that the tracer has not seen."""
    results = module(*inputs)
    expected, found = results if torch.is_tensor(results) else results[0], engine(*inputs)[0]
    most = TOLERANCE * expected.norm()
    if found.shape != expected.shape or not (found - expected).norm() <= most:
        raise ValueError("its results differ from PyTorch's")


def _as_graph(traced: Any, inputs: Sequence[Tensor], shapes: list[list[int]]) -> Any:
    """Convert by OpenVINO's front end. Its `convert_model` reports home, and silences logging."""
    library = openvino()
    frontend = library.frontend.FrontEndManager().load_by_framework("pytorch")
    decoders = import_module("openvino.frontend.pytorch.ts_decoder")
    # It must outlive the conversion, and the front end does not keep it alive.
    decoder = decoders.TorchScriptPythonDecoder(traced, example_input=inputs)
    model = frontend.load(decoder)
    for place, tensor, shape in zip(model.get_inputs(), inputs, shapes, strict=True):
        model.set_element_type(place, library.Type(tensor.detach().numpy().dtype))
        model.set_partial_shape(place, library.PartialShape(shape))
    return frontend.convert(model)


def _bind(graph: Any, weights: Sequence[Tensor]) -> None:
    """Turn the graph's last inputs into constants, which share the weights' memory."""
    for parameter, weight in zip(graph.get_parameters()[-len(weights) :], weights, strict=True):
        constant = openvino().op.Constant(weight.detach().contiguous().numpy(), shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        graph.remove_parameter(parameter)
    graph.validate_nodes_and_infer_types()


def _keep_float32_between_products(graph: Any) -> None:
    """Have only the inputs of the layers' products rounded, which takes a quarter off V's error.

    Told to use bfloat16, OpenVINO rounds all but the steps that lead to an output with no product
    on the way. So the input of every product is made to lead to one more output, which nobody
    reads. A product then gives float32 if a step is fused into it, so each gets one that does
    nothing.
    """
    steps, largest, firsts = openvino().opset13, torch.finfo(torch.bfloat16).max, []
    for product in graph.get_ordered_ops():
        # A layer's weight is a matrix, where attention multiplies stacks of them.
        if product.get_type_name() == "MatMul" and len(product.get_input_partial_shape(1)) == 2:
            firsts.append(steps.gather(steps.reshape(product.input_value(0), [-1], False), [0], 0))
            readers = product.output(0).get_target_inputs()
            unchanged = steps.clamp(product.output(0), -largest, largest)
            for reader in readers:
                reader.replace_source_output(unchanged.output(0))
    if firsts:
        graph.add_results([steps.result(steps.concat(firsts, 0))])
