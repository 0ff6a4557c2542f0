"""The array functions: against PyTorch's operators, and on arrays as NumPy, PyTorch and JAX hand them over."""

import gc
import re
import runpy
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenon

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def tensor(array):
    return torch.from_numpy(np.array(array))


def assert_close(actual, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0))


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def misaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    copy[...] = x
    return copy


def from_jax(x):
    return pytest.importorskip("jax.numpy").asarray(x)  # The oldest PyTorch's environment has none.


X, W, B = rand(2, 6, 5, 4), rand(6, 5, 3, 3), rand(10)
GEOMETRY = {"stride": (2, 3), "padding": 1, "output_padding": (1, 0), "dilation": (1, 2), "groups": 2}
Y = F.conv_transpose2d(tensor(X), tensor(W), tensor(B), **GEOMETRY).numpy()
FORMS = {
    "numpy": np.array,
    "reversed": lambda x: np.array(x[::-1])[::-1],
    "sliced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "misaligned": misaligned,
    "torch": tensor,
    "negated": lambda x: tensor(-x)._neg_view(),
    "jax": from_jax,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_array_gives_one_of_its_library(form):
    x, weight, bias = map(FORMS[form], (X, W, B))
    tenon.reset_stats()
    y = tenon.conv_transpose(x, weight, bias, **GEOMETRY)
    assert type(y) is type(x)
    assert_close(y, Y)
    assert tenon.stats() == {"conv_transpose": 1}
    assert "conv_transpose" in tenon.report()


def test_libraries_may_be_mixed():
    class Bare:
        def __dlpack__(self):
            return X.__dlpack__()

    y = tenon.conv_transpose(Bare(), torch.nn.Parameter(tensor(W)), from_jax(B), **GEOMETRY)
    assert y.flags.writeable
    assert_close(y, Y)


def test_numpy_cannot_adopt_bfloat16():
    with pytest.raises(ValueError, match="NumPy lacks the result's dtype"):
        tenon.convert(X, dtype="bfloat16")


def test_attributes_in_any_spelling():
    spelled = {"stride": np.array([2, 3]), "padding": [np.int32(1)], "output_padding": torch.Size([1, 0])}
    assert_close(tenon.conv_transpose(X, W, B, **spelled, dilation=torch.tensor([1, 2]), groups=np.array(2)), Y)


def test_conv_transpose_options():
    assert_close(tenon.conv_transpose(X[0], W, B, **GEOMETRY), Y[0])
    assert tenon.conv_transpose(X[:0], W, B, **GEOMETRY).shape == (0, *Y.shape[1:])
    assert_close(tenon.conv_transpose(X, W, B, **GEOMETRY, padding_end=(2, 1)), Y[:, :, :-1])
    fused = tenon.conv_transpose(X, W, B, **GEOMETRY, residual=Y, activation="leaky_relu", alpha=0.2)
    assert_close(fused, np.where(Y > 0, 2 * Y, 0.4 * Y))
    assert tenon.conv_transpose(channels_last(X), W, B, **GEOMETRY).strides == channels_last(Y).strides
    out = channels_last(Y)
    assert tenon.conv_transpose(X, W, B, **GEOMETRY, out=out, accumulate=True) is out
    assert_close(out, 2 * Y)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_conv(mode):
    weight = rand(10, 3, 3, 2)
    geometry = {"stride": (2, 1), "dilation": (1, 2), "groups": 2}
    padded = F.pad(tensor(X), (1, 0, 2, 1), "constant" if mode == "zeros" else mode)
    y = F.conv2d(padded, tensor(weight), tensor(B), **geometry)
    geometry |= {"padding": (2, 1), "padding_end": (1, 0), "padding_mode": mode}
    assert_close(tenon.conv(X, weight, B, **geometry), y)
    assert_close(tenon.conv(X[1], weight, B, **geometry), y[1])
    out = channels_last(y.numpy())
    assert tenon.conv(X, weight, B, **geometry, out=out, accumulate=True) is out
    assert_close(out, 2 * y)


@pytest.mark.parametrize(("ours", "stock"), [(tenon.conv, F.conv2d), (tenon.conv_transpose, F.conv_transpose2d)])
def test_fused_steps(ours, stock):
    weight, residual = rand(6, 6, 3, 3), rand(*X.shape)
    z = stock(F.leaky_relu(tensor(X), 0.1), tensor(weight), padding=1) + tensor(residual)
    options = {"padding": 1, "residual": residual, "input_activation": "leaky_relu", "input_alpha": 0.1}
    assert_close(ours(X, weight, **options, activation="elu"), F.elu(z))
    assert_close(ours(X, weight, **options, activation="silu"), F.silu(z))


def test_quantized_conv_transpose():
    x, weight, scales = (X * 30 + 128).astype(np.uint8), (W * 30).astype(np.int8), [0.1, 0.2, 0.3, 0.4, 0.5]
    sums = F.conv_transpose2d(tensor(x).double() - 128, tensor(weight).double() - 3, stride=2).numpy()
    points = tenon.Quantization(x_zero_point=128, weight_zero_point=3)
    np.testing.assert_array_equal(tenon.conv_transpose(x, weight, stride=2, quantization=points, dtype="int32"), sums)
    y = tenon.conv_transpose(x, weight, stride=2, quantization=points._replace(x_scale=0.5, weight_scale=scales))
    assert_close(y, sums * 0.5 * np.reshape(scales, (5, 1, 1)))


@pytest.mark.parametrize("layout", ["blocked8", "blocked16"])
def test_blocked_tensors_stay_blocked(layout):
    x = tenon.convert(X, layout)
    lanes = int(layout.removeprefix("blocked"))
    assert (x.array.shape, x.channels) == ((2, 1, 5, 4, lanes), 6)
    np.testing.assert_array_equal(x.array[:, 0], np.pad(np.moveaxis(X, 1, -1), [(0, 0)] * 3 + [(0, lanes - 6)]))
    y = tenon.conv_transpose(x, W, B, **GEOMETRY)
    assert (y.array.shape[-1], y.channels) == (lanes, 10)
    assert_close(tenon.convert(y), Y)
    restored = tenon.convert(tenon.max_unpool(*tenon.max_pool(x, 2), (5, 4)))
    np.testing.assert_array_equal(restored, tenon.max_unpool(*tenon.max_pool(X, 2), (5, 4)))


def test_pool_and_unpool():
    x = channels_last(rand(2, 3, 5, 6, 7))
    y, indices = tenon.max_pool(x, 3, 2, 1, ceil_mode=True)
    expected = F.max_pool3d(tensor(x), 3, 2, 1, ceil_mode=True, return_indices=True)
    np.testing.assert_array_equal(y, expected[0])
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_array_equal(tenon.max_pool(x, 3, 2, 1, ceil_mode=True, return_indices=False), y)
    full = tenon.max_unpool(y, indices, x.shape)
    assert full.strides == x.strides
    np.testing.assert_array_equal(full, F.max_unpool3d(*expected, 3, 2, 1, output_size=x.shape))
    y, indices = tenon.max_pool(x, 2, index_dtype=np.int32, index_scope="tensor")
    assert indices.dtype == np.int32
    np.testing.assert_array_equal(x.flatten()[indices], y)


def test_avg_unpool_is_the_gradient_of_average_pooling():
    x = tensor(X).requires_grad_()
    y = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
    spread = tenon.avg_unpool(y, 3, 2, 1, output_size=(5, 4), count_include_pad=False)
    assert_close(spread, torch.autograd.grad(y, x, y)[0])


@pytest.mark.parametrize("bias", [True, False])
def test_lstm_takes_pytorch_weights(bias):
    lstm = torch.nn.LSTM(4, 8, 2, bias, batch_first=True, bidirectional=True, proj_size=3)
    x, state = rand(2, 5, 4), (rand(4, 2, 3), rand(4, 2, 8))
    y, (h, c) = tenon.lstm(x, lstm.all_weights, state, bidirectional=True, batch_first=True, lengths=[5, 2])
    for sample, steps in enumerate([5, 2]):
        own = [each[:, sample] for each in state]
        expected, (h_n, c_n) = lstm(tensor(x[sample, :steps]), list(map(tensor, own)))
        for actual, wanted in [(y[sample, :steps], expected), (h[:, sample], h_n), (c[:, sample], c_n)]:
            assert_close(actual, wanted)
        assert_close(tenon.lstm(x[sample, :steps], lstm.all_weights, own, bidirectional=True)[0], expected)


def test_lstm_streams_with_its_state_in_place():
    weights = [tenon.LSTMWeights(rand(32, 4), rand(32, 3), bias_ih=rand(32), weight_hr=rand(3, 8) / 3)]
    x, state = rand(6, 2, 4), (np.zeros((1, 2, 3), np.float32), np.zeros((1, 2, 8), np.float32))
    whole, (_, c) = tenon.lstm(x, weights)
    assert_close(np.concatenate([tenon.lstm(step[None], weights, state, update_state=True)[0] for step in x]), whole)
    assert_close(state[1], c)
    assert_close(tenon.lstm(x[::-1], weights, reverse=True)[0][::-1], whole)


def test_convert():
    assert tenon.convert(X, "channels_last").strides == channels_last(X).strides
    assert torch.equal(tenon.convert(tensor(X), dtype=torch.bfloat16), tensor(X).bfloat16())
    np.testing.assert_array_equal(tenon.convert(X, out=np.empty(X.shape, np.float16)), X.astype(np.float16))
    assert tenon.convert(from_jax(X), "channels_last", "bfloat16").tolist() == from_jax(X).astype("bfloat16").tolist()
    assert torch.equal(tenon.convert((tensor(X) * 1j).conj()), tensor(X) * -1j)
    halves = np.array([0.5, 1.5, 2.5], np.float32)
    assert tenon.convert(halves, dtype=np.dtype("uint8"), scale=1, zero_point=1).tolist() == [1, 3, 3]
    assert tenon.convert(np.array([[3, 3]], np.int8), dtype="float32", scale=[0.5, 2]).tolist() == [[1.5, 6]]


def test_writing_to_a_tensor_tells_autograd_and_spares_its_lazy_clone():
    out = torch.ones(X.shape)
    loss, clone = (torch.ones(1, requires_grad=True) * out).sum(), out._lazy_clone()
    tenon.convert(X, out=out)
    assert clone.eq(1).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def fake_slice():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3, 6, 5, 4)[1:]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tenon.conv_transpose(X, W[:4]), "weight has 4 input channels but x has 6"),
        (lambda: tenon.conv(X, W), "weight has 5 input channels"),
        (lambda: tenon.conv(X, rand(2, 6, 3, 3), padding=1, padding_mode="mirror"), "mirror"),
        (lambda: tenon.conv_transpose(X, W.tolist()), "weight must be an array"),
        (lambda: tenon.conv_transpose(None, W), "x"),
        (lambda: tenon.conv_transpose(X.astype(">f4"), W), "x must be an array.*byte order"),
        (lambda: tenon.conv_transpose(X.astype(np.int64), W), "x is i64"),
        (lambda: tenon.conv_transpose(X, W, stride=2**70), "stride is 1180591620717411303424"),
        (lambda: tenon.conv_transpose(X, W, stride=[1] * 9), "stride is"),
        (lambda: tenon.conv_transpose(X, W, stride=1.5), "stride"),
        (lambda: tenon.conv_transpose(X, W, activation="%s%n"), "%s%n"),
        (lambda: tenon.conv_transpose(X, W, accumulate=True), "out is None"),
        (lambda: tenon.convert(X, "nhwc"), "layout is nhwc"),
        (lambda: tenon.convert(X, dtype="float99"), "dtype is float99"),
        (lambda: tenon.convert(X, dtype="int8", scale="big"), "scale is 'big'"),
        (lambda: tenon.convert(X, out=np.broadcast_to(X + 1, X.shape)), "read-only"),
        (lambda: tenon.convert(X, out=from_jax(X + 1)), "read-only"),
        (lambda: tenon.convert(X[:, :3], out=X[:, 1:4]), "overlap"),
        (lambda: tenon.convert(X, out=np.empty(3, np.float32)), "y has"),
        (lambda: tenon.convert(tenon.Blocked(X, 6)), "8 or 16"),
        (lambda: tenon.convert(torch.ones(2, device="meta")), "neither on the CPU"),
        (lambda: tenon.convert(torch.eye(2).to_sparse()), "no strided memory"),
        (lambda: tenon.convert(torch._efficientzerotensor(2)), "NULL"),
        (lambda: tenon.convert(fake_slice()), "x"),
        (lambda: tenon.lstm(rand(2, 1, 4), [[rand(8, 4)]]), "a cell has 1 weights"),
        (lambda: tenon.lstm(rand(2, 1, 4), [[rand(8, 4), rand(8, 2)], [rand(8, 2), 5]]), "weight_hh must be an array"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_index_and_huge_output():
    with pytest.raises(IndexError, match="-1"):
        tenon.max_unpool(X, np.full(X.shape, -1), (8, 8))
    for x in (X, tensor(X)):
        with pytest.raises(MemoryError, match="cannot allocate"):
            tenon.max_unpool(x, np.zeros(X.shape, np.int64), (2**23, 2**23))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages")
def test_a_large_result_asks_for_huge_pages():
    y = tenon.max_unpool(tensor(X), torch.zeros(X.shape, dtype=torch.int64), (1024, 1024))
    maps = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for low, high, flags in maps if int(low, 16) <= y.data_ptr() < int(high, 16))
    assert "hg" in flags.split()


