"""Puts Tenon's kernels into PyTorch's dispatcher."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from tenon import _core
from tenon.torch import _leftovers, _lstm
from tenon.torch._eager import eager

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_libraries: dict[str, torch.library.Library] = {}  # The kernels in Python, by namespace.
_users: set[str] = set()  # The kernels stay while they have one. A scope stays one for good.

_FROZEN_BY_INDUCTOR = "Inductor's freezing has given this layer to oneDNN; compile with backend='tenon' instead"
_OPAQUE = "the model keeps tensors in oneDNN's own layout, as after torch.jit.optimize_for_inference"
# Operators that PyTorch's optimizers put in the place of a hooked one, what they stand for, and what to tell the user.
_BYPASSES = {
    "mkldnn::_convolution_pointwise": ("conv", _FROZEN_BY_INDUCTOR),
    "mkldnn::_convolution_pointwise.binary": ("conv", _FROZEN_BY_INDUCTOR),
    "mkldnn::_convolution_pointwise_.binary": ("conv", _FROZEN_BY_INDUCTOR),
    "mkldnn::_convolution_transpose_pointwise": ("conv_transpose", _FROZEN_BY_INDUCTOR),
    "aten::to_mkldnn": ("conv", _OPAQUE),
}


def enable() -> None:
    """Run the operators that Tenon has in Tenon from now on, in every thread. What it declines runs as before."""
    _attach("enable")
    _core.take_everywhere(True)


def disable() -> None:
    """Give every operator back to PyTorch's own kernels."""
    with _lock:
        _core.take_everywhere(False)
        _users.discard("enable")
        if not _users:
            _core.remove_hooks()
            while _libraries:
                _libraries.popitem()[1]._destroy()
        _core.forget_hashed()


def is_enabled() -> bool:
    """Tell whether `enable` is in force."""
    return "enable" in _users


class Scope:
    """Within it, this thread's calls run in Tenon without `enable`. In training, weights are not cached."""

    def __init__(self, training: bool = False) -> None:
        self.scope = 2 if training else 1  # as `enum scope` has them

    def __enter__(self) -> None:
        if "scope" not in _users:
            _attach("scope")
        self.scope = _core.swap_scope(self.scope)

    def __exit__(self, *_: object) -> None:
        self.scope = _core.swap_scope(self.scope)

    @staticmethod
    def is_open() -> bool:
        scope = _core.swap_scope(0)
        _core.swap_scope(scope)
        return bool(scope)


def _attach(user: str) -> None:
    with _lock:
        if not _users:
            _core.keep_activations_warm()
            with _no_override_warning():
                in_c = _core.install_hooks(_stock_kernels)
            _libraries.update({namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "mkldnn")})
            for name, on_gpu in () if in_c else _core.hooked().items():
                _stand_before(name, _taker(name, on_gpu))
            for name, why in _BYPASSES.items() if torch.backends.mkldnn.is_available() else ():
                _stand_before(name, partial(_note_bypass, *why))
            _lstm.install(_libraries["aten"])
            for name, take in _leftovers.TAKERS.items():
                _stand_before(name, partial(_take_on_cpu, take))
        _users.add(user)


def _operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


# ---- Kernels in C ----


@contextmanager
def _no_override_warning() -> Iterator[None]:
    """PyTorch warns once of a kernel that replaces another; of one from C, straight to stderr. Use that warning up."""
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)
    library = torch._C._dispatch_library("DEF", "tenon_override", "")
    library.define("nothing() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("nothing", "CPU", lambda: None)
    library.reset()
    try:
        yield
    finally:
        torch.set_warn_always(always)


def _stock_kernels(name: str) -> tuple[Callable[..., Any], ...]:
    """Return what runs the kernel that an operator has now, for the CPU and for CUDA. Neither may run any bytecode."""
    if name == "aten::_convolution":
        # It has one kernel for all devices, which no hook hides for the empty key. This way also releases the GIL.
        return (partial(_operator(name)._handle.redispatch_boxed, DispatchKeySet(DispatchKey.Undefined)),) * 2
    keys = (DispatchKey.CPU, DispatchKey.CUDA if torch.backends.cuda.is_built() else DispatchKey.CPU)
    return tuple(partial(torch.library.get_kernel(name, key).call_boxed, DispatchKeySet(key)) for key in keys)


# ---- Kernels in Python ----


def _stand_before(name: str, take: Callable[[DispatchKey, Any], Any]) -> None:
    """Offer each call to `take`, with its device's key, just before the device's kernel. None passes the call on."""
    redispatch = _operator(name)._handle.redispatch_boxed

    @eager
    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(DispatchKey.BackendSelect)
        results = take(keys.highestPriorityTypeId(), args)
        return redispatch(keys, *args, **kwargs) if results is None else results

    _libraries[name.partition("::")[0]].impl(name, kernel, "BackendSelect", with_keyset=True)


def _taker(name: str, on_gpu: bool) -> Callable[[DispatchKey, Any], Any]:
    """Return the way to a hook for PyTorch 2.13 and older. The dispatcher leaves out arguments at their defaults."""
    devices = (DispatchKey.CPU, DispatchKey.CUDA) if on_gpu else (DispatchKey.CPU,)
    defaults = tuple(arg.default_value for arg in _operator(name)._schema.arguments)
    return lambda key, args: _core.take(name, args + defaults[len(args) :]) if key in devices else None


def _take_on_cpu(take: Callable[..., Any], key: DispatchKey, args: Any) -> Any:
    return take(*args) if key == DispatchKey.CPU and _core.taking() else None


def _note_bypass(op: str, reason: str, key: DispatchKey, args: Any) -> None:
    if key != DispatchKey.Meta and _core.taking():
        _core.note_declined(op, reason)
