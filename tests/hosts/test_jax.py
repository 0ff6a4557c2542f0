"""tenon.jax against JAX's own operators."""

import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenon.jax as tj
from jax_support import assert_close, calls_of, noise, with_gradients


def stock_conv_transpose(x, weight, bias, stride=2, padding=1, extra=0, dilation=1, groups=1):
    rank = x.ndim - 2
    kernel = jnp.flip(jnp.concatenate(jnp.split(weight, groups), 1).swapaxes(0, 1), range(2, x.ndim))
    pads = [((k - 1) * dilation - padding, (k - 1) * dilation - padding + extra) for k in weight.shape[2:]]
    y = lax.conv_general_dilated(x, kernel, [1] * rank, pads, [stride] * rank, [dilation] * rank, None, groups)
    return y + bias.reshape(-1, *[1] * rank)


upsample = functools.partial(tj.conv_transpose, stride=2, padding=1)


def stock_lstm(x, cells, state, directions=1):
    finals = []
    for first in range(0, len(cells), directions):
        ys = []
        for i in range(first, first + directions):

            def step(state, x, cell=cells[i]):
                gates = x @ cell[0].T + state[0] @ cell[1].T + cell[2] + cell[3]
                i, f, g, o = jnp.split(gates, 4, -1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = (jax.nn.sigmoid(o) * jnp.tanh(c)) @ cell[4].T
                return (h, c), h

            final, y = lax.scan(step, (state[0][i], state[1][i]), x, reverse=i > first)
            finals.append(final)
            ys.append(y)
        x = jnp.concatenate(ys, -1)
    return x, tuple(jnp.stack(each) for each in zip(*finals, strict=True))


def lstm_arguments(layers=1, directions=1, batch=3):
    widths = [5] * directions + [4 * directions] * directions * (layers - 1)
    x, h0, c0 = noise((6, batch, 5), (len(widths), batch, 4), (len(widths), batch, 7))
    weights = noise(*(shape for width in widths for shape in ((28, width), (28, 4), (28,), (28,), (4, 7))))
    return x, [weights[i : i + 5] for i in range(0, len(weights), 5)], (h0, c0)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "extra", "dilation", "groups"),
    [((9,), (5,), 3, 2, 1, 1, 1), ((5, 6), (3, 2), 2, 1, 1, 2, 2), ((3, 4, 2), (4, 4, 4), 2, 1, 0, 1, 1)],
)
def test_conv_transpose_and_its_gradients(size, taps, stride, padding, extra, dilation, groups):
    args = noise((2, 6, *size), (6, 4 // groups, *taps), (4,))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    ours = functools.partial(tj.conv_transpose, output_padding=extra, **geometry)
    expected = with_gradients(functools.partial(stock_conv_transpose, extra=extra, **geometry), *args)
    assert_close(with_gradients(ours, *args), expected)
    assert_close(ours(*map(np.asarray, args)), expected[0], 1e-5)
    assert_close(ours(args[0][0], *args[1:]), expected[0][0], 1e-5)


@pytest.mark.parametrize(("taps", "s", "dilation"), [(4, 2, 1), (3, 2, 1), (2, 3, 1), (5, 2, 1), (3, 2, 2), (4, 1, 1)])
def test_the_manuals_padding_and_kernel_rules(taps, s, dilation):
    x, kernel = noise((2, 5, 4, 3), (taps, taps, 3, 2))
    k = (taps - 1) * dilation + 1
    same = max(k - s, 0) // 2
    rules = {"VALID": (0, min(k - s, 0)), "SAME": (same, k - s - same), ((1, 2), (1, 2)): (k - 2, k - 3)}

    @jax.jit
    def pairs(x, kernel):
        ours, stock = [], []
        for padding, (start, end) in rules.items():
            call = functools.partial(
                tj.conv_transpose, x, stride=s, padding=start, padding_end=end, dilation=dilation, channels_last=True
            )
            turned = kernel.swapaxes(2, 3)
            ours += [call(kernel, lax_kernel=True), call(kernel[::-1, ::-1].transpose(2, 3, 0, 1))]
            ours.append(call(turned.transpose(3, 2, 0, 1)))
            stock += [lax.conv_transpose(x, kernel, (s, s), padding, (dilation, dilation))] * 2
            stock.append(lax.conv_transpose(x, turned, (s, s), padding, (dilation, dilation), transpose_kernel=True))
        return ours, stock

    assert_close(*pairs(x, kernel), 1e-5)


@pytest.mark.parametrize(
    ("name", "alpha", "function"),
    [
        ("relu", None, jax.nn.relu),
        ("leaky_relu", None, jax.nn.leaky_relu),
        ("bounded_relu", 1, lambda z: jnp.clip(z, 0, 1)),
        ("sigmoid", None, jax.nn.sigmoid),
        ("tanh", None, jnp.tanh),
        ("gelu", None, functools.partial(jax.nn.gelu, approximate=False)),
    ],
)
def test_fused_activation_and_residual(name, alpha, function):
    args = noise((2, 6, 5), (6, 4, 4), (4,), (2, 4, 10))

    def ours(x, weight, bias, residual):
        return upsample(x, weight, bias, residual=residual, activation=name, alpha=alpha)

    expected = with_gradients(lambda *args: function(stock_conv_transpose(*args[:3]) + args[3]), *args)
    assert_close(with_gradients(ours, *args), expected)
    assert_close(ours(*args), expected[0], 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(dtype):
    args = [array.astype(dtype) for array in noise((2, 6, 5), (6, 4, 4), (4,))]
    expected = with_gradients(lambda *a: stock_conv_transpose(*(v.astype("float32") for v in a)).astype(dtype), *args)
    assert_close(with_gradients(upsample, *args), expected, 1e-2)


@pytest.mark.parametrize("argument", range(3))
def test_one_gradient_alone(argument):
    args = noise((2, 6, 5), (6, 4, 4), (4,))
    ours, stock = (
        jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), argument)) for f in (upsample, stock_conv_transpose)
    )
    assert_close(ours(*args), stock(*args))