def test_calls_leak_nothing():
    arrays = [X + 0, tensor(X), W + 0]

    def calls():
        for x in arrays[:2]:
            tenon.convert(tenon.conv_transpose(x, arrays[2], stride=[2, 2]), "blocked8", "int8", scale=0.5)
            with pytest.raises(ValueError, match="bias"):
                tenon.conv_transpose(x, arrays[2], [1])

    calls()
    counts = list(map(sys.getrefcount, arrays))
    tracemalloc.start()
    for _ in range(500):
        calls()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 8000
    assert list(map(sys.getrefcount, arrays)) == counts


def test_other_threads_run_during_a_call():
    """With no periodic switching, the main thread can run again only when the call lets go of the GIL."""
    x, weight, stop, finished = rand(4, 64, 32, 32), rand(64, 64, 4, 4), [], []

    def work():
        for _ in range(2000):
            if stop:
                return
            tenon.conv_transpose(x, weight, stride=2)
        finished.append(True)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    thread.start()
    stop.append(True)
    sys.setswitchinterval(interval)
    thread.join()
    assert not finished


@pytest.mark.parametrize("name", ["numpy_arrays.py", "pytorch_model.py"])
def test_the_manuals_examples(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / name))
    assert "conv_transpose" in capsys.readouterr().out
