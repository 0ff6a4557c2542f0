"""The provider's life in a session: what it claims, weights, threads and errors."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import tenon
from onnx_models import (
    assert_as_stock,
    assert_close,
    calls,
    floats,
    make_model,
    one_node,
    session_options,
    stock_session,
    tenon_only_session,
    tenon_session,
    value_info,
)

STOCK, TENON = "CPUExecutionProvider", "TenonExecutionProvider"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def upsampler(rng, constant=("w", "b"), dtype=np.float32):
    inputs = {"x": floats(rng, 2, 24, 9, 11), "w": floats(rng, 24, 20, 4, 4), "b": floats(rng, 20)}
    inputs = {name: array.astype(dtype) for name, array in inputs.items()}
    return one_node("ConvTranspose", inputs, "y", constant, strides=[2, 2], auto_pad="SAME_UPPER")


def lstm_inputs(rng):
    return {"x": floats(rng, 5, 2, 6), "w": floats(rng, 1, 32, 6), "r": floats(rng, 1, 32, 8)}


def test_one_line_with_default_options(rng, capfd):
    model, feeds = upsampler(rng)
    before = calls("conv_transpose")
    session = ort.InferenceSession(model.SerializeToString(), providers=tenon.onnxruntime.providers())
    assert session.get_providers() == ["TenonExecutionProvider", "CPUExecutionProvider"]
    assert_close(session.run(None, feeds), stock_session(model).run(None, feeds))
    assert calls("conv_transpose") == before + 1
    assert capfd.readouterr() == ("", "")


def test_options_serve_several_sessions_and_providers_can_change(rng):
    model, feeds = upsampler(rng)
    options = session_options()
    tenon_session(model, options)
    session = tenon_session(model, options)
    before = calls("conv_transpose")
    session.run(None, feeds)
    assert calls("conv_transpose") == before + 1
    session = stock_session(model)
    session.set_providers(tenon.onnxruntime.providers())
    session.run(None, feeds)
    assert calls("conv_transpose") == before + 2


def runs_in_tenon(rng, *args, **keywords):
    model, feeds = upsampler(rng)
    session, before = ort.InferenceSession(model.SerializeToString(), *args, **keywords), calls("conv_transpose")
    session.run(None, feeds)
    return calls("conv_transpose") > before, session.get_providers()


def test_tenon_gets_its_nodes_wherever_it_is_listed(rng):
    assert runs_in_tenon(rng, providers=[STOCK, TENON]) == (True, [TENON, STOCK])
    if TENON in ort.get_available_providers():  # Not in release 1.24
        assert runs_in_tenon(rng, providers=ort.get_available_providers())[0]


def test_enable_reaches_every_later_session(rng):
    spellings = [{}, {"providers": []}, {"providers": (STOCK,)}, {"sess_options": session_options()}]
    spellings += [{"providers": [(STOCK, {})]}, {"providers": [STOCK], "provider_options": [{}]}]
    tenon.onnxruntime.enable()
    try:
        assert tenon.onnxruntime.is_enabled()
        for keywords in spellings:
            assert runs_in_tenon(rng, **keywords) == (True, [TENON, STOCK])
        if "AzureExecutionProvider" in ort.get_available_providers():  # It stands for a GPU's.
            listed = ["AzureExecutionProvider", STOCK]
            assert runs_in_tenon(rng, providers=listed) == (True, [listed[0], TENON, STOCK])
    finally:
        tenon.onnxruntime.disable()
    assert runs_in_tenon(rng) == (False, [STOCK])


@pytest.mark.parametrize(
    ("settings", "message"), [({"bogus": 1}, "no option 'bogus'"), ({"fuse": "no"}, "fuse is 'no'")]
)
def test_a_wrong_option_is_named(rng, settings, message):
    with pytest.raises(InvalidArgument, match=message):
        ort.InferenceSession(upsampler(rng)[0].SerializeToString(), providers=[(TENON, settings), STOCK])


def test_reasons_outlast_a_reset_for_as_long_as_their_session(rng):
    model, _ = one_node("LSTM", lstm_inputs(rng), hidden_size=8, input_forget=1)
    session = tenon_session(model)
    tenon.reset_stats()
    assert "input_forget" in tenon.report()
    assert "Tenon runs 0 of 1 nodes" in tenon.report()
    del session
    assert "input_forget" in tenon.report()
    tenon.reset_stats()
    assert "input_forget" not in tenon.report()


def test_encoder_and_decoder(rng):
    """Odd sizes: the unpool is told its shape by the graph."""
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        onnx.helper.make_node("Conv", ["x", "w"], ["features"], pads=[1, 1, 1, 1]),
        onnx.helper.make_node("Shape", ["features"], ["shape"]),
        onnx.helper.make_node("MaxPool", ["features"], ["pooled", "indices"], **window),
        onnx.helper.make_node("Relu", ["pooled"], ["active"]),
        onnx.helper.make_node("MaxUnpool", ["active", "indices", "shape"], ["unpooled"], **window),
        onnx.helper.make_node("ConvTranspose", ["unpooled", "w"], ["y"], pads=[1, 1, 1, 1]),
    ]
    feeds = {"x": floats(rng, 2, 3, 45, 45)}
    model = make_model(nodes, feeds, {"w": floats(rng, 16, 3, 3, 3)}, ["y"])
    tenon.reset_stats()
    assert_close(tenon_session(model).run(None, feeds), stock_session(model).run(None, feeds))
    assert tenon.stats() == {"graph": 1}


def test_weights_from_outside_a_branch(rng):
    inputs = lstm_inputs(rng)
    feeds = {"x": inputs.pop("x"), "flag": np.array(True)}

    def branch(direction):
        node = onnx.helper.make_node("LSTM", ["x", "w", "r"], [direction], hidden_size=8, direction=direction)
        return onnx.helper.make_graph([node], direction, [], [value_info(direction, feeds["x"], "unranked")])

    choice = onnx.helper.make_node("If", ["flag"], ["y"], then_branch=branch("forward"), else_branch=branch("reverse"))
    model = make_model([choice], feeds, inputs, ["y"])
    session, stock, before = tenon_session(model), stock_session(model), calls("lstm")
    for flag in (True, False, True):
        feeds["flag"] = np.array(flag)
        assert_close(session.run(None, feeds), stock.run(None, feeds))
    assert calls("lstm") == before + 3


def test_shapes_change_between_runs(rng):
    model, _ = upsampler(rng)
    session, stock = tenon_only_session(model), stock_session(model)
    for batch, height, width in [(1, 1, 1), (3, 17, 4), (1, 40, 33), (3, 17, 4)]:
        feeds = {"x": floats(rng, batch, 24, height, width)}
        assert_close(session.run(None, feeds), stock.run(None, feeds))
    assert session.run(None, {"x": floats(rng, 0, 24, 5, 5)})[0].shape == (0, 20, 10, 10)


def test_a_fed_weight_is_never_stale(rng):
    model, feeds = upsampler(rng, constant=())
    session, stock = tenon_only_session(model), stock_session(model)
    for _ in range(3):
        assert_close(session.run(None, feeds), stock.run(None, feeds))
        feeds["w"][5, 3, 1, 2] += 10


def test_an_initializer_that_is_also_an_input_can_be_overridden(rng):
    model, feeds = upsampler(rng)
    other = floats(rng, 24, 20, 4, 4)
    model.graph.input.append(value_info("w", other, "static"))
    session, stock = tenon_only_session(model), stock_session(model)
    for given in (feeds, feeds | {"w": other}, feeds):
        assert_close(session.run(None, given), stock.run(None, given))


def test_without_prepacking(rng):
    model, feeds = upsampler(rng)
    assert_close(
        tenon_only_session(model, disable_prepacking="1").run(None, feeds), stock_session(model).run(None, feeds)
    )


def test_half_precision(rng):
    halves = {name: array.astype(np.float16) for name, array in lstm_inputs(rng).items()}
    assert_as_stock(*upsampler(rng, dtype=np.float16), tolerance=2e-3)
    assert_as_stock(*one_node("LSTM", halves, "yhc", ["w", "r"], hidden_size=8), tolerance=4e-3)
    assert_as_stock(*one_node("MaxPool", {"x": halves["w"]}, "yi", kernel_shape=[2]), tolerance=0)


def test_concurrent_first_runs_and_any_pool_give_the_same_bits(rng):
    model, _ = upsampler(rng)
    feeds = [{"x": floats(rng, 1, 24, 20 + n, 30)} for n in range(8)] * 3
    results = []
    for threads, callers in [(1, 1), (2, 8), (5, 8)]:
        options = session_options()
        options.intra_op_num_threads = threads
        session = tenon_session(model, options)
        with ThreadPoolExecutor(callers) as pool:
            results.append([y for (y,) in pool.map(session.run, [None] * len(feeds), feeds)])
    assert_close(results[1], results[0], tolerance=0)
    assert_close(results[2], results[0], tolerance=0)


def test_sessions_free_their_weights(rng):
    def resident_bytes():
        gc.collect()
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) * 4096

    inputs = {"x": floats(rng, 1, 512, 8), "w": floats(rng, 512, 256, 8)}
    model, feeds = one_node("ConvTranspose", inputs, "y", ["w"], strides=[4])
    sizes = []
    for _ in range(20):
        tenon_only_session(model)
        tenon_only_session(model).run(None, feeds)
        sizes.append(resident_bytes())
    assert sizes[-1] - sizes[4] < 10 * inputs["w"].nbytes


def test_an_optimized_model_can_be_saved(rng, tmp_path):
    model, feeds = upsampler(rng)
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    results = tenon_session(model, options).run(None, feeds)
    assert_close(results, stock_session(onnx.load(tmp_path / "saved.onnx")).run(None, feeds))


@pytest.mark.parametrize(
    ("op", "outputs", "attributes", "reason"),
    [
        ("LSTM", "y", {"input_forget": 1}, "input_forget"),
        ("LSTM", "y", {"activations": ["Sigmoid", "Relu", "Tanh"]}, "Relu"),
        ("LSTM", "y", {"activation_alpha": [0.5]}, "activation_alpha"),
        ("MaxPool", "y", {}, "without Indices"),
        ("MaxPool", "yi", {"storage_order": 1}, "storage_order"),
        ("MaxPool", "yi", {"auto_pad": "SAME_UPPER", "dilations": [2]}, "SAME padding"),
        ("MaxPool", "yi", {"auto_pad": "SAME_LOWER", "strides": [5]}, "SAME padding"),
    ],
)
def test_a_declined_node_runs_stock_and_is_reported(rng, op, outputs, attributes, reason):
    inputs = lstm_inputs(rng) if op == "LSTM" else {"x": floats(rng, 2, 3, 11)}
    size = {"hidden_size": 8} if op == "LSTM" else {"kernel_shape": [2]}
    model, feeds = one_node(op, inputs, outputs, **size, **attributes)
    tenon.reset_stats()
    assert_close(tenon_session(model).run(None, feeds), stock_session(model).run(None, feeds), tolerance=0)
    assert not any(tenon.stats().values())
    assert reason in tenon.report()


@pytest.mark.parametrize(
    ("shapes", "length", "attributes", "taken"),
    [
        ("static", 4, {}, False),
        ("static", 4000, {}, True),
        ("dynamic", 4, {}, True),
        ("static", 4, {"auto_pad": "SAME_UPPER"}, True),
        ("static", 4, {"output_padding": [2]}, True),
    ],
)
def test_only_a_node_known_to_be_tiny_is_left_for_its_size(rng, shapes, length, attributes, taken):
    inputs = {"x": floats(rng, 1, 8, length), "w": floats(rng, 8, 4, 4)}
    model, feeds = one_node("ConvTranspose", inputs, constant=["w"], shapes=shapes, strides=[2], **attributes)
    tenon.reset_stats()
    results = tenon_session(model).run(None, feeds)
    assert (calls("conv_transpose"), "so small" in tenon.report()) == (taken, not taken)
    assert_close(results, tenon_only_session(model).run(None, feeds))


@pytest.mark.parametrize(("layout", "taken"), [(0, False), (1, True)])
def test_a_tiny_lstm_is_left_if_the_stock_provider_can_run_it(rng, layout, taken):
    inputs = {"x": floats(rng, 1, 1, 4), "w": floats(rng, 1, 32, 4), "r": floats(rng, 1, 32, 8)}
    model, feeds = one_node("LSTM", inputs, constant=["w", "r"], shapes="static", hidden_size=8, layout=layout)
    tenon.reset_stats()
    results = tenon_session(model).run(None, feeds)
    assert calls("lstm") == taken
    assert_close(results, tenon_only_session(model).run(None, feeds))


def test_bad_input_names_its_cause_and_the_session_lives(rng):
    model, feeds = upsampler(rng)
    session = tenon_only_session(model)
    with pytest.raises(InvalidArgument, match="weight has 24 input channels but x has 23"):
        session.run(None, {"x": floats(rng, 1, 23, 4, 4)})
    assert_close(session.run(None, feeds), stock_session(model).run(None, feeds))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"i": np.int64([[[0, 4]]])}, "4"),
        ({"i": np.int64([[[-1, 2]]])}, "-1"),
        ({"shape": np.int64([4])}, "output_shape must be a list of 3 sizes"),
        ({"shape": np.int64([1, 2, 4])}, "batch and channels"),
        ({"shape": np.int64([1, 1, 2**62])}, "2\\^48"),
    ],
)
def test_bad_unpool_input(changed, message):
    inputs = {"x": np.float32([[[1, 2]]]), "i": np.int64([[[0, 3]]]), "shape": np.int64([1, 1, 4])}
    model, feeds = one_node("MaxUnpool", inputs, kernel_shape=[2], strides=[2])
    with pytest.raises(InvalidArgument, match=message):
        tenon_only_session(model).run(None, feeds | changed)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"w": np.zeros((2, 32, 6), np.float32)}, "W holds 2 directions"),
        ({"r": np.zeros((1, 28, 7), np.float32)}, "hidden_size is 8 but R has 7"),
        ({"b": np.zeros((1, 65), np.float32)}, "B has 65 columns"),
        ({"lengths": np.int32([5, 6])}, "lengths"),
        ({"x": np.zeros((5, 6), np.float32)}, "X has 2 dimensions"),
    ],
)
def test_bad_lstm_input(rng, changed, message):
    inputs = lstm_inputs(rng) | {"b": floats(rng, 1, 64), "lengths": np.int32([5, 5])}
    model, feeds = one_node("LSTM", inputs, shapes="unranked", hidden_size=8)
    with pytest.raises(InvalidArgument, match=message):
        tenon_only_session(model).run(None, feeds | changed)
