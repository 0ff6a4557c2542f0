"""Writes nodes of an FX graph as a program of the `graph` operator (docs/graph.md)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from operator import getitem
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from tenon import _core


class Left(Exception):
    """The node stays with Inductor, for the reason given."""


@dataclass(frozen=True)
class Value:
    """A tensor's name in the program, and a fake tensor like it."""

    name: str
    like: Tensor


# Writes the statements of an ATen operator, given the program and all arguments. Returns the name of each result.
Rule = Callable[..., Any]


def interleave(inputs: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, ...]:
    """Put arguments in the operator's order."""
    return tuple(chain.from_iterable(zip_longest(inputs, weights)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Program:
    """A program being written. `source` tells how a node gets an operand: "inline", as an "input" or as a "weight"."""

    def __init__(self, rules: dict[Any, Rule], source: Callable[[Node, Node], str]) -> None:
        self.rules, self.source = rules, source
        self.lines: list[str] = []
        self.arguments: dict[str, dict[Node, str]] = {"input": {}, "weight": {}}
        self.given: dict[Any, str] = {}  # by SymPy expression
        self.results: dict[Node, Any] = {}
        self.node: Node  # being written

    def add(self, node: Node) -> Any:
        """Write a node, unless it is there, and return the name of its result or a list of names."""
        if node not in self.results:
            given: Any = map_arg((node.args, node.kwargs), lambda operand: self._operand(node, operand))
            args, kwargs = given
            self.node = node
            if node.target is getitem:
                self.results[node] = args[0][args[1]] if args[1] < len(args[0]) else None
            else:
                specs = node.target._schema.arguments[len(args) :]  # type: ignore[union-attr]
                rest = [kwargs.get(spec.name, spec.default_value) for spec in specs]
                self.results[node] = self.rules[node.target](self, *args, *rest)
        return self.results[node]

    def write(self, kind: str, *operands: Any, results: int = 0, **attributes: Any) -> Any:
        """Append a statement. Return its result's name, or a list of `results` names. None leaves an attribute out."""
        items = [*map(self._text, operands)]
        items += [f"{key}={self._text(value)}" for key, value in attributes.items() if value is not None]
        names = [f"{self.node.name}.{len(self.lines)}" + f".{i}" * (i > 0) for i in range(max(results, 1))]
        self.lines.append(f"{', '.join(names)} = {kind}({', '.join(items)})")
        return names if results else names[0]

    @property
    def result(self) -> Any:
        """A fake tensor like the result of the node being written, or several."""
        return self.node.meta["val"]

    def text(self, outputs: Sequence[str]) -> str:
        return "\n".join([*self.lines, f"output({', '.join(outputs)})"])

    def check(self, outputs: Sequence[str]) -> None:
        """Raise Left unless the plugin takes the program, whatever the symbolic sizes are."""

        def describe(node: Node) -> tuple[str, tuple[int, ...]]:
            like = node.meta["val"]
            return dtype_name(like.dtype), tuple(size if isinstance(size, int) else -1 for size in like.shape)

        arguments = interleave(*([*map(describe, nodes)] for nodes in self.arguments.values()))
        try:
            _core.infer("graph", arguments, ("",) * len(outputs), {"program": self.text(outputs)})
        except ValueError as error:
            raise Left(str(error).split(": ", 2)[-1]) from None

    def _operand(self, reader: Node, node: Node) -> Any:
        like = node.meta["val"]
        if reader.target is getitem:
            return self.add(node)
        if not isinstance(like, Tensor):
            return like
        if (kind := self.source(reader, node)) == "inline":
            return Value(self.add(node), like)
        names = self.arguments[kind]
        if node not in names:
            self.lines.append(f"{kind}.{len(names)} = {kind}({len(names)})")
            names[node] = f"{kind}.{len(names)}"
        return Value(names[node], like)

    def _text(self, item: Any) -> str:
        match item:
            case None:
                return "_"
            case Value():
                return item.name
            case SymInt() if item.node.expr.is_number:
                return str(item.node.expr)
            case SymInt():
                if item.node.expr not in self.given:
                    self.lines.append(f"size.{len(self.given)} = given({len(self.given)})")
                    self.given[item.node.expr] = f"size.{len(self.given)}"
                return self.given[item.node.expr]
            case bool():
                return str(int(item))
            case int() | float() | str():
                return str(item)
            case list() | tuple():
                return f"[{', '.join(map(self._text, item))}]"
        raise Left(f"an argument is a {type(item).__name__}")
