"""JAX under jit, with the weights as arguments. Convolutions are channels-last, as in Flax."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tenon.jax
from bench import cases, data


def _jitted(function, *arguments):
    function, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def _lax_deconv(case, x, kernel, bias):
    axes = zip(*(case[name] for name in ("kernel", "dilation", "padding", "output_padding")), strict=True)
    pads = [((k - 1) * d - p, (k - 1) * d - p + extra) for k, d, p, extra in axes]
    if case["groups"] == 1:
        return lax.conv_transpose(x, kernel, case["stride"], pads, case["dilation"]) + bias
    taps = "DHW"[-len(pads) :]  # conv_transpose is this call, without the groups
    names = (f"N{taps}C", f"{taps}IO", f"N{taps}C")
    return (
        lax.conv_general_dilated(
            x, kernel, [1] * len(pads), pads, case["stride"], case["dilation"], names, case["groups"]
        )
        + bias
    )


def deconv(case, inputs, *, use_tenon=False):
    weight = inputs["weight"]
    kernel = np.moveaxis(np.flip(weight, range(2, weight.ndim)), (0, 1), (-2, -1))
    if use_tenon:
        options = {"channels_last": True, "lax_kernel": True} | cases.geometry(case)
        function = functools.partial(tenon.jax.conv_transpose, **options)
    else:
        function = functools.partial(_lax_deconv, case)
        kernel = np.concatenate(np.split(kernel, case["groups"], -2), -1)
    run = _jitted(function, data.physical(inputs["x"], "cl"), np.ascontiguousarray(kernel), inputs["bias"])
    yield lambda: [data.logical(np.asarray(run()), "cl")]


def _lax_conv(case, x, kernel, bias):
    taps, pads = "DHW"[-len(case["kernel"]) :], [(p, p) for p in case["padding"]]
    names = (f"N{taps}C", f"{taps}IO", f"N{taps}C")
    return (
        lax.conv_general_dilated(x, kernel, case["stride"], pads, None, case["dilation"], names, case["groups"]) + bias
    )


def conv(case, inputs, *, use_tenon=False):
    """The layer and all its gradients."""
    function = functools.partial(_lax_conv, case)
    if use_tenon:
        function = functools.partial(tenon.jax.conv, channels_last=True, lax_kernel=True, **cases.geometry(case))

    def step(dy, *leaves):
        y, backward = jax.vjp(function, *leaves)
        return y, *backward(dy)

    kernel = np.ascontiguousarray(np.moveaxis(inputs["weight"], (0, 1), (-1, -2)))
    yield _jitted(step, data.physical(inputs["dy"], "cl"), data.physical(inputs["x"], "cl"), kernel, inputs["bias"])


def _scan_cell(x, cell, h, c, reverse):
    """One product for the inputs of all steps, and a scan for the rest."""
    weight_ih, weight_hh, bias, weight_hr = cell

    def step(state, gates):
        i, f, g, o = jnp.split(gates + state[0] @ weight_hh, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        h = h if weight_hr is None else h @ weight_hr
        return (h, c), h

    (h, c), y = lax.scan(step, (h, c), x @ weight_ih + bias, reverse=reverse)
    return y, h, c


def _scan_lstm(directions, x, cells, state):
    results = []
    for first in range(0, len(cells), directions):
        own = range(first, first + directions)
        results += [_scan_cell(x, cells[i], state[0][i], state[1][i], i > first) for i in own]
        x = jnp.concatenate([results[i][0] for i in own], -1)
    return x, [jnp.stack([result[i] for result in results]) for i in (1, 2)]


def lstm(case, inputs, *, use_tenon=False):
    """lax.scan gets its matrices as (in, out), as Flax keeps them."""
    if use_tenon:
        function = functools.partial(tenon.jax.lstm, bidirectional=case["directions"] == 2)
        cells = [list(cell.values()) for cell in inputs["cells"]]
    else:
        function, cells = functools.partial(_scan_lstm, case["directions"]), []
        for cell in inputs["cells"]:
            turned = {name: np.ascontiguousarray(weight.T) for name, weight in cell.items()}
            bias = cell["bias_ih"] + cell["bias_hh"]
            cells.append((turned["weight_ih"], turned["weight_hh"], bias, turned.get("weight_hr")))
    run = _jitted(function, inputs["x"], cells, (inputs["h0"], inputs["c0"]))
    yield lambda: jax.tree.leaves(run())


def flax_unet(case, inputs, *, use_tenon=False):
    """The manual's example, unchanged under `enable()`. Of the gradients, those of the kernels are checked."""
    model = runpy.run_path(Path(__file__).parents[3] / "docs/examples/flax_unet.py")["UNet"]()
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs["x"])
    parameters = jax.tree.map(lambda s: data.noise(s.shape, scale=(6 * s.shape[-1] / s.size) ** 0.5), shapes)
    if use_tenon:
        tenon.jax.enable()
    gradient = jax.grad(lambda *arguments: jnp.mean(model.apply(*arguments) ** 2))
    run = _jitted(gradient if case["train"] else model.apply, parameters, inputs["x"])
    yield lambda: [leaf for leaf in jax.tree.leaves(run()) if leaf.ndim > 1]
