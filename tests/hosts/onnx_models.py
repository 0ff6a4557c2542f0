"""Small ONNX models, and sessions that show who ran them."""

import numpy as np
import onnx
import onnxruntime as ort

import tenon


def value_info(name, array, shapes="dynamic"):
    shape = {"static": array.shape, "dynamic": [None] * array.ndim, "unranked": None}[shapes]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def make_model(nodes, feeds, constants, outputs, shapes="dynamic"):
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [value_info(name, array, shapes) for name, array in feeds.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10)


def one_node(op, inputs, outputs=("y",), constant=(), shapes="dynamic", **attributes):
    """Returns a model and its feeds. An input of None and an output of "" are left out."""
    names = ["" if array is None else name for name, array in inputs.items()]
    feeds = {name: inputs[name] for name in names if name and name not in constant}
    constants = {name: inputs[name] for name in names if name in constant}
    return make_model(
        [onnx.helper.make_node(op, names, outputs, **attributes)], feeds, constants, outputs, shapes
    ), feeds


def from_graph(graph, shapes="dynamic"):
    """The model of a random_graphs.Graph. Only its channels are fixed, unless `shapes` is "static"."""
    nodes, constants = [], dict(graph.weights)
    for node in graph.nodes:
        names = [item if isinstance(item, str) else "" for item in node.inputs]
        for i, item in enumerate(node.inputs):
            if item is not None and not isinstance(item, str):
                names[i], array = f"{node.outputs[0]}.{i}", np.array(item)
                constants[names[i]] = array.astype(np.float32) if array.dtype.kind == "f" else array
        nodes.append(onnx.helper.make_node(node.op, names, node.outputs, **node.attributes))
    model = make_model(nodes, {"x": graph.example()}, constants, graph.outputs, shapes)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = graph.channels
    return model


def session_options(**config):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Tests share the CPUs.
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def stock_session(model):
    return ort.InferenceSession(model.SerializeToString(), session_options(), providers=["CPUExecutionProvider"])


def tenon_session(model, options=None, **settings):
    providers = [(tenon.onnxruntime.NAME, settings), "CPUExecutionProvider"]
    return ort.InferenceSession(
        model.SerializeToString(), options or session_options(), providers, enable_fallback=False
    )


def tenon_only_session(model, **config):
    """It cannot be made unless Tenon claims every node."""
    options = session_options(disable_cpu_ep_fallback="1", **config)
    return ort.InferenceSession(model.SerializeToString(), options, [tenon.onnxruntime.NAME], enable_fallback=False)


def calls(name):
    return tenon.stats().get(name, 0)


def assert_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def assert_as_stock(model, feeds, tolerance=1e-5):
    assert_close(tenon_only_session(model).run(None, feeds), stock_session(model).run(None, feeds), tolerance)


def floats(rng, *shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)
