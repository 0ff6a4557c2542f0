"""Whole regions in the operator `graph`: their results, and where they begin and end."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx.helper import make_node

import tenon
from onnx_models import (
    assert_close,
    floats,
    from_graph,
    make_model,
    session_options,
    stock_session,
    tenon_only_session,
    tenon_session,
    value_info,
)
from random_graphs import random_graph

RELEASE = tuple(int(part) for part in ort.__version__.split(".")[:2])


@pytest.fixture(autouse=True, scope="module")
def serial_oracle():
    """On such small tensors PyTorch's threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def rng():
    tenon.reset_stats()
    return np.random.default_rng(0)


def run_as_stock(model, feeds, tolerance=1e-5, options=None):
    """Returns the calls that Tenon ran."""
    tenon.reset_stats()
    assert_close(tenon_session(model, options).run(None, feeds), stock_session(model).run(None, feeds), tolerance)
    return tenon.stats()


def conv(x, y, w="w", **attributes):
    return make_node("Conv", [x, w], [y], **{"pads": [1, 1], **attributes})


def signal_model(rng, nodes, outputs=("y",), shapes="dynamic", **constants):
    """x has 8 channels of 20 cells, and w keeps those."""
    feeds = {"x": floats(rng, 2, 8, 20)}
    constants = {"w": floats(rng, 8, 8, 3) / 3} | {name: np.asarray(value) for name, value in constants.items()}
    return make_model(nodes, feeds, constants, outputs, shapes), feeds


# ---- Results ----


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    graph = random_graph(seed)
    model = from_graph(graph)
    stock, sessions = stock_session(model), [tenon_session(model, fuse=fuse) for fuse in (1, 0)]
    tenon.reset_stats()
    for x in graph.example(1, 8), graph.example(2, 12):
        exact = graph.in_f64(x)
        errors = [np.abs(y - z).max() for y, z in zip(stock.run(None, {"x": x}), exact, strict=True)]
        for session in sessions:
            for y, z, error in zip(session.run(None, {"x": x}), exact, errors, strict=True):
                np.testing.assert_allclose(y, z, rtol=0, atol=max(1e-4 * np.abs(z).max(), 4 * error))
    assert 1 <= tenon.stats()["graph"] / 4 <= 1 + sum(node.op == "Softmax" for node in graph.nodes)


@pytest.mark.parametrize("seed", range(100, 112))
def test_any_pool_and_any_callers_give_the_same_bits(seed):
    graph = random_graph(seed)
    feeds = [{"x": graph.example(batch, size)} for batch, size in [(1, 8), (2, 16), (3, 12)] * 2]
    results = []
    for threads, callers in [(1, 1), (3, 4)]:
        options = session_options()
        options.intra_op_num_threads = threads
        session = tenon_session(from_graph(graph), options)
        with ThreadPoolExecutor(callers) as pool:
            results.append([y for ys in pool.map(session.run, [None] * len(feeds), feeds) for y in ys])
    assert_close(*results, tolerance=0 if all(node.op != "Softmax" for node in graph.nodes) else 1e-5)


@pytest.mark.parametrize("seed", range(112, 132))
def test_a_nan_goes_where_the_plain_nodes_put_it(seed):
    graph = random_graph(seed, steps=4)
    x = graph.example(2, 12)
    x[(1, 0, *[5] * graph.rank)] = np.nan
    for y, z in zip(tenon_session(from_graph(graph)).run(None, {"x": x}), graph.in_f64(x), strict=True):
        np.testing.assert_array_equal(np.isnan(y), np.isnan(z))


@pytest.mark.parametrize("seed", range(132, 144))
def test_an_empty_batch(seed):
    graph = random_graph(seed)
    if any(node.op == "Reshape" for node in graph.nodes):  # Its -1 has no value then.
        graph = random_graph(seed, steps=0)
    results = tenon_session(from_graph(graph)).run(None, {"x": graph.example(0)})
    assert [y.shape for y in results] == [(0, *z.shape[1:]) for z in graph.in_f64(graph.example(1))]


def run_strictly(nodes, x, **constants):
    (y,) = tenon_only_session(make_model(nodes, {"x": x}, constants, ["y"])).run(None, {"x": x})
    return y


def test_groups_do_not_mix():
    x, w = np.float32([0, 0, 0, 1]).reshape(1, 4, 1, 1), np.ones((16, 2, 1, 1), np.float32)
    assert run_strictly([conv("x", "y", pads=[0] * 4, group=2)], x, w=w).ravel().tolist() == [0] * 8 + [1] * 8