def test_new_weights_at_the_same_address_give_a_new_result():
    x, weight, bias = noise((4, 32, 16, 16), (32, 32, 4, 4), (32,))
    double, ours = jax.jit(lambda weight: 2 * weight, donate_argnums=0), jax.jit(upsample)
    first = jax.block_until_ready(ours(x, weight, 0 * bias))
    assert_close(ours(x, double(weight), 0 * bias), 2 * first, 1e-5)


def test_lstm_and_its_gradients():
    args = lstm_arguments(layers=2, directions=2)
    expected = with_gradients(functools.partial(stock_lstm, directions=2), *args)
    assert_close(with_gradients(functools.partial(tj.lstm, bidirectional=True), *args), expected)


def test_lstm_lengths_give_each_sample_its_own_result_and_gradient():
    x, cells, _ = lstm_arguments(directions=2)
    lengths = [6, 2, 4]

    def padded(x, cells):
        y, (h, _) = tj.lstm(x.swapaxes(0, 1), cells, bidirectional=True, batch_first=True, lengths=lengths)
        return [(y[i, :n], h[:, i]) for i, n in enumerate(lengths)]

    def alone(x, cells):
        results = (tj.lstm(x[:n, i], cells, bidirectional=True) for i, n in enumerate(lengths))
        return [(y, h) for y, (h, _) in results]

    assert_close(with_gradients(padded, x, cells), with_gradients(alone, x, cells))


