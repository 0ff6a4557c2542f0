"""Replaces each region of an ATen graph by one call of torch.ops.tenon._graph."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import getitem
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tenon import _core
from tenon.torch._define import define
from tenon.torch._eager import eager
from tenon.torch._freeze import weight_norm
from tenon.torch._program import dtype_name, interleave
from tenon.torch._regions import Partition, Region, is_symbolic
from tenon.torch._translate import KEPT, LAYERS
from tenon.torch._whole import ORIGINALS

aten = torch.ops.aten

# ---- The operator ----


def _allocate(like: Tensor, dtypes: str, ranks: list[int], geometry: list[int]) -> list[Tensor]:
    """`geometry` holds the sizes and then the strides of each output."""
    numbers = iter(geometry)
    return [
        like.new_empty_strided([*islice(numbers, rank)], [*islice(numbers, rank)], dtype=getattr(torch, dtype))
        for dtype, rank in zip(dtypes.split(), ranks, strict=True)
    ]


def note(notes: str) -> None:
    """Count each line for `report`. It has a name, a tab and a text."""
    for line in notes.splitlines():
        _core.note_declined(*line.split("\t"))


@eager
def _graph(program: str, inputs: list[Tensor], weights: list[Tensor], given: list[int], notes: str, *rest: Any) -> Any:
    outputs = _allocate(inputs[0], *rest)
    attrs = {"program": program, "given": array("q", given).tobytes()}
    _core.run("graph", interleave(inputs, weights), tuple(outputs), attrs)
    note(notes)
    return outputs


_library = torch.library.Library("tenon", "FRAGMENT")
_library.define(
    "_graph(str program, Tensor[] inputs, Tensor[] weights, SymInt[] given, str notes, str dtypes, int[] ranks, "
    "SymInt[] geometry) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
_library.impl("_graph", _graph, "CPU")
torch.library.register_fake("tenon::_graph", lambda _, inputs, *rest: _allocate(inputs[0], *rest[3:]), lib=_library)

define(
    "_weight_norm(Tensor v, Tensor g, int dim) -> Tensor",
    lambda *args: weight_norm(*args).detach(),
    lambda v, g, dim: torch.empty_like(v),
)


# ---- Editing a graph ----


def _trace_before(anchor: Node, function: Callable[..., Any], operands: Sequence[Node], table: Any = None) -> Any:
    """Insert the nodes that `function` runs on the operands' values, and return those of its results."""
    with enable_python_dispatcher():
        traced = make_fx(lambda values: function(*values), table)([node.meta["val"] for node in operands])
    placeholders = [node for node in traced.graph.nodes if node.op == "placeholder"]
    with anchor.graph.inserting_before(anchor):
        return anchor.graph.graph_copy(traced.graph, dict(zip(placeholders, operands, strict=True)))


def _symbols(placeholders: Sequence[Node]) -> dict[Any, Node]:
    """Dynamo passes each symbolic size as an argument of its own."""
    sizes = [(node.meta.get("val"), node) for node in placeholders]
    return {size.node.expr: node for size, node in sizes if isinstance(size, SymInt) and size.node.expr.is_symbol}


class _Arithmetic(PythonReferenceAnalysis):
    """How to compute each of SymPy's functions on symbolic numbers. PyTorch lacks the one that resizing uses."""

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


def _evaluate(size: Any, values: dict[Any, SymInt]) -> Any:
    """Compute a size, or its SymPy expression, anew from the values of the symbols."""
    size = size.node.expr if isinstance(size, SymInt) else size
    return int(size) if getattr(size, "is_number", True) else sympy_interp(_Arithmetic, values, size)


def _detach_sizes(module: GraphModule, symbols: dict[Any, Node]) -> None:
    """Let no size be read from a tensor, which would have to leave its region for that."""
    for node in list(module.graph.nodes):
        if node.target not in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            continue
        size = node.meta["val"]
        if not isinstance(size, SymInt) or size.node.expr.is_number or not size.node.expr.free_symbols <= set(symbols):
            continue

        def compute(*values: SymInt, size: SymInt = size) -> Any:
            return [_evaluate(size, dict(zip(symbols, values, strict=True)))]

        node.replace_all_uses_with(*_trace_before(node, compute, [*symbols.values()]))
        module.graph.erase_node(node)


