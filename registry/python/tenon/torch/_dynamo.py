"""Two things that the backend needs of torch.compile before it is given a graph, and for which PyTorch has no setting.

Neither changes anything for another backend.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict

from tenon.torch._hooks import Scope


def run_in_scope(backend: Any) -> None:
    """Let what Dynamo leaves to eager PyTorch, such as an LSTM or a frame with too many graph breaks, run in Tenon.

    Dynamo enters a backend's `backend_ctx_ctor` around each call. But it looks for that on its own wrapper of
    torch.compile's wrapper, which does not pass it on.
    """

    def forward(wrapper: Any, name: str) -> Any:
        if name == "backend_ctx_ctor" and getattr(vars(wrapper).get("__wrapped__"), "compiler_fn", None) is backend:
            return Scope
        raise AttributeError(name)

    backend.backend_ctx_ctor = Scope
    WrapBackendDebug.__getattr__ = forward  # type: ignore[attr-defined]


def trace_convolutions_for_any_size() -> None:
    """To find a result's layout, the tracer asks which kernel stock would pick, and so compiles anew at each size where
    that changes for any layer. But the layout depends on the kernel only for channels-last volumes."""
    operator = torch.ops.aten.convolution.default
    trace, select = op_implementations_dict[operator], torch._C._select_conv_backend

    def traced(mode: Any, *args: Any, **kwargs: Any) -> Any:
        if mode.shape_env is None or not Scope.is_open():
            return trace(mode, *args, **kwargs)
        vars(torch._C)["_select_conv_backend"] = _unguarded(select, mode.shape_env)
        try:
            return trace(mode, *args, **kwargs)
        finally:
            vars(torch._C)["_select_conv_backend"] = select

    op_implementations_dict[operator] = traced


def _unguarded(select: Callable[..., Any], shapes: Any) -> Callable[..., Any]:
    def selected(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if any(suggest_memory_format(tensor) == torch.channels_last_3d for tensor in tensors):
            return select(*args, **kwargs)
        with shapes.suppress_guards():
            return select(*args, **kwargs)

    return selected
