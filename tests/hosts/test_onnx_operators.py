"""Seeded random nodes against the stock provider, and the cases where the two differ on purpose."""

import numpy as np
import onnxruntime as ort
import pytest

from onnx_models import assert_as_stock, assert_close, floats, one_node, stock_session, tenon_only_session

SHAPES = ["static", "dynamic", "unranked"]


def draw(rng, low, high, count):
    return rng.integers(low, np.add(high, 1), count)


def as_lists(**arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def line(*values):
    return np.array(values, np.float32).reshape(1, 1, -1)


@pytest.mark.parametrize("seed", range(120))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, group = seed % 3 + 1, int(rng.choice([1, 1, 2, 5]))
    size, kernel = draw(rng, 3, [40, 11, 5][rank - 1], rank), draw(rng, 1, 5, rank)
    strides, dilations = draw(rng, 1, 4, rank), draw(rng, 1, 2, rank)
    extra = draw(rng, 0, strides - 1, rank)
    batch, c_in, c_out = draw(rng, 1, [3, 20, 20], 3)
    attributes = as_lists(strides=strides, dilations=dilations, output_padding=extra)
    auto_pad = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"][seed % 5]
    if seed % 4 == 0:
        full = (size - 1) * strides + (kernel - 1) * dilations + 1 + extra
        leading = [batch, group * c_out] if seed % 8 else []
        attributes["output_shape"] = [*leading, *(full + draw(rng, -2, strides - 1 - extra, rank))]
    elif auto_pad == "NOTSET":
        attributes["pads"] = draw(rng, 0, 1, 2 * rank).tolist()
    inputs = {
        "x": floats(rng, batch, group * c_in, *size),
        "w": floats(rng, group * c_in, c_out, *kernel),
        "b": floats(rng, group * c_out) if rng.integers(2) else None,
    }
    constant = [["w", "b"], ["w"], ["b"], []][rng.integers(4)]
    # ONNX's shape inference, where it can run, refuses an output_shape with N and C.
    shapes = "unranked" if len(attributes.get("output_shape", [])) > rank else SHAPES[rng.integers(3)]
    if shapes == "unranked" and "w" not in constant:
        attributes["kernel_shape"] = kernel.tolist()
    assert_as_stock(
        *one_node("ConvTranspose", inputs, "y", constant, shapes, group=group, auto_pad=auto_pad, **attributes)
    )


def test_same_padding_absorbs_output_padding():
    inputs = {"x": np.ones((1, 2, 3, 3), np.float32), "w": np.ones((2, 1, 3, 3), np.float32)}
    model, feeds = one_node("ConvTranspose", inputs, strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1])
    assert tenon_only_session(model).run(None, feeds)[0].shape == (1, 1, 6, 6)


def test_output_padding_as_large_as_the_stride():
    inputs = {"x": line(1, 2, 3, 4, 5, 6), "w": line(1, 10), "b": np.float32([0.5])}
    model, feeds = one_node("ConvTranspose", inputs, dilations=[2], output_padding=[1])
    assert_close(tenon_only_session(model).run(None, feeds), [line(1.5, 2.5, 13.5, 24.5, 35.5, 46.5, 50.5, 60.5, 0.5)])


def test_output_shape_far_past_the_taps_holds_the_bias():
    model, feeds = one_node("ConvTranspose", {"x": line(1, 2), "w": line(3), "b": np.float32([1])}, output_shape=[5])
    assert_close(tenon_only_session(model).run(None, feeds), [line(4, 7, 1, 1, 1)])


@pytest.mark.parametrize(("op", "attributes"), [("ConvTranspose", {"strides": [2]}), ("Conv", {"pads": [3, 2]})])
def test_an_empty_signal_gives_the_bias(op, attributes):
    """As the stock provider of 1.32 does. It is not asked, since 1.24 crashes."""
    inputs = {"x": line(), "w": line(1, 2, 3, 4), "b": np.float32([0.5])}
    model, feeds = one_node(op, inputs, constant=["w", "b"], **attributes)
    assert_close(tenon_only_session(model).run(None, feeds), [line(0.5, 0.5)])


@pytest.mark.parametrize("seed", range(60))
def test_max_pool(seed):
    rng = np.random.default_rng(seed)
    rank, auto_pad = seed % 3 + 1, ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"][seed % 5]
    kernel, same = draw(rng, 1, 3, rank), auto_pad.startswith("SAME")
    strides, dilations = draw(rng, 1, kernel if same else 3, rank), draw(rng, 1, 1 if same else 2, rank)
    attributes = as_lists(kernel_shape=kernel, strides=strides, dilations=dilations)
    if auto_pad == "NOTSET":
        attributes["pads"] = draw(rng, 0, np.tile(kernel - 1, 2), 2 * rank).tolist()
    # Few distinct values, so that windows have ties.
    x = rng.integers(0, 9, [2, 3, *draw(rng, 5, [70, 21, 9][rank - 1], rank)]).astype(["f4", "f8"][seed % 4 == 0])
    shapes, ceil_mode = SHAPES[rng.integers(3)], int(rng.integers(2))
    model, feeds = one_node("MaxPool", {"x": x}, "yi", (), shapes, auto_pad=auto_pad, ceil_mode=ceil_mode, **attributes)
    assert_as_stock(model, feeds, tolerance=0)