def test_same_padding_with_a_dilation_and_an_even_kernel(rng):
    x, w = floats(rng, 1, 2, 22, 27), floats(rng, 3, 2, 3, 2)
    y = run_strictly([conv("x", "y", pads=None, auto_pad="SAME_UPPER", dilations=[2, 3])], x, w=w)
    explicit = make_model([conv("x", "y", pads=[2, 1, 2, 2], dilations=[2, 3])], {"x": x}, {"w": w}, ["y"])
    assert y.shape == (1, 3, 22, 27)
    assert_close([y], stock_session(explicit).run(None, {"x": x}))


def test_a_full_size_constant_is_added_to_a_grouped_layer(rng):
    feeds, constants = {"x": floats(rng, 1, 136, 28, 28)}, {"w": floats(rng, 136, 34, 1, 1)}
    nodes = [conv("x", "c", pads=[0] * 4, group=4), make_node("Add", ["c", "full"], ["y"])]
    model = make_model(nodes, feeds, constants | {"full": floats(rng, 1, 136, 28, 28)}, ["y"])
    assert run_as_stock(model, feeds) == {"graph": 1}


def test_a_residual_is_not_summed_over_live_data(rng):
    nodes = [conv("x", "a"), conv("a", "c"), make_node("Add", ["c", "a"], ["s"]), make_node("Mul", ["s", "a"], ["y"])]
    nodes += [conv("x", "d", dilations=[1]), make_node("Add", ["d", "x"], ["z"])]
    model, feeds = signal_model(rng, nodes, ["y", "a", "z"])
    before = feeds["x"].copy()
    assert run_as_stock(model, feeds) == {"graph": 1}
    np.testing.assert_array_equal(feeds["x"], before)


def test_a_promotion_to_f64_stays(rng):
    nodes = [
        conv("x", "c"),
        make_node("Cast", ["c"], ["d"], to=onnx.TensorProto.DOUBLE),
        make_node("Add", ["d", "far"], ["y"]),
    ]
    assert run_as_stock(*signal_model(rng, nodes, far=1e9), tolerance=1e-14) == {"graph": 1}


def test_a_folded_batch_norm_scales_the_bias(rng):
    """Without the stock optimizer, which would fold it first."""
    nodes = [make_node("Conv", ["x", "w", "b"], ["c"], group=8), make_node("BatchNormalization", list("csbbv"), ["y"])]
    vectors = {"b": floats(rng, 8), "s": floats(rng, 8), "v": floats(rng, 8) + 2}
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert run_as_stock(*signal_model(rng, nodes, w=floats(rng, 8, 1, 3), **vectors), options=options) == {"graph": 1}


def test_a_negative_pad_crops(rng):
    x, w = floats(rng, 1, 2, 10, 10), floats(rng, 3, 2, 3, 3)
    nodes = [make_node("Pad", ["x", "pads"], ["p"]), conv("p", "y", pads=[0] * 4)]
    y = run_strictly(nodes, x, w=w, pads=np.int64([0, 0, -1, -1] * 2))
    assert y.shape == (1, 3, 6, 6)
    assert_close([y], [run_strictly([conv("x", "y", pads=[0] * 4)], x[..., 1:-1, 1:-1].copy(), w=w)])


def test_a_mask_is_counted_exactly(rng):
    mask = (rng.random((1, 16, 40, 40)) < 0.02).astype(np.float32)
    model = make_model([conv("x", "y", pads=[1] * 4)], {"x": mask}, {"w": np.ones((16, 16, 3, 3), np.float32)}, ["y"])
    assert run_as_stock(model, {"x": mask}, tolerance=0) == {"graph": 1}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("inputs", [["wi", "wh"], ["wi", "wh", "b", "", "h0", "h0", "p"]])
