"""Times a model on stock PyTorch and with Tenon, and compares the results."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tenon import _compare, _core
from tenon._compare import Comparison, Layer, Side
from tenon.torch._hooks import disable, enable, is_enabled

_PROFILED_PASSES = 3


def compare(
    model: Callable[..., Any],
    *inputs: Any,
    compiled: bool = False,
    seconds: float = _compare.DEFAULT_SECONDS,
    **named: Any,
) -> Comparison:
    """Run `model(*inputs, **named)` on stock PyTorch and under `enable()` in turns, for about `seconds`.

    With `compiled`, Tenon's side is `torch.compile(model, backend="tenon")` instead. The model runs in eval mode,
    without gradients and from one seed. It, the inputs and `is_enabled()` are left as they were. Print the result.
    """
    if not callable(model):
        raise TypeError(f"compare: model is a {type(model).__name__}; pass a module or a function, and then its inputs")
    module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    modules = dict(module.named_modules()) if isinstance(module, nn.Module) else {}

    def call(function: Callable[..., Any], arguments: Any = (inputs, named)) -> Any:
        torch.default_generator.manual_seed(0)
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)  # The model may write to them.
        return function(*args, **kwargs)

    ours = partial(call, torch.compile(model, backend="tenon") if compiled else model)
    with torch.no_grad(), torch.random.fork_rng([]), _borrowed(list(modules.values())):
        return _compare.compare(
            Side(partial(call, model), partial(_switched, False)),
            Side(ours, partial(_switched, not compiled)),
            nudged=partial(call, model, tree_map_only(Tensor, _nudge, (inputs, named))),
            outputs=_arrays,
            layers=partial(_operators, ours) if compiled else partial(_layers, ours, modules),
            seconds=seconds,
        )


@contextmanager
def _switched(on: bool) -> Iterator[None]:
    before = is_enabled()
    (enable if on else disable)()
    try:
        yield
    finally:
        (enable if before else disable)()


@contextmanager
def _borrowed(modules: list[nn.Module]) -> Iterator[None]:
    """Put modules in eval mode for a while, and then restore their buffers. `train()` would end a freeze."""
    modes = [module.training for module in modules]
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers(recurse=False)]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.copy_(saved)


def _nudge(tensor: Tensor) -> Tensor:
    """As `_compare.nudge`, also for the dtypes that NumPy lacks."""
    if not tensor.is_floating_point():
        return tensor
    up = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    moved = tensor.nextafter(torch.where(up, torch.inf, -torch.inf).to(tensor))
    return torch.where(tensor.isfinite() & moved.isfinite() & (tensor != 0), moved, tensor)


def _arrays(result: Any) -> _compare.Outputs:
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    if not tensors:
        raise ValueError(f"compare: the model returned a {type(result).__name__} without a tensor; it must return one")
    return [(each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True).copy() for each in tensors]


# ---- Where the time goes ----


def _counts() -> Counter[str]:
    """Map each reason for declining, and "" for a call that ran, to its count so far."""
    counts: Counter[str] = Counter()
    for name, reason, calls, _ in _core.stat_rows():
        counts[reason] += calls * (name != "cache")
    return counts


def _layers(call: Callable[[], Any], modules: dict[str, nn.Module]) -> list[Layer]:
    """Time each module without its children."""
    seconds: dict[str, float] = defaultdict(float)
    events: dict[str, Counter[str]] = defaultdict(Counter)
    stack, counts, since = [""], _counts(), 0.0

    def turn(entered: str | None, *_: Any) -> None:
        nonlocal counts, since
        seconds[stack[-1]] += time.perf_counter() - since
        counts, before = _counts(), counts
        events[stack[-1]] += counts - before
        stack[len(stack) - (entered is None) :] = [] if entered is None else [entered]
        since = time.perf_counter()

    call()
    with ExitStack() as hooks:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(partial(turn, name), prepend=True))
                hooks.enter_context(module.register_forward_hook(partial(turn, None)))
        counts, since = _counts(), time.perf_counter()
        for _ in range(_PROFILED_PASSES):
            call()
        turn(None)

    def left_because(name: str) -> str:
        return "" if events[name][""] else "; ".join(events[name]) or "Tenon has no such operator"

    kinds = {name: type(module).__name__ for name, module in modules.items()}
    return [
        Layer(name or "(the model itself)", kinds.get(name, ""), total * 1e3 / _PROFILED_PASSES, left_because(name))
        for name, total in seconds.items()
    ]


def _operators(call: Callable[[], Any]) -> list[Layer]:
    """A compiled model has no modules left, so time Tenon's operators and the rest."""

    def spent() -> Counter[str]:
        return Counter({name: ns for name, reason, _, ns in _core.stat_rows() if not reason})

    call()
    before, start = spent(), time.perf_counter()
    call()
    total, ours = (time.perf_counter() - start) * 1e3, spent() - before
    layers = [Layer(f"all calls of {name}", name, ns / 1e6) for name, ns in ours.items()]
    return [*layers, Layer("the rest", "", total - ours.total() / 1e6, "tenon.report() lists its nodes")]
