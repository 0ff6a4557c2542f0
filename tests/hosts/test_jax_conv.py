"""tenon.jax.conv and tenon.jax.enable() against XLA's own convolution."""

import contextlib
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenon
import tenon.jax as tj
from jax_support import assert_close, calls_of, noise, with_gradients


@contextlib.contextmanager
def enabled():
    tj.enable()
    try:
        yield
    finally:
        tj.disable()


def stock_conv(x, weight, bias, stride=1, padding=0, padding_end=None, dilation=1, groups=1, padding_mode="zeros"):
    rank = x.ndim - 2
    mode = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}[padding_mode]
    x = jnp.pad(x, [(0, 0)] * 2 + [(padding, padding if padding_end is None else padding_end)] * rank, mode)
    y = lax.conv_general_dilated(x, weight, [stride] * rank, "VALID", None, [dilation] * rank, None, groups)
    return y + bias.reshape(-1, *[1] * rank)


def with_all_derivatives(function, *args):
    """Reverse mode, forward mode, and each of them over reverse mode."""

    def loss(*args):
        return jnp.sin(function(*args)).sum()

    everything = tuple(range(len(args)))
    gradient = jax.grad(loss, everything)

    def penalty(*args):
        return sum((each**2).sum() for each in gradient(*args))

    @jax.jit
    def derivatives(*args):
        tangents = jax.tree.map(jnp.cos, args)
        return (
            jax.jvp(function, args, tangents),
            jax.jvp(gradient, args, tangents),
            jax.grad(penalty, everything)(*args),
        )

    return derivatives(*args)


@pytest.mark.parametrize(
    ("size", "taps", "geometry"),
    [
        ((19,), (7,), {"padding": 9, "dilation": 3, "padding_mode": "reflect"}),
        ((7, 6), (3, 2), {"stride": 2, "padding": 1, "padding_end": 2, "groups": 2}),
        ((6, 6), (3, 3), {"padding": 1, "padding_mode": "circular"}),
        ((3, 4, 5), (3, 3, 3), {"padding": 1, "padding_mode": "replicate"}),
    ],
)
def test_conv_and_all_its_derivatives(size, taps, geometry):
    x, weight, bias = noise((2, 6, *size), (4, 6 // geometry.get("groups", 1), *taps), (4,))
    ours, stock = (functools.partial(f, **geometry) for f in (tj.conv, stock_conv))
    got, stats = calls_of(with_all_derivatives, ours, x, weight / 4, bias)
    assert set(stats) == {"conv", "conv_backward"}
    assert_close(got, with_all_derivatives(stock, x, weight / 4, bias))


def test_conv_transpose_has_all_derivatives_too():
    args = noise((2, 5, 4, 3), (3, 3, 3, 2))
    ours = functools.partial(tj.conv_transpose, stride=2, padding_end=1, channels_last=True, lax_kernel=True)
    stock = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    assert_close(with_all_derivatives(ours, *args), with_all_derivatives(stock, *args))


@pytest.mark.parametrize(
    ("layer", "stock", "width"),
    [
        (
            functools.partial(tj.conv, padding=1),
            functools.partial(
                lax.conv_general_dilated, window_strides=[1], padding="SAME", dimension_numbers=("NWC", "WIO", "NWC")
            ),
            9,
        ),
        (
            functools.partial(tj.conv_transpose, stride=3),
            functools.partial(lax.conv_transpose, strides=[3], padding="VALID"),
            27,
        ),
    ],
)
def test_fused_steps_in_flaxs_layouts(layer, stock, width):
    args = noise((2, 9, 6), (3, 6, 4), (4,), (2, width, 4))
    steps = {"input_activation": "leaky_relu", "input_alpha": 0.1, "channels_last": True, "lax_kernel": True}

    def ours(x, kernel, bias, residual):
        return jnp.stack([layer(x, kernel, bias, residual=residual, activation=f, **steps) for f in ("elu", "silu")])

    def expected(x, kernel, bias, residual):
        z = stock(jax.nn.leaky_relu(x, 0.1), kernel) + bias + residual
        return jnp.stack([jax.nn.elu(z), jax.nn.silu(z)])

    assert_close(ours(*args), expected(*args), 1e-5)
    assert_close(with_all_derivatives(ours, *args), with_all_derivatives(expected, *args))


def test_vmap_of_conv_is_one_call_and_a_jacobian_is_right():
    args = noise((3, 2, 6, 5), (4, 6, 3), (4,))
    ours, stock = (jax.vmap(f, (0, None, None)) for f in (tj.conv, stock_conv))
    got, stats = calls_of(with_gradients, ours, *args)
    assert stats == {"conv": 1, "conv_backward": 2}
    assert_close(got, with_gradients(stock, *args))
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(*(jax.jit(jacobian(f, (0, 1)))(args[0][0], *args[1:]) for f in (tj.conv, stock_conv)))


def test_conv_with_symbolic_sizes():
    x, weight, bias = noise((2, 6, 11), (4, 6, 3), (4,))
    ours, stock = (functools.partial(f, stride=2, padding=1, dilation=2) for f in (tj.conv, stock_conv))
    open_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, length + 4"), x.dtype)
    exported = jax.export.export(jax.jit(ours))(open_x, weight, bias)
    assert_close(with_gradients(exported.call, x, weight, bias), with_gradients(stock, x, weight, bias))


def random_convolution(rng):
    """A layer or a transposed one, in any of the usual orders of axes."""
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 1, 2, 3]))
    spatial, transposed = "DHW"[:rank], rng.random() < 0.4
    numbers = [str(rng.choice(["N{}C", "NC{}"])), str(rng.choice(["{}IO", "OI{}", "{}OI"]))]
    numbers = tuple(each.format(spatial) for each in (*numbers, numbers[0]))
    steps, dilation = rng.integers(1, 4, rank).tolist(), rng.integers(1, 3, rank).tolist()
    sizes = [
        {"N": 2, "C": 2 * groups, **dict(zip(spatial, rng.integers(8, 11, rank), strict=True))},
        {"I": 2, "O": 3 * groups, **dict(zip(spatial, rng.integers(1, 4, rank), strict=True))},
    ]
    layer = functools.partial(
        lax.conv_general_dilated,
        window_strides=[1] * rank if transposed else steps,
        padding=rng.integers(-1, 4, (rank, 2)).tolist(),
        lhs_dilation=steps if transposed else None,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
    )
    x, kernel = noise(*([size[axis] for axis in axes] for size, axes in zip(sizes, numbers[:2], strict=True)))
    return layer, x, kernel / 4