def test_an_lstm_between_convolutions(rng, direction, inputs):
    sides = 2 if direction == "bidirectional" else 1
    nodes = [
        conv("x", "c"),
        make_node("Transpose", ["c"], ["steps"], perm=[2, 0, 1]),
        make_node("LSTM", ["steps", *inputs], ["all", "", "cell"], hidden_size=8 // sides, direction=direction),
        make_node("Transpose", ["all"], ["late"], perm=[2, 1, 3, 0]),
        make_node("Reshape", ["late", "shape"], ["r"]),
        conv("r", "y"),
    ]
    hidden = 8 // sides
    shapes = {
        "wi": (4 * hidden, 8),
        "wh": (4 * hidden, hidden),
        "b": (8 * hidden,),
        "h0": (2, hidden),
        "p": (3 * hidden,),
    }
    weights = {name: floats(rng, sides, *shapes[name]) for name in inputs if name}
    assert run_as_stock(*signal_model(rng, nodes, ["y", "cell"], shape=[2, 8, -1], **weights)) == {"graph": 1}


# ---- 16-bit models ----


def pooling_model(rng, between):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        conv("x", "a", pads=[1] * 4),
        make_node(between, ["a"], ["b"]),
        make_node("MaxPool", ["b"], ["pooled", "indices"], **window),
        conv("pooled", "c", pads=[1] * 4),
        make_node("MaxUnpool", ["c", "indices"], ["y"], **window),
    ]
    feeds = {"x": floats(rng, 2, 16, 48, 48).astype(np.float16)}
    return make_model(nodes, feeds, {"w": (floats(rng, 16, 16, 3, 3) / 8).astype(np.float16)}, ["y"]), feeds


def test_f16_stays_in_f32_between_nodes(rng):
    assert run_as_stock(*pooling_model(rng, "Tanh"), tolerance=1e-3) == {"graph": 1}


def test_f16_is_left_where_a_stock_node_would_get_it_rounded(rng):
    assert run_as_stock(*pooling_model(rng, "Softsign"), tolerance=0) == {}
    assert "would round" in tenon.report()


def test_bf16_is_taken_anywhere_since_the_stock_provider_cannot_convolve_it(rng):
    def cast(x, y, to=onnx.TensorProto.BFLOAT16):
        return make_node("Cast", [x], [y], to=to)

    nodes = [cast("x", "h"), cast("w", "k"), make_node("ConvTranspose", ["h", "k"], ["c"])]
    nodes += [make_node("Flatten", ["c"], ["f"]), cast("f", "y", onnx.TensorProto.FLOAT)]
    model, feeds = signal_model(rng, nodes)
    in_f32 = [make_node("ConvTranspose", ["x", "w"], ["c"]), make_node("Flatten", ["c"], ["y"])]
    (w,) = map(onnx.numpy_helper.to_array, model.graph.initializer)
    expected = stock_session(signal_model(rng, in_f32, w=w)[0]).run(None, feeds)
    assert_close(tenon_session(model).run(None, feeds), expected, tolerance=1e-2)


# ---- Where regions begin and end ----


def test_a_stock_node_on_a_path_between_layers_parts_them(rng):
    nodes = [conv("x", "a"), make_node("Softsign", ["a"], ["b"]), conv("b", "c"), make_node("Add", ["c", "a"], ["y"])]
    assert run_as_stock(*signal_model(rng, nodes)) == {"graph": 2}
    assert "Tenon runs 3 of 4 nodes" in tenon.report()
    assert "Softsign" in tenon.report()


def test_light_nodes_alone_stay_with_the_host(rng):
    assert (
        run_as_stock(*signal_model(rng, [make_node("Relu", ["x"], ["a"]), make_node("Add", ["a", "x"], ["y"])])) == {}
    )


def test_a_tiny_region_of_fixed_shape_stays_with_the_host(rng):
    assert run_as_stock(*signal_model(rng, [conv("x", "a"), make_node("Relu", ["a"], ["y"])], shapes="static")) == {}
    assert "so small" in tenon.report()