def test_threads_share_a_long_lstm():
    x, h0, c0, *cell = noise(
        (40, 8, 96), (1, 8, 128), (1, 8, 384), (1536, 96), (1536, 128), (1536,), (1536,), (128, 384)
    )
    args = (x, [[0.05 * weight for weight in cell]], (h0, c0))
    ours = jax.jit(tj.lstm)
    results = [ours(*args) for _ in range(10)]
    assert_close(results[0], jax.jit(stock_lstm)(*args), 1e-5)
    assert_close(results, results[:1] * 10, 0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("scope", ["plane", "tensor"])
def test_pool_unpool_and_their_gradients(channels_last, scope):
    (x,) = noise((2, 3, 4, 7, 6))
    options = {"channels_last": channels_last, "index_scope": scope}

    def ours(x):
        x = jnp.moveaxis(x, 1, -1) if channels_last else x
        y, indices = tj.max_pool(x, 2, **options)
        assert indices.dtype == jnp.int32
        results = y, tj.max_pool(x, 2, return_indices=False, **options), tj.max_unpool(y, indices, x.shape, **options)
        return [jnp.moveaxis(y, -1, 1) if channels_last else y for y in results]

    def stock(x):
        y, spread = jax.vjp(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, *[(1, 1, 2, 2)] * 2, "VALID"), x)
        return [y, y, x * lax.stop_gradient(spread(jnp.ones_like(y))[0])]

    assert_close(with_gradients(jax.vmap(ours), x), with_gradients(jax.vmap(stock), x), 1e-6)


def test_64_bit_types():
    with jax.enable_x64():
        y, indices = tj.max_pool(np.array([[[1, 1 + 1e-12, 5, 2]]]), 2)
        assert (y.dtype, indices.dtype) == (jnp.float64, jnp.int64)
        assert tj.max_unpool(y, indices, 4).tolist() == [[[0, 1 + 1e-12, 5, 0]]]


@pytest.mark.parametrize(("in_axes", "calls"), [((2, None, None), 1), ((2, 0, None), 3), ((None, None, 0), 3)])
def test_vmap_of_conv_transpose(in_axes, calls):
    shapes = [(2, 6, 5), (6, 4, 4), (4,)]
    args = noise(*(s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip(shapes, in_axes, strict=True)))
    got, stats = calls_of(with_gradients, jax.vmap(upsample, in_axes), *args)
    assert stats == {"conv_transpose": calls, "conv_transpose_backward": 2 * calls}
    assert_close(got, with_gradients(jax.vmap(stock_conv_transpose, in_axes), *args))


def test_per_sample_gradients():
    def per_sample(layer):
        return jax.jit(jax.vmap(jax.grad(lambda *a: jnp.sin(layer(*a)).sum(), (0, 1, 2)), (0, None, None)))

    args = noise((3, 1, 6, 5), (6, 4, 4), (4,))
    assert_close(per_sample(upsample)(*args), per_sample(stock_conv_transpose)(*args))


def test_vmap_of_lstm_with_a_shared_state_is_one_call():
    x, cells, state = lstm_arguments()
    args = (jnp.stack([x, -x]), cells, state)
    got, stats = calls_of(with_gradients, jax.vmap(tj.lstm, (0, None, None)), *args)
    assert stats == {"lstm": 1, "lstm_backward": 1}
    assert_close(got, with_gradients(jax.vmap(stock_lstm, (0, None, None)), *args))


def test_empty_batch():
    y, (dx, dweight, dbias) = with_gradients(upsample, *noise((0, 6, 5), (6, 4, 4), (4,)))
    assert (y.shape, dx.shape) == ((0, 4, 10), (0, 6, 5))
    assert not dweight.any() and not dbias.any()


def test_errors_name_their_cause():
    x, weight = noise((2, 6, 5), (5, 4, 4))
    with pytest.raises(ValueError, match="weight has 5 input channels but x has 6"):
        jax.jit(upsample)(x, weight)
    with pytest.raises(ValueError, match="stride"):
        tj.conv_transpose(x[:, :5], weight, stride=1.5)
    with pytest.raises(ValueError, match="must be f32"):
        tj.max_pool(x > 0, 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="77"):
        tj.max_unpool(x, jnp.full(x.shape, 77), 10).block_until_ready()
    frames, cells, _ = lstm_arguments()
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.hessian(lambda x: jnp.sin(tj.lstm(x, cells)[0]).sum())(frames)