def padded_first(layer, x, kernel):
    """The oracle for a random convolution. Given a negative padding, XLA's own kernel may return garbage."""
    options = layer.keywords
    steps = options["lhs_dilation"] or [1] * (x.ndim - 2)
    spatial = ((*ends, step - 1) for ends, step in zip(options["padding"], steps, strict=True))
    pads = [(0, 0, 0) if axis in "NC" else next(spatial) for axis in options["dimension_numbers"][0]]
    return layer(lax.pad(x, 0.0, pads), kernel, padding="VALID", lhs_dilation=None)


def test_enable_takes_random_convolutions_and_their_gradients():
    cases = [random_convolution(np.random.default_rng(seed)) for seed in range(12)]
    expected = [with_gradients(functools.partial(padded_first, layer), *args) for layer, *args in cases]
    with enabled():
        for case, wanted in zip(cases, expected, strict=True):
            got, stats = calls_of(with_gradients, *case)
            assert sum(stats.values()) == 3, tenon.report()
            assert_close(got, wanted)


def test_enable_takes_second_derivatives_and_per_sample_gradients():
    def per_sample(layer, x, kernel):
        return jax.jit(jax.vmap(jax.grad(lambda x, k: jnp.sin(layer(x[None], k)).sum(), (0, 1)), (0, None)))(x, kernel)

    def ensemble(layer, x, kernel):
        return with_gradients(jax.vmap(layer), jnp.stack([x, -x]), jnp.stack([kernel, kernel**2]))

    args = noise((2, 7, 6, 3), (3, 3, 3, 4))
    layers = [
        functools.partial(
            lax.conv_general_dilated, window_strides=(2, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME"),
    ]

    def results():
        return [f(layer, *args) for layer in layers for f in (with_all_derivatives, per_sample, ensemble)]

    expected = results()
    with enabled():
        assert_close(calls_of(results)[0], expected)
        assert "lax.conv" not in tenon.report()


@pytest.mark.parametrize("result", ["bfloat16", "float32"])
def test_enable_in_bfloat16(result):
    x, kernel = (array.astype("bfloat16") for array in noise((2, 6, 9), (4, 6, 3)))
    layer = functools.partial(lax.conv, window_strides=[1], padding="SAME", preferred_element_type=result)
    expected = layer(x, kernel)
    with enabled():
        got, stats = calls_of(layer, x, kernel)
    assert stats == {"conv": 1}
    assert_close(got, expected, 1e-2)


@pytest.mark.parametrize(
    ("dtype", "rank", "lhs_dilation", "reason"),
    [
        ("int32", 1, 1, "is int32"),
        ("complex64", 0, 1, "complex64"),
        ("float32", 4, 1, "dimensions"),
        ("float32", 1, 3, "both"),
    ],
)
def test_what_enable_declines_lowers_as_before(dtype, rank, lhs_dilation, reason):
    args = [(9 * array).astype(dtype) for array in noise((1, 2, *[4] * rank), (3, 2, *[2] * rank))]
    geometry = {"window_strides": [2] * rank, "padding": [(0, 1)] * rank, "lhs_dilation": [lhs_dilation] * rank}
    layer = jax.jit(functools.partial(lax.conv_general_dilated, **geometry))
    expected = layer(*args)
    with enabled():
        got, stats = calls_of(layer, *args)
    assert not stats
    assert reason in tenon.report().partition("lax.conv")[2]
    np.testing.assert_array_equal(got, expected)


def test_an_export_under_enable_needs_no_tenon():
    layer = jax.jit(functools.partial(lax.conv, window_strides=[1], padding="SAME"))
    with enabled():
        text = jax.export.export(layer)(*noise((2, 6, 9), (4, 6, 3))).mlir_module()
    assert "stablehlo.convolution" in text
    assert "custom_call" not in text


def test_an_unchanged_flax_u_net_that_was_compiled_before():
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/flax_unet.py"))
    model, (x,) = example["UNet"]((16, 32)), noise((2, 24, 24, 3))
    shapes, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x))
    params = structure.unflatten(array / 8 for array in noise(*(each.shape for each in shapes)))
    step = jax.jit(jax.value_and_grad(lambda params, x: (model.apply(params, x) ** 2).mean(), (0, 1)))
    expected = step(params, x)
    with enabled():
        got, stats = calls_of(step, params, x)
    assert sum(stats.values()) == 3 * 8
    assert_close(got, expected)
    assert calls_of(step, params, x)[1] == {}
