"""torch.compile(model, backend="tenon"): regions around convolutions run as `graph`, and the rest in Inductor."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor
import torch.compiler.config
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule

import tenon
from tenon import _core
from tenon.torch import _dynamo
from tenon.torch._hooks import Scope
from tenon.torch._rewrite import call_regions, note, take_apart
from tenon.torch._translate import KEPT
from tenon.torch._whole import keep_whole


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Any = None, name: Any = None
) -> Any:
    """The entry point. `mode` and `options` are Inductor's."""
    settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
    if not any(map(_may_be_layer, module.graph.nodes)):
        note("region\tnone in a graph without a convolution or a pool, which Inductor has whole")
        return compile_fx(module, examples, config_patches=settings)

    keep_whole(module)
    config: Any = torch.compiler.config
    table = select_decomp_table()
    recorded = any(
        _requires_grad(node.meta.get("example_value")) for node in module.graph.nodes if node.op != "placeholder"
    )
    with (
        # The cache of traced graphs does not know the backend. It would also skip `_compile`, which training needs.
        config.patch(cache_key_tag=f"{config.cache_key_tag} {_identity()}"),
        torch._functorch.config.patch({"enable_autograd_cache": False} if recorded else {}),
    ):
        return compile_fx(
            module,
            examples,
            inner_compile=partial(_compile, table),
            config_patches={**settings, "freezing": False},  # which would give the convolutions to oneDNN
            decompositions=table if recorded else {op: how for op, how in table.items() if op not in KEPT},
        )


def _may_be_layer(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return node.op == "call_module" or "conv" in name or "max_pool" in name or "max_unpool" in name


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


@cache
def _identity() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"tenon {tenon.__version__} {hashlib.sha256(sources).hexdigest()}"


def _compile(table: dict[Any, Any], module: GraphModule, examples: Sequence[Any], **how: Any) -> Any:
    """Stands between the tracing of an ATen graph and Inductor's compiler."""
    inference = how.get("is_inference", False)
    with detect_fake_mode(examples):  # type: ignore[union-attr]
        if inference:
            call_regions(module, how["static_input_idxs"])
        take_apart(module, table)
    how.pop("get_decomp_fn", None)  # Inductor's own table applies from here on, and ours would keep it from caching.
    compiled: Any = compile_fx_inner(module, examples, **how)
    if not inference and hasattr(compiled, "current_callable"):  # A graph without calls is not compiled.
        compiled.current_callable = partial(_run_recorded, compiled.current_callable)
    return compiled


def _run_recorded(function: Callable[..., Any], *args: Any) -> Any:
    """Inductor leaves convolutions to ATen, and so to the hooks. A backward pass runs outside the model's scope."""
    note("region\tnone in a call that records gradients: its layers run one by one")
    with Scope(training=not _core.in_eval_mode()):
        return function(*args)


_dynamo.run_in_scope(backend)
_dynamo.trace_convolutions_for_any_size()
