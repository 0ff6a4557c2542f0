"""PyTorch's kernels, each returning the layout that it was given."""

import functools
import warnings

import ml_dtypes
import numpy as np
import torch
import torch.fx.experimental.symbolic_shapes  # or each worker's first unpool would
import torch.nn.functional as F

from bench import cases
from bench.hosts import LEAKY_SLOPE

warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")


def from_numpy(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def contender(build):
    """`build` takes tensors, and returns a call."""

    def set_ups(case, inputs, **options):
        yield build(case, **torch.utils._pytree.tree_map(from_numpy, inputs), **options)

    return set_ups


def memory_format(case):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if case.layout == "cl" else {}
    return formats.get(len(case["x"]), torch.contiguous_format)


def _kernel(build):
    """PyTorch has channels-last kernels only from 2D on, so 1D gets a unit axis."""

    def in_layout(case, **tensors):
        if is_1d := len(case["kernel"]) == 1:
            units = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
            changes = {name: [unit, *case[name]] for name, unit in units.items() if name in case.spec}
            changes |= {name: [*case[name][:2], 1, case[name][2]] for name in ("x", "full") if name in case.spec}
            case = case.with_spec(**changes)
            tensors = {name: t.unsqueeze(2) if t.ndim == 3 else t for name, t in tensors.items()}
        layout = memory_format(case)
        call = build(case, **{name: t.clone(memory_format=layout) if t.ndim > 1 else t for name, t in tensors.items()})
        if is_1d:
            return lambda: [y.contiguous(memory_format=layout).squeeze(2) if y.ndim > 1 else y for y in call()]
        return lambda: [y.contiguous(memory_format=layout) if y.ndim > 1 else y for y in call()]

    return contender(in_layout)


@_kernel
def conv(case, x, weight, bias, residual=None, dy=None):
    name = f"conv{'_transpose' * (case.op == 'deconv')}{x.ndim - 2}d"
    function = functools.partial(getattr(F, name), **cases.geometry(case))
    if dy is not None:
        leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
        return lambda: torch.autograd.grad(function(*leaves), leaves, dy)
    if residual is not None:
        return lambda: [F.leaky_relu(function(F.leaky_relu(x, LEAKY_SLOPE), weight, bias) + residual, LEAKY_SLOPE)]
    return lambda: [function(x, weight, bias)]


deconv = conv


@contender
def lstm(case, x, h0, c0, cells):
    weights = [weight for cell in cells for weight in cell.values()]
    return lambda: torch.lstm(x, (h0, c0), weights, True, case["layers"], 0.0, False, case["directions"] == 2, False)


@_kernel
def unpool(case, x, indices):
    function = getattr(F, f"max_unpool{x.ndim - 2}d")
    arguments = (x, indices, case["kernel"], case["stride"], 0, case["full"][2:])
    return lambda: [function(*arguments)]


@_kernel
def pool(case, x):
    function = getattr(F, f"max_pool{x.ndim - 2}d")
    return lambda: function(x, case["kernel"], case["stride"], return_indices=True)


@_kernel
def unpool_backward(case, dy, indices):
    """Autograd's gather, but along memory's own order."""
    axis = -1 if case.layout == "cl" else 1
    shape, dy, indices = indices.movedim(1, axis).shape, *(t.flatten(2).movedim(1, axis) for t in (dy, indices))
    return lambda: [dy.gather(1 if case.layout == "cl" else 2, indices).view(shape).movedim(axis, 1)]


@_kernel
def pool_backward(case, dy, indices):
    function = getattr(torch.ops.aten, f"max_pool{dy.ndim - 2}d_with_indices_backward").default
    x = torch.empty(case["full"], dtype=dy.dtype, memory_format=memory_format(case))
    return lambda: [function(dy, x, case["kernel"], case["stride"], [0], [1], False, indices)]


@_kernel
def avg_unpool(case, x):
    function = getattr(torch.ops.aten, f"avg_pool{x.ndim - 2}d_backward").default
    full = torch.empty(case["full"], dtype=x.dtype, memory_format=memory_format(case))
    return lambda: [function(x, full, case["kernel"], case["stride"], [0], False, True, None)]


@contender
def convert(case, x, y):
    return lambda: [y.copy_(x)]
