"""Divides an ATen graph into the regions that Tenon runs, and the rest.

Nodes run in stages, which alternate between Inductor (even) and Tenon (odd). Each goes to the earliest stage that its
operands allow, so that no path leaves a region and comes back. A region is a connected part of a stage that has a
convolution or a max-pool.

Two kinds of node are in no region, but are written again into each that reads them: views, which cost the host nothing
and must stay aliases there, and what depends on weights alone, which the plugin computes once.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from tenon.torch._program import Left, Program
from tenon.torch._translate import FLOATS, LAYERS, PRODUCTS, RULES

aten = torch.ops.aten


@dataclass
class Region:
    stage: int
    members: list[Node]
    program: Program
    outputs: list[Node]


def is_symbolic(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _operands(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if not is_symbolic(operand)]


def _operator(node: Node) -> Any:
    """For one of several results, the operator that makes them."""
    return node.all_input_nodes[0].target if node.target is getitem else node.target


def _check(node: Node, symbols: Collection[Any]) -> None:
    """Raise Left unless the plugin takes the node."""
    if node.target not in RULES:
        raise Left("Tenon's graph has no such node")
    if any("val" not in each.meta for each in (node, *node.all_input_nodes)):
        raise Left("its shapes are not known")
    values = [leaf for each in (node, *node.all_input_nodes) for leaf in tree_leaves(each.meta["val"])]
    tensors = [value for value in values if isinstance(value, Tensor)]
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise Left("a tensor is not a plain one on the CPU")
        if tensor.dtype not in FLOATS and (tensor is tensors[0] or node.target not in LAYERS):  # Pools have indices.
            raise Left(f"a tensor is of {tensor.dtype}")
    sizes = [*values, *(size for tensor in tensors for size in (*tensor.shape, *tensor.stride()))]
    if any(isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= set(symbols) for size in sizes):
        raise Left("a size depends on data")
    program = Program(RULES, lambda reader, operand: "input")
    names = program.add(node)
    if isinstance(names, list) and any(program.add(user) is None for user in node.users):
        raise Left("its statistics are used")
    program.check(names if isinstance(names, list) else [names])


class Partition:
    """`weights` are the placeholders that stay the same between calls, and `symbols` the sizes that a call is given."""

    def __init__(self, graph: Graph, weights: Iterable[Node], symbols: Collection[Any]) -> None:
        self.weights = set(weights)
        self.left: dict[Node, str] = {}  # Inductor's nodes, and why
        self.stages: dict[Node, int] = {}
        self._fixed = set(self.weights)  # and what depends on them alone
        self._bases: dict[Node, Node] = {}  # of each view
        self._parts: dict[Node, list[Node]] = {}  # for each node that may join a region, those it is connected with
        self._host_stage = 0
        for node in graph.nodes:
            self._place(node, symbols)
        self.regions = self._collect()

    def _place(self, node: Node, symbols: Collection[Any]) -> None:
        stage = self.stages[node] = max((self.stages[each] for each in node.all_input_nodes), default=0)
        if node.op in ("placeholder", "get_attr") or (is_symbolic(node) and stage == 0):
            return
        operands, operator = _operands(node), _operator(node)
        try:
            if node.target in PRODUCTS and node.args[-1] not in self._fixed:
                raise Left("its second factor is no weight")
            if node.target is not getitem:
                _check(node, symbols)
            elif operands[0] in self.left:
                raise Left("")
        except Left as reason:
            # Inductor's nodes keep their order, for the sake of random numbers. One that writes follows all readers.
            if node.op == "output" or node.is_impure():
                stage = max(self.stages.values())
            self.stages[node] = self._host_stage = max(self._host_stage, stage + stage % 2)
            self.left[node] = str(reason)
            return
        if operator not in LAYERS and all(operand in self._fixed for operand in operands):
            self._fixed.add(node)
        elif operator.is_view or operator is aten._unsafe_view.default:
            self._bases[node] = self._base(operands[0])
        else:
            self.stages[node] = stage | 1
            part = self._parts[node] = [node]
            for base in map(self._base, operands):
                if self.stages[base] == stage | 1 and (other := self._parts[base]) is not part:
                    part, other = (part, other) if len(part) > len(other) else (other, part)
                    part += other
                    self._parts.update(dict.fromkeys(other, part))

    def _base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def _collect(self) -> list[Region]:
        parts: dict[int, list[Node]] = {}
        for node, part in self._parts.items():  # in the graph's order
            parts.setdefault(id(part), []).append(node)
        regions = []
        for members in parts.values():
            if any(node.target in LAYERS for node in members):
                regions.append(Region(self.stages[members[0]], members, self._write(members), []))
            else:
                self.left.update(dict.fromkeys(members, "no convolution or pool is next to it"))
        read = [operand for node in self.left for operand in node.all_input_nodes]
        read += [node for region in regions for node in region.program.arguments["input"]]
        wanted = set(map(self._base, read))
        for region in regions:
            region.outputs = [node for node in region.members if node in wanted]
        return sorted(regions, key=lambda region: region.stage)

    def _write(self, members: list[Node]) -> Program:
        inside = set(members)

        def source(reader: Node, operand: Node) -> str:
            if operand in self._fixed and (reader in self._fixed or _reads_as_weight(reader, operand)):
                return "weight" if operand in self.weights else "inline"
            return "inline" if self._base(operand) in inside else "input"

        program = Program(RULES, source)
        for node in members:
            program.add(node)
        return program


def _reads_as_weight(reader: Node, operand: Node) -> bool:
    """A buffer may also be a stream's state, and each change of a weight makes the plugin pack all of them anew."""
    if torch.Tag.pointwise in reader.target.tags:  # type: ignore[union-attr]
        return str(operand.meta["val"].shape) != str(reader.meta["val"].shape)  # Text, to add no guard.
    return reader.target is not aten.cat.default and operand is not reader.args[0]
