"""tenon.torch.enable() against stock PyTorch: results, dtypes, strides, gradients and exceptions."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import assert_like_stock, assert_same, enabled, random_tensor, with_gradients

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]
ROUNDS = 150


def sizes(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_transposed_convolutions(rank):
    rng, taken = random.Random(rank), 0
    for _ in range(ROUNDS):
        dtype, groups = rng.choice(DTYPES), rng.choice([1, 1, 2, 3])
        inputs, outputs = sizes(rng, 2, 1, 4)
        x = random_tensor(rng, [rng.randint(1, 2), groups * inputs, *sizes(rng, rank, 1, 5)], dtype)
        x = x[0] if rng.random() < 0.1 else x
        weight = random_tensor(rng, [groups * inputs, outputs, *sizes(rng, rank, 1, 4)], dtype)
        bias = [random_tensor(rng, [groups * outputs], dtype)] * rng.randint(0, 1)
        tensors = [x.requires_grad_(), *(each.requires_grad_(rng.random() < 0.7) for each in (weight, *bias))]
        geometry = {
            "stride": sizes(rng, rank, 1, 3),
            "padding": sizes(rng, rank, 0, 1),
            "output_padding": [int(rng.random() < 0.25) for _ in range(rank)],
            "dilation": sizes(rng, rank, 1, 2),
            "groups": groups,
        }

        def run(tensors=tensors, geometry=geometry):
            return with_gradients(getattr(F, f"conv_transpose{rank}d")(*tensors, **geometry), tensors)

        # On one pixel per group's channel stock's own layout is erratic, and not the one that it tells compilers.
        assert_like_stock(run, may_raise=True, strides=groups == 1 or x.shape[-rank:].numel() * inputs > 1)
        taken += {"conv_transpose", "conv_transpose_backward"} <= set(tenon.stats())
    assert taken > ROUNDS / 2


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_pools_and_unpools(rank):
    rng, taken = random.Random(rank), 0
    for _ in range(ROUNDS):
        x = random_tensor(rng, [*sizes(rng, 2, 1, 3), *sizes(rng, rank, 1, 9)], rng.choice([*DTYPES, torch.float64]))
        x = (x[0] if rng.random() < 0.2 else x).requires_grad_()
        kernel = sizes(rng, rank, 1, 3)
        stride = rng.choice([None, sizes(rng, rank, 1, 3)])
        padding = [int(rng.random() < 0.2) for _ in range(rank)]
        windows = (kernel, stride, padding, sizes(rng, rank, 1, rng.randint(1, 2)), rng.random() < 0.3)

        def run(x=x, windows=windows):
            y, indices = getattr(F, f"max_pool{rank}d_with_indices")(x, *windows)
            size = x.shape[-rank:]
            if rank == 1:
                spread = torch.ops.aten.max_unpool2d(y.unsqueeze(-1), indices.unsqueeze(-1), [*size, 1])
            else:
                spread = getattr(torch.ops.aten, f"max_unpool{rank}d")(y, indices, size, *[[1] * 3] * 2 * (rank - 2))
            return with_gradients((y, indices, spread), [x])

        assert_like_stock(run, may_raise=True)
        taken += len(tenon.stats()) == 4
    assert taken > ROUNDS / 3


X, W, INDICES = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3), torch.zeros(1, 2, 4, 4, dtype=torch.int64)
BAD_CALLS = {
    "booleans": lambda: F.conv_transpose2d(X.bool(), W.bool()),
    "bytes": lambda: F.conv_transpose2d(X.char(), W.char()),
    "channels": lambda: F.conv_transpose2d(X, W[:1]),
    "negative padding": lambda: F.conv_transpose2d(X, W, padding=-1),
    "output padding": lambda: F.conv_transpose2d(X, W, output_padding=1),
    "long list": lambda: F.conv_transpose2d(X, W, stride=[1] * 9),
    "weight's dtype": lambda: F.conv_transpose2d(X, W.bfloat16()),
    "bias's size": lambda: F.conv_transpose2d(X, W, torch.ones(3)),
    "output too large": lambda: F.conv_transpose2d(X, W, stride=2**24),
    "pool of booleans": lambda: F.max_pool2d(X.bool(), 2),
    "pool's padding": lambda: F.max_pool2d(X, 3, padding=2),
    "pool's rank": lambda: F.max_pool2d(X[0, 0], 2),
    "negative index": lambda: F.max_unpool2d(X, INDICES - 1, 2),
    "large index": lambda: F.max_unpool2d(X, INDICES + 64, 2),
    "narrow indices": lambda: F.max_unpool2d(X, INDICES.int(), 2),
    "whole shape as size": lambda: torch.ops.aten.max_unpool2d(X, INDICES, [1, 2, 8, 8]),
    "unpool's stride": lambda: torch.ops.aten.max_unpool3d(X, INDICES, [8, 8, 8], [0, 1, 1], [0, 0, 0]),
    "gather's dimension": lambda: X.gather(7, INDICES),
    "gather through torch.ops": lambda: torch.ops.aten.gather(X, 7, INDICES, sparse_grad=True),
    "gather's index": lambda: X.gather(-1, INDICES + 4),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_what_stock_does(name):
    assert isinstance(assert_like_stock(BAD_CALLS[name], may_raise=True), Exception)


def test_a_bias_of_another_dtype_fares_as_on_stock():
    """Whether stock accepts it depends on the CPU."""
    assert_like_stock(lambda: F.conv_transpose2d(X.bfloat16(), W.bfloat16(), torch.ones(2)), may_raise=True)


def test_other_gathers_are_left_alone():
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    index = torch.randint(6, (2, 4, 3))

    def run():
        F.max_unpool2d(X, INDICES, 2)
        tenon.reset_stats()
        return with_gradients(x.flatten(2).gather(-1, index), [x])

    assert_like_stock(run, tolerance=0)
    assert tenon.stats() == {}
    assert "declined" not in tenon.report()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: F.conv_transpose2d(X.double(), W.double()), "f64"),
        (lambda: F.conv2d(X.double(), W.double()), "f64"),
        (lambda: F.conv_transpose2d(X[:0], W), "empty"),
        (lambda: F.max_pool2d(X.byte().to(memory_format=torch.channels_last), 2, return_indices=True), "u8"),
        (lambda: F.max_pool3d(X.byte()[None], 2), "u8"),
        (lambda: F.max_unpool2d(X[:0], INDICES[:0], 2), "empty"),
    ],
)
def test_declined_calls_run_on_stock_and_are_reported(call, reason):
    assert_like_stock(call, tolerance=0)
    assert tenon.stats() == {}
    assert reason in tenon.report().partition("declined")[2]


def test_lazy_tensors_keep_their_values():
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
    assert_like_stock(lambda: F.conv_transpose2d(x._neg_view(), weight), ran=["conv_transpose"])
    assert_like_stock(lambda: F.conv_transpose2d(x.cfloat().conj(), weight * 1j), ran=["conv_transpose"])
    assert_like_stock(lambda: F.conv_transpose2d(torch._efficientzerotensor(1, 2, 4, 4), weight))
    shared = x._lazy_clone()
    with enabled():
        F.conv_transpose2d(shared, weight)
    assert torch._C._is_cow_tensor(shared) or torch.__version__ < "2.10"


@pytest.mark.parametrize("onednn", [True, False])
def test_3d_layout_follows_the_backend_that_stock_would_use(onednn, request):
    torch._C._set_mkldnn_enabled(onednn)
    request.addfinalizer(lambda: torch._C._set_mkldnn_enabled(True))
    layer = nn.ConvTranspose3d(4, 4, 2, 2)
    for shape in [(1, 4, 2, 2, 2), (2, 4, 2, 2, 2)]:
        x = torch.randn(shape).to(memory_format=torch.channels_last_3d)
        assert_like_stock(lambda x=x: layer(x), ran=["conv_transpose"])


def test_threads_get_their_own_results():
    layer = nn.ConvTranspose2d(32, 32, 4, 2, 1).requires_grad_(False)
    inputs = [torch.randn(1, 32, 8 + i, 16) for i in range(16)]

    def run(x):
        return F.max_pool2d(layer(x), 2)

    expected = list(map(run, inputs))
    with enabled(), ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, inputs)), expected)
    assert tenon.stats() == {"conv_transpose": 16, "max_pool": 16}


def test_disable_restores_every_kernel():
    names = ["_convolution", "convolution_backward", "gather", "max_unpool3d", "lstm.input", "lstm.data", "lstm_cell"]
    before = [torch._C._dispatch_dump(f"aten::{name}") for name in names]
    with enabled():
        tenon.torch.enable()
        assert tenon.torch.is_enabled()
    tenon.torch.disable()
    assert [torch._C._dispatch_dump(f"aten::{name}") for name in names] == before
    F.conv_transpose2d(X, W)
    assert tenon.stats() == {}
    assert not tenon.torch.is_enabled()


def test_a_program_prints_nothing_and_exits_cleanly():
    program = (
        "import sys, tenon; assert 'torch' not in sys.modules; tenon.torch.enable(); import torch;"
        "torch.set_warn_always(True); tenon.torch.disable(); tenon.torch.enable();"
        "torch.nn.LSTM(2, 4, proj_size=2)(torch.ones(1, 1, 2)); model = torch.nn.ConvTranspose1d(2, 2, 2);"
        "tenon.torch.freeze(model)(torch.ones(1, 2, 2)); assert tenon.stats() == {'lstm': 1, 'conv_transpose': 1}"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