def _call(region: Region, anchor: Node, symbols: dict[Any, Node], notes: str) -> None:
    program, likes = region.program, [node.meta["val"] for node in region.outputs]
    inputs, weights = ([*nodes] for nodes in program.arguments.values())

    def call(*operands: Any) -> Any:
        rest = iter(operands)
        tensors = [*islice(rest, len(inputs))], [*islice(rest, len(weights))]
        values = dict(zip(symbols, rest, strict=True))
        return torch.ops.tenon._graph(
            program.text([program.results[node] for node in region.outputs]),
            *tensors,
            [_evaluate(size, values) for size in program.given],
            notes,
            " ".join(dtype_name(like.dtype) for like in likes),
            [like.dim() for like in likes],
            [_evaluate(number, values) for like in likes for number in (*like.shape, *like.stride())],
        )

    results = _trace_before(anchor, call, [*inputs, *weights, *symbols.values()])
    for node, result in zip(region.outputs, results, strict=True):
        node.replace_all_uses_with(result)


def _reuse_normed_weights(module: GraphModule) -> None:
    """The older weight_norm stores each weight in its module, so that is an output of the graph. Give the one that
    `freeze` has computed, if there is one. Nothing else may read it, since Inductor reuses its operands' memory."""
    for node in module.graph.find_nodes(op="call_function", target=aten._weight_norm_interface.default):
        v, g, *dim = node.args
        if len(node.users) != 1 or not v.meta["val"].is_contiguous():
            continue
        (weight,) = node.users
        if weight.args[1] == 0 and all(user.op == "output" for user in weight.users):
            weight.target, weight.args = torch.ops.tenon._weight_norm.default, (v, g, *(dim or [0]))


def take_apart(module: GraphModule, table: dict[Any, Any]) -> None:
    """Decompose by Inductor's table the operators that were kept whole for Tenon."""
    for branch in module.children():  # of torch.cond and its like
        if isinstance(branch, GraphModule):
            take_apart(branch, table)
    for node in list(module.graph.nodes):
        if node.target not in KEPT or not (node.target in table or node.target in ORIGINALS):
            continue

        def call(*values: Any, node: Node = node) -> Any:
            args, kwargs = map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, values, strict=True)).get)
            function: Any = ORIGINALS.get(node.target, node.target)
            results = function(*args, **kwargs)
            return results if isinstance(results, tuple | list) else [results]

        results = _trace_before(node, call, node.all_input_nodes, table)
        for user in [node] if isinstance(node.meta["val"], Tensor) else list(node.users):
            user.replace_all_uses_with(results[0 if user is node else user.args[1]])
    module.graph.eliminate_dead_code()
    module.recompile()


# ---- The whole graph ----


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def _summary(region: Region) -> str:
    layers = Counter(_name(node) for node in region.members if node.target in LAYERS)
    counts = ", ".join(f"{count} {name}" for name, count in layers.items())
    nodes = sum(node.target is not getitem for node in region.members)
    shape = "x".join(str(size) if isinstance(size, int) else "?" for size in region.outputs[-1].meta["val"].shape)
    return f"region\t{nodes} nodes up to {region.outputs[-1].name}, with {counts}; it gives {shape}"


def _reasons(left: dict[Node, str]) -> Iterator[str]:
    for node, reason in left.items():
        if node.op == "call_function" and node.target is not getitem and not is_symbolic(node):
            yield f"{_name(node)}\tleft to Inductor: {' '.join(reason.split())}"


def call_regions(module: GraphModule, static: Sequence[int]) -> None:
    """`static` numbers the placeholders that are parameters or buffers."""
    graph = module.graph
    graph.eliminate_dead_code()
    placeholders = graph.find_nodes(op="placeholder")
    symbols = _symbols(placeholders)
    _detach_sizes(module, symbols)
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    partition = Partition(graph, {placeholders[i] for i in static} - written, symbols)

    *nodes, output = graph.nodes
    starts: dict[int, Node] = {}
    for node in sorted(nodes, key=partition.stages.__getitem__):
        output.prepend(node)
        starts.setdefault(partition.stages[node], node)
    # The reasons travel with a region's call, so that they outlive a cache of compiled graphs, and `reset_stats`.
    reasons = [*dict.fromkeys(_reasons(partition.left))]
    for region in reversed(partition.regions):  # A later one may read an earlier one's members.
        _call(region, starts[region.stage], symbols, "\n".join([_summary(region), *reasons]))
        reasons = []
    note("\n".join(reasons))
    graph.eliminate_dead_code()
    _reuse_normed_weights(module)
    graph.eliminate_dead_code()
