"""Compares a function's outcome under tenon.torch.enable() with its outcome on stock PyTorch."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import tenon
import tenon.torch

# Of the largest expected value. Stock rounds its half-precision sums more often than Tenon does.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float16: 1e-2,
    torch.bfloat16: 6e-2,
}

# Legal calls that stock fails on some strides of size-1 dimensions.
STOCK_LIMITS = ("grad_weight needs to be contiguous", "Unsupported memory format")


@contextlib.contextmanager
def enabled():
    tenon.reset_stats()
    tenon.torch.enable()
    try:
        yield
    finally:
        tenon.torch.disable()


@contextlib.contextmanager
def without_inductor():
    """Lets backend="tenon" run the graph that it would give to Inductor's compiler as it is."""
    from functorch.compile import make_boxed_func

    torch.compiler.reset()
    tenon.reset_stats()
    with (
        mock.patch("tenon.torch._backend.compile_fx_inner", lambda module, *_, **__: make_boxed_func(module.forward)),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    detach()


def detach():
    """A compiled model leaves the hooks in the dispatcher, and other tests expect none there."""
    tenon.torch._hooks._users.clear()
    tenon.torch.disable()


def left_to_inductor():
    """Maps each operator to the reasons that the report gives."""
    left = {}
    for name, reason, *_ in tenon._core.stat_rows():
        if reason.startswith("left to Inductor"):
            left[name] = left.get(name, "") + reason
    return left


def layout(tensor):
    """The strides that mean something."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same(actual, expected, tolerance=None, strides=True):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        assert (got.shape, got.dtype, got.requires_grad) == (wanted.shape, wanted.dtype, wanted.requires_grad)
        assert not (strides and wanted.numel()) or layout(got) == layout(wanted)
        share = TOLERANCE.get(wanted.dtype, 0) if tolerance is None else tolerance
        scale = wanted.detach().abs().double().nan_to_num(0, 0).max().item() if share and wanted.numel() else 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=share * max(scale, 0.1), equal_nan=True)


def outcome(function):
    torch.manual_seed(0)
    try:
        return function()
    except Exception as error:
        return error


def assert_like_stock(function, ran=(), may_raise=False, **how):
    """Checks the results or the exception, and that the plugin ran at least the operators in `ran`."""
    expected = outcome(function)
    if isinstance(expected, Exception) and not may_raise:
        raise expected
    with enabled():
        actual = outcome(function)
    if isinstance(expected, Exception) and any(limit in str(expected) for limit in STOCK_LIMITS):
        return expected
    if isinstance(expected, Exception):
        assert (type(actual), str(actual)) == (type(expected), str(expected))
        return expected
    if isinstance(actual, Exception):
        raise actual
    assert_same(actual, expected, **how)
    assert set(ran) <= set(tenon.stats()), tenon.report()
    return actual


def with_gradients(results, inputs):
    """The results, and the gradients of a fixed random sum of them."""
    floats = [result for result in tree_leaves(results) if result.requires_grad]
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(result.shape, generator=generator).to(result.dtype) for result in floats]
    return results, torch.autograd.grad(floats, [each for each in inputs if each.requires_grad], grads)


def random_tensor(rng, shape, dtype=torch.float32):
    """A tensor as programs have them: contiguous, channels-last, permuted or sliced."""
    ndim, kind = len(shape), rng.choice(["plain", "plain", "last", "last", "permuted", "sliced"])
    order = list(range(ndim))
    if kind == "permuted":
        rng.shuffle(order)
    elif kind != "plain" and ndim > 2:
        order = [0, *range(2, ndim), 1]
    room = [size * rng.randint(1, 2) for size in shape] if kind == "sliced" else shape
    tensor = torch.empty_permuted(room, order, dtype=dtype).normal_()
    return tensor[tuple(map(slice, shape))]