@pytest.mark.parametrize(
    ("channels", "activation", "taken"), [(1, "Relu", False), (1, "Gelu", True), (8, "Relu", True)]
)
def test_separable_layers_that_the_host_fuses_stay_with_it(rng, channels, activation, taken):
    nodes = [conv("x", "a", pads=[1] * 4, group=8 // channels), make_node(activation, ["a"], ["b"])]
    nodes += [conv("b", "y", "v", pads=[0] * 4)]
    feeds, weights = (
        {"x": floats(rng, 1, 8, 12, 12)},
        {"w": floats(rng, 8, channels, 3, 3), "v": floats(rng, 8, 8, 1, 1)},
    )
    assert run_as_stock(make_model(nodes, feeds, weights, ["y"]), feeds) == ({"graph": 1} if taken else {})


def test_padding_from_shape_arithmetic_stays_inside(rng):
    """As a codec pads to a whole number of frames, in floats."""
    nodes = [
        conv("x", "a"),
        make_node("Shape", ["a"], ["length"], start=2),
        make_node("Cast", ["length"], ["real"], to=onnx.TensorProto.FLOAT),
        make_node("Mul", ["real", "tenth"], ["frames"]),
        make_node("Ceil", ["frames"], ["whole"]),
        make_node("Cast", ["whole"], ["count"], to=onnx.TensorProto.INT64),
        make_node("Mul", ["count", "ten"], ["padded"]),
        make_node("Sub", ["padded", "length"], ["missing"]),
        make_node("Div", ["missing", "two"], ["half"]),
        make_node("Concat", ["zeros", "half", "zeros", "missing"], ["pads"], axis=0),
        make_node("Pad", ["a", "pads"], ["p"], mode="reflect"),
        conv("p", "y"),
    ]
    model, _ = signal_model(rng, nodes, ["y", "count"], tenth=np.float32(0.1), ten=10, two=2, zeros=[0, 0])
    for length in (20, 23, 29):
        assert run_as_stock(model, {"x": floats(rng, 1, 8, length)}, tolerance=2e-6) == {"graph": 1}


def test_sizes_that_the_host_computes_or_is_fed(rng):
    nodes = [
        conv("x", "a"),
        make_node("Abs", ["end"], ["e"]),
        make_node("Slice", ["a", "start", "e", "axis"], ["s"]),
        conv("s", "y"),
    ]
    model, feeds = signal_model(rng, nodes, start=[1], axis=[2])
    model.graph.input.append(value_info("end", np.int64([0]), "static"))
    session, stock = tenon_session(model), stock_session(model)
    for end in (5, -17, 2**62, 5):
        feeds["end"] = np.int64([end])
        assert_close(session.run(None, feeds), stock.run(None, feeds))
    assert tenon.stats() == {"graph": 4}


def test_the_largest_integer_leaves_a_region_whole(rng):
    nodes = [
        conv("x", "a"),
        make_node("Shape", ["a"], ["front"], end=2),
        make_node("Concat", ["front", "largest"], ["ends"], axis=0),
        make_node("Slice", ["a", "starts", "ends"], ["s"]),
        conv("s", "y"),
    ]
    model, feeds = signal_model(rng, nodes, ["y", "ends"], largest=[2**63 - 1], starts=[0, 0, 2])
    assert tenon_session(model).run(["ends"], feeds)[0].tolist() == [2, 8, 2**63 - 1]
    assert tenon.stats() == {"graph": 1}


def test_a_resize_whose_sizes_turn_out_to_change_the_channels(rng):
    nodes = [conv("x", "a"), make_node("Resize", ["a", "", "", "sizes"], ["y"])]
    model, feeds = signal_model(rng, nodes)
    model.graph.input.append(value_info("sizes", np.int64([0] * 3), "static"))
    assert run_as_stock(model, feeds | {"sizes": np.int64([2, 16, 30])}) == {"graph": 1}


def test_inputs_of_unknown_rank(rng):
    nodes = [make_node("Tanh", ["x"], ["t"]), conv("t", "a"), make_node("Transpose", ["a"], ["y"], perm=[0, 2, 1])]
    assert run_as_stock(*signal_model(rng, nodes, shapes="unranked")) == {"graph": 1}
    assert "Tenon runs 3 of 3 nodes" in tenon.report()


@pytest.mark.parametrize("has_default", [False, True])
def test_fed_weights_are_never_stale(rng, has_default):
    nodes = [conv("x", "a", "v"), make_node("Relu", ["a"], ["b"]), conv("b", "y")]
    v, x = floats(rng, 8, 8, 3), floats(rng, 2, 8, 4000)
    model, _ = signal_model(rng, nodes, **{"v": v} if has_default else {})
    model.graph.input.append(value_info("v", v, "static"))
    session, stock = tenon_session(model), stock_session(model)
    for feeds in [{"x": x, "v": v}] * 3 + [{"x": x}] * has_default:
        v[3, 2, 1] += 1
        assert_close(session.run(None, feeds), stock.run(None, feeds))
    assert tenon.stats() == {"graph": 3 + has_default}


def test_regions_around_and_inside_branches_and_loops(rng):
    def graph(nodes, inputs, outputs):
        return onnx.helper.make_graph(nodes, outputs[-1].name, inputs, outputs)

    def tensor(name):
        return value_info(name, np.zeros((2, 8, 20), np.float32))

    def branch(activation):
        return graph([conv("a", "c"), make_node(activation, ["c"], ["b"])], [], [tensor("b")])

    step, more = value_info("step", np.array(0), "static"), value_info("more", np.array(True), "static")
    body = [conv("state", "d"), make_node("Add", ["d", "a"], ["next"]), make_node("Identity", ["more"], ["again"])]
    body = graph(body, [step, more, tensor("state")], [value_info("again", np.array(True), "static"), tensor("next")])
    nodes = [
        conv("x", "a"),
        make_node("If", ["flag"], ["chosen"], then_branch=branch("Relu"), else_branch=branch("Tanh")),
        make_node("Loop", ["turns", "", "chosen"], ["last"], body=body),
        conv("last", "y"),
    ]
    model, feeds = signal_model(rng, nodes, turns=3)
    model.graph.input.append(value_info("flag", np.array(True), "static"))
    for flag in (True, False):
        assert run_as_stock(model, feeds | {"flag": np.array(flag)}) == {"graph": 2 if RELEASE == (1, 24) else 6}


def test_a_model_with_functions(rng):
    opsets = [onnx.helper.make_opsetid("", 22)]
    block = onnx.helper.make_function("local", "Block", ["i", "k"], ["o"], [conv("i", "o", "k")], opsets)
    model, feeds = signal_model(rng, [conv("x", "a"), make_node("Block", ["a", "w"], ["y"], domain="local")])
    model.functions.append(block)
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert run_as_stock(model, feeds) == {"graph": 1}


def test_more_weights_than_one_call_takes(rng):
    count = 2100
    nodes = [conv("x", "a0")] + [make_node("Add", [f"a{i}", f"b{i}"], [f"a{i + 1}"]) for i in range(count)]
    biases = {f"b{i}": floats(rng, 1, 20) for i in range(count)}
    assert run_as_stock(*signal_model(rng, [*nodes, conv(f"a{count}", "y")], **biases)) == {"graph": 2}


def test_an_optimized_model_can_be_saved(rng, tmp_path):
    model, feeds = signal_model(rng, [conv("x", "a"), make_node("ConvTranspose", ["a", "w"], ["y"])])
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    assert run_as_stock(model, feeds, options=options) == {"conv_transpose": 1}
    assert "save an optimized model" in tenon.report()
    assert run_as_stock(onnx.load(tmp_path / "saved.onnx"), feeds) == {"graph": 1}


def test_a_quantized_model_stays_with_the_host(rng):
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "middle"], ["xq"]),
        make_node("DequantizeLinear", ["xq", "scale", "middle"], ["xd"]),
        make_node("DequantizeLinear", ["wq", "scale"], ["wd"]),
        conv("xd", "c", "wd"),
        make_node("QuantizeLinear", ["c", "scale", "middle"], ["cq"]),
        make_node("DequantizeLinear", ["cq", "scale", "middle"], ["y"]),
    ]
    constants = {"scale": np.float32(0.02), "middle": np.uint8(128), "wq": rng.integers(-9, 9, (8, 8, 3), np.int8)}
    assert run_as_stock(*signal_model(rng, nodes, **constants), tolerance=0) == {}
    assert "quantized" in tenon.report()


@pytest.mark.parametrize(
    "wrong",
    [
        make_node("Conv", ["a", "w"], ["y"], group=3),
        make_node("Reshape", ["a", "odd"], ["y"]),
        make_node("Pad", ["a", "none"], ["y"], mode="edge)\noutput(v0"),
    ],
    ids=lambda node: node.op_type,
)
def test_a_wrong_node_gets_the_hosts_error(rng, wrong):
    model, feeds = signal_model(rng, [conv("x", "a"), wrong], shapes="static", odd=[7, -1], none=[0, 0, 1] * 2)
    messages = []
    for make_session in stock_session, tenon_session:
        with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
            make_session(model).run(None, feeds)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_bad_input_names_its_cause_and_the_session_lives(rng):
    model, feeds = signal_model(rng, [conv("x", "a"), make_node("Relu", ["a"], ["y"])])
    session = tenon_session(model)
    with pytest.raises(Exception, match=r"conv.* 7\b"):
        session.run(None, {"x": floats(rng, 1, 7, 20)})
    assert_close(session.run(None, feeds), stock_session(model).run(None, feeds))
