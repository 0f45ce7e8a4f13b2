"""Tracing PyTorch code into an ONNX file, with stand-ins for what ONNX lacks."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

OPSET = 20
# The domain of a mark in a traced graph. None is left in a file.
MARKS = "logitbank"


class WhereWanted(torch.autograd.Function):
    """`torch.where`, whose costly values a graph works out only if some of them are wanted."""

    @staticmethod
    def forward(context: Any, is_wanted: Tensor, costly: Tensor, otherwise: Tensor) -> Tensor:
        return costly.where(is_wanted, otherwise)

    @staticmethod
    def symbolic(graph: Any, is_wanted: Any, costly: Any, otherwise: Any) -> Any:
        return graph.op(f"{MARKS}::Where", is_wanted, costly, otherwise).setType(otherwise.type())


def write_graph(
    file: Path,
    function: Callable[..., Any],
    modules: Sequence[nn.Module],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    free_axes: Mapping[str, Mapping[int, str]],
) -> None:
    """Trace a function of these frozen modules. Only the sizes of its `free_axes` may change."""
    import onnx

    # The tracer warns of every size that it takes as fixed.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced, example = _Traced(function, modules).eval(), tuple(inputs.values())
        # What it makes on first use must not be made by the tracer, as it is kept.
        traced(*example)
        torch.onnx.export(
            traced,
            example,
            str(file),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=free_axes,
            opset_version=OPSET,
            dynamo=False,
        )
    # Above 2 GB, the weights are in files of their own beside it.
    model = onnx.load(file, load_external_data=False)
    while mark := next((node for node in model.graph.node if node.domain == MARKS), None):
        _branch_at(mark, model.graph)
    del model.opset_import[:]
    model.opset_import.add(version=OPSET)
    onnx.save(model, file)


class _Traced(nn.Module):
    def __init__(self, function: Callable[..., Any], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self._function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Any:
        with _StandIns():
            return self._function(*inputs)


class _StandIns(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return STAND_INS.get(function, function)(*arguments, **options or {})


def _embedding_bag(numbers: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """The exporter's own is a slow loop, and refuses padding."""
    if numbers.ndim != 2 or options["mode"] != "sum" or options["per_sample_weights"] is not None:
        return functional.embedding_bag(numbers, weight, **options)
    vectors = functional.embedding(numbers, weight)
    if (padding := options["padding_idx"]) is not None:
        vectors = vectors * (numbers != padding)[..., None]
    return vectors.sum(1)


def _adaptive_avg_pool2d(grid: Tensor, size: Any) -> Tensor:
    """ONNX pools only to a size that divides the grid's."""
    return _by_products(functional.adaptive_avg_pool2d, grid, size)


def _interpolate(grid: Tensor, size: Any = None, **options: Any) -> Tensor:
    """The exporter lacks antialiasing, with which some encoders fit their positions to a size."""
    if options["antialias"] and size is not None:
        return _by_products(functional.interpolate, grid, size, **options)
    return functional.interpolate(grid, size, **options)


def _by_products(resize: Callable[..., Tensor], grid: Tensor, size: Any, **options: Any) -> Tensor:
    """A linear way of resizing, as a product along each of the grid's sides."""
    sides = size if isinstance(size, Sequence) else (size, size)
    down, across = (
        _weights_of(resize, int(old), int(new or old), **options)
        for old, new in zip(grid.shape[-2:], sides, strict=True)
    )
    return down.T @ (grid @ across)


@cache
def _weights_of(resize: Callable[..., Tensor], old: int, new: int, **options: Any) -> Tensor:
    """Old × new. Made before the tracer starts, and kept, they are constants of its graph."""
    return resize(torch.eye(old)[None, None], (old, new), **options)[0, 0]


def _layer_norm(values: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    """While it is traced, a shape holds tensors, and the exporter needs numbers."""
    return functional.layer_norm(values, [int(size) for size in shape], **options)


def _unflatten(values: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter's own fixes the sizes of the example."""
    shape = list(values.shape)
    return values.reshape(*shape[:dim], *sizes, *shape[dim:][1:])


def _mt(values: Tensor) -> Tensor:
    return values.transpose(-1, -2)


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    functional.embedding_bag: _embedding_bag,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    functional.interpolate: _interpolate,
    functional.layer_norm: _layer_norm,
    Tensor.unflatten: _unflatten,
    Tensor.mT.__get__: _mt,  # type: ignore[attr-defined]
}


def _branch_at(mark: Any, graph: Any) -> None:
    """Replace a `WhereWanted` with an `If`, which holds the nodes that only it needs."""
    from onnx import TensorProto, helper

    (is_wanted, costly, otherwise), (result,) = mark.input, mark.output
    mark.input[1] = otherwise
    nodes, needed = list(graph.node), {output.name for output in graph.output}
    outside, inside = list[Any](), list[Any]()
    for node in reversed(nodes):
        if needed.isdisjoint(node.output):
            inside.insert(0, node)
        else:
            needed.update(_read_by([node]))
            outside.insert(0, node)

    def branch(name: str, before: list[Any], kind: str, *inputs: str) -> Any:
        last = helper.make_node(kind, inputs, [name])
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([*before, last], name, [], [output])

    place = outside.index(mark)
    outside[place : place + 1] = [
        helper.make_node("ReduceMax", [is_wanted], [f"{result}/any"], keepdims=0),
        helper.make_node(
            "If",
            [f"{result}/any"],
            [result],
            then_branch=branch(f"{result}/some", inside, "Where", is_wanted, costly, otherwise),
            else_branch=branch(f"{result}/none", [], "Identity", otherwise),
        ),
    ]
    del graph.node[:]
    graph.node.extend(outside)


def _read_by(nodes: Iterable[Any]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _read_by(attribute.g.node)