def every_operator(x, weight, bias, cells):
    y, indices = tj.max_pool(upsample(x, weight, bias), 3, 2, 1, ceil_mode=True)
    restored = tj.max_unpool(y, indices, (*y.shape[:2], 2 * x.shape[2]))
    return restored, tj.lstm(jnp.concatenate([y, y[:, :1]], 1).swapaxes(1, 2), cells, batch_first=True)


def every_argument(batch=2, length=5):
    return *noise((batch, 6, length), (6, 4, 4), (4,)), lstm_arguments()[1]


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_debugging_modes(mode):
    expected = with_gradients(every_operator, *every_argument())
    with mode(True):
        assert_close(with_gradients(every_operator, *every_argument()), expected)


@pytest.mark.parametrize("layer", [upsample, jax.jit(upsample)])
def test_debug_nans_names_the_call(layer):
    x, weight = noise((2, 6, 5), (6, 4, 4))
    x = x.at[0, 0, 0].set(jnp.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*tenon"):
        layer(x, weight)


def test_an_export_with_symbolic_sizes_and_its_gradients():
    x, *rest = every_argument()
    shape = jax.export.symbolic_shape("batch, 6, length + 2")
    exported = jax.export.export(jax.jit(every_operator))(jax.ShapeDtypeStruct(shape, x.dtype), *rest)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    for args in (every_argument(), every_argument(3, 8)):
        assert_close(with_gradients(loaded.call, *args), with_gradients(every_operator, *args))


def check_sharding():
    mesh = jax.make_mesh((4,), ("batch",))
    x, weight, bias = noise((8, 6, 5), (6, 4, 4), (4,))
    _, cells, _ = lstm_arguments()

    def network(x, weight, bias, cells):
        y, indices = tj.max_pool(upsample(x, weight, bias), 2)
        return tj.max_unpool(y, indices, 10), tj.lstm(y, cells, batch_first=True)[0]

    def loss(function):
        return jax.jit(jax.value_and_grad(lambda *a: sum(jnp.sin(y).sum() for y in function(*a)), (0, 1, 2, 3)))

    expected, expected_outputs = loss(network)(x, weight, bias, cells), network(x, weight, bias, cells)
    with jax.set_mesh(mesh):
        args = (jax.device_put(x, jax.P("batch")), weight, bias, cells)
        for check_vma in (True, False):
            specs = {"in_specs": (jax.P("batch"), jax.P(), jax.P(), jax.P()), "out_specs": jax.P("batch")}
            got, stats = calls_of(loss(jax.shard_map(network, **specs, check_vma=check_vma)), *args)
            assert stats["conv_transpose"] == stats["lstm"] == 4
            assert_close(got, expected)
        assert_close(jax.jit(network)(*args), expected_outputs)
        assert_close(loss(network)(*args), expected)

    layer = functools.partial(lax.conv_transpose, strides=[2], padding="SAME")
    x, kernel = noise((8, 5, 6), (4, 6, 4))
    expected = layer(x, kernel)
    tj.enable()
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))):
        x = jax.device_put(x, jax.P("batch"))
        by_hand = jax.shard_map(layer, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
        for function, calls in ((layer, {}), (by_hand, {"conv_transpose": 4})):
            got, stats = calls_of(jax.jit(function), x, kernel)
            assert stats == calls
            assert_close(got, expected)


def test_shard_map_on_four_devices():
    subprocess.run([sys.executable, __file__], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, check=True)


def test_the_flax_style_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/jax_flax_style.py"))
    difference, stock_loss, our_loss = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert difference < 1e-4
    assert our_loss == pytest.approx(stock_loss, rel=1e-3)
    assert our_loss < 0.5


if __name__ == "__main__":
    check_sharding()