def test_max_pool_keeps_nan_and_finds_minus_infinity():
    x = line(-np.inf, -np.inf, 1, np.nan, 2, 2)
    model, feeds = one_node("MaxPool", {"x": x}, "yi", kernel_shape=[2], strides=[2])
    y, indices = tenon_only_session(model).run(None, feeds)
    np.testing.assert_array_equal(y, line(-np.inf, np.nan, 2))
    assert indices.ravel().tolist() == [0, 3, 4]


@pytest.mark.parametrize("seed", range(36))
def test_max_unpool(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    pooled, kernel, strides = draw(rng, 3, 9, rank), draw(rng, 1, 3, rank), draw(rng, 1, 3, rank)
    pads = draw(rng, 0, np.tile(kernel // 2, 2), 2 * rank)
    shape = np.array([2, 3, *((pooled - 1) * strides + kernel - pads[:rank] - pads[rank:])])
    sized = seed % 2 == 1
    shape[2:] += draw(rng, 0, sized, rank)
    x = floats(rng, 2, 3, *pooled)
    inputs = {"x": x, "i": rng.integers(0, shape.prod(), x.shape)} | ({"shape": shape} if sized else {})
    attributes = as_lists(kernel_shape=kernel, strides=strides, pads=pads)
    constant = ["shape"] if seed % 4 == 1 else []
    assert_as_stock(*one_node("MaxUnpool", inputs, "y", constant, SHAPES[rng.integers(3)], **attributes), tolerance=0)


def random_lstm(rng):
    direction = ["forward", "reverse", "bidirectional"][rng.integers(3)]
    sides = 2 if direction == "bidirectional" else 1
    steps, batch, width, hidden = draw(rng, 1, [9, 6, 30, 40], 4)

    def maybe(array):
        return array if rng.integers(3) else None

    inputs = {
        "x": floats(rng, steps, batch, width),
        "w": floats(rng, sides, 4 * hidden, width) / 2,
        "r": floats(rng, sides, 4 * hidden, hidden) / 4,
        "b": maybe(floats(rng, sides, 8 * hidden)),
        "lengths": maybe(draw(rng, 0, steps, batch).astype(np.int32)),
        "h0": maybe(floats(rng, sides, batch, hidden)),
        "c0": maybe(floats(rng, sides, batch, hidden)),
        "p": maybe(floats(rng, sides, 3 * hidden)),
    }
    return inputs, {"direction": direction, "hidden_size": int(hidden)}


@pytest.mark.parametrize("seed", range(90))
def test_lstm(seed):
    rng = np.random.default_rng(seed)
    inputs, attributes = random_lstm(rng)
    if seed % 3 == 0:
        attributes["clip"] = 0.7
    if seed % 4 == 0:
        attributes["activations"] = ["Sigmoid", "Tanh", "Tanh"] * len(inputs["w"])
    outputs = [["y", "h", "c"], ["y"], ["", "h"], ["", "", "c"], ["y", "", "c"]][seed % 5]
    constant = [["w", "r", "b", "p"], ["w", "r", "b", "p", "h0"], ["w", "b"], []][rng.integers(4)]
    assert_as_stock(*one_node("LSTM", inputs, outputs, constant, SHAPES[rng.integers(3)], **attributes))


@pytest.mark.parametrize("seed", range(8))
def test_lstm_batch_first(seed):
    """The stock provider has no layout 1, so it runs the transposed problem."""
    inputs, attributes = random_lstm(np.random.default_rng(seed))
    model, feeds = one_node("LSTM", inputs, "yhc", list("wrbp"), **attributes)
    y, h, c = stock_session(model).run(None, feeds)
    inputs |= {name: inputs[name].swapaxes(0, 1).copy() for name in ("x", "h0", "c0") if inputs[name] is not None}
    model, feeds = one_node("LSTM", inputs, "yhc", list("wrbp"), layout=1, **attributes)
    assert_close(
        tenon_only_session(model).run(None, feeds), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)]
    )


# ---- Nodes that run only in a region ----


@pytest.mark.parametrize("seed", range(45))
def test_conv(seed):
    rng = np.random.default_rng(seed)
    rank, group = seed % 3 + 1, int(rng.choice([1, 1, 2, 5]))
    auto_pad = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"][seed % 5]
    kernel, dilations = draw(rng, 1, 4, rank), draw(rng, 1, 1 if auto_pad.startswith("SAME") else 2, rank)
    attributes = as_lists(strides=draw(rng, 1, 3, rank), dilations=dilations)
    if auto_pad == "NOTSET":
        attributes["pads"] = draw(rng, 0, 4, 2 * rank).tolist()
    batch, c_in, c_out = draw(rng, 1, [3, 20, 20], 3)
    inputs = {
        "x": floats(rng, batch, group * c_in, *draw(rng, 7, [40, 14, 9][rank - 1], rank)),
        "w": floats(rng, group * c_out, c_in, *kernel),
        "b": floats(rng, group * c_out) if rng.integers(2) else None,
    }
    constant, shapes = [["w", "b"], ["w"], ["b"], []][rng.integers(4)], SHAPES[rng.integers(3)]
    if shapes == "unranked":  # A node's inputs of unknown rank are taken to have the same one.
        attributes["kernel_shape"], constant = kernel.tolist(), [*constant, "b"]
    assert_as_stock(*one_node("Conv", inputs, "y", constant, shapes, group=group, auto_pad=auto_pad, **attributes))


@pytest.mark.parametrize("seed", range(45))
def test_pool_without_indices(seed):
    rng = np.random.default_rng(seed)
    rank, auto_pad = seed % 3 + 1, ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"][seed % 5]
    kernel, same = draw(rng, 1, 4, rank), auto_pad.startswith("SAME")
    attributes = as_lists(kernel_shape=kernel, strides=draw(rng, 1, kernel if same else 3, rank))
    if auto_pad == "NOTSET":
        attributes["pads"] = draw(rng, 0, np.tile(kernel - 1, 2), 2 * rank).tolist()
    op = "MaxPool" if seed % 4 == 0 else "AveragePool"
    if op == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    x = floats(rng, 2, 3, *draw(rng, 5, [70, 21, 9][rank - 1], rank))
    shapes, ceil_mode = "static" if same else SHAPES[rng.integers(3)], int(rng.integers(2))
    if ort.__version__.startswith("1.24.") and rank == 3 and attributes.get("count_include_pad"):
        pytest.skip("this release miscounts the padding at the end of a 3D window")
    assert_as_stock(*one_node(op, {"x": x}, "y", (), shapes, auto_pad=auto_pad, ceil_mode=ceil_mode, **attributes))


@pytest.mark.parametrize("seed", range(120))
def test_resize(seed):
    """Ratios such as 7 / 21 put coordinates on the very edge between two cells."""
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    x = floats(rng, 1, 2, *draw(rng, 1, [60, 24, 8][rank - 1], rank))
    inputs = {"x": x, "roi": None, "scales": None}
    if rng.integers(2):
        inputs["sizes"] = np.int64([1, 2, *draw(rng, 1, [60, 24, 8][rank - 1], rank)])
    else:
        scales = rng.choice([1 / 3, 0.5, 0.6, 1, 1.1, 1.5, 2, 3], rank)
        inputs["scales"] = np.float32([1, 1, *np.where(scales * x.shape[2:] < 1, 2, scales)])
    choices = {
        "mode": ["nearest", "linear"],
        "coordinate_transformation_mode": ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"],
        "nearest_mode": ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
    }
    attributes = {name: str(rng.choice(words)) for name, words in choices.items()}
    assert_as_stock(*one_node("Resize", inputs, "y", ["scales", "sizes"], **attributes), tolerance=2e-5)


@pytest.mark.parametrize("seed", range(45))
def test_pad_and_slice(seed):
    rng = np.random.default_rng(seed)
    x = floats(rng, *draw(rng, 4, 6, seed % 3 + 2))
    mode = ["constant", "reflect", "edge", "wrap"][seed % 4]
    inputs = {"x": x, "pads": draw(rng, -1 if mode in ("constant", "edge") else 0, 3, 2 * x.ndim)}
    inputs["value"] = np.float32(1.5) if seed % 8 == 0 else None
    assert_as_stock(*one_node("Pad", inputs, "y", ["pads", "value"], mode=mode), tolerance=0)
    bounds = {name: rng.choice([*range(-8, 9), 2**63 - 1, -(2**63)], 2) for name in ("starts", "ends")}
    inputs = {"x": x, **bounds, "axes": np.int64([-1, 0]), "steps": rng.choice([-2, -1, 1, 1, 3], 2)}
    model, feeds = one_node("Slice", inputs, "y", list(inputs)[1:])
    if ((inputs["ends"] == 2**63 - 1) & (inputs["steps"] < 0)).any():
        with pytest.raises(Exception, match="fallback"):
            tenon_only_session(model)
    else:
        assert_as_stock(model, feeds, tolerance=0)
