"""Cases as ONNX models. Each function returns the model's bytes, its feeds and arrays for its outputs, with
tensors in memory's order; or None if ONNX has no such operator."""

import math

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from bench import cases, data, models
from bench.hosts import declined


def _model(case, nodes, feeds, constants, outputs):
    def info(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    def inner(name):
        return f"{name}_cf" if name in feeds or name in outputs else name

    feeds, outputs = ({name: data.physical(a, case.layout) for name, a in group.items()} for group in (feeds, outputs))
    if case.layout == "cl":
        for node in nodes:
            node.input[:], node.output[:] = map(inner, list(node.input)), map(inner, list(node.output))
        last = len(case["x"]) - 1
        before = [helper.make_node("Transpose", [n], [inner(n)], perm=[0, last, *range(1, last)]) for n in feeds]
        after = [helper.make_node("Transpose", [inner(n)], [n], perm=[0, *range(2, last + 1), 1]) for n in outputs]
        nodes = before + nodes + after
    graph = helper.make_graph(
        nodes,
        case.name,
        [info(*item) for item in feeds.items()],
        [info(*item) for item in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), feeds, outputs


def conv(case, inputs):
    node = helper.make_node(
        "Conv" if case.op == "conv" else "ConvTranspose",
        ["x", "weight", "bias"],
        ["y"],
        kernel_shape=case["kernel"],
        strides=case["stride"],
        pads=case["padding"] * 2,
        output_padding=case.spec.get("output_padding"),
        dilations=case["dilation"],
        group=case["groups"],
    )
    y = data.empty(cases.y_shape(case), np.float32, case.layout)
    return _model(case, [node], {"x": inputs["x"]}, {name: inputs[name] for name in ("weight", "bias")}, {"y": y})


def lstm(case, inputs):
    """Only y is an output, so that the states need no joining."""
    if case["projection"]:
        return None
    directions, hidden = case["directions"], case["hidden"]
    y = data.empty((case["steps"], case["batch"], directions * hidden), np.float32)
    nodes, feeds, constants, x = [], {"x": inputs["x"]}, {"shape": np.array(y.shape)}, "x"
    for i in range(case["layers"]):
        own = slice(i * directions, (i + 1) * directions)

        def in_onnx_order(name, cells=inputs["cells"][own]):
            return np.stack(
                [np.concatenate([np.split(cell[name], 4)[gate] for gate in (0, 3, 1, 2)]) for cell in cells]
            )

        constants |= {f"W{i}": in_onnx_order("weight_ih"), f"R{i}": in_onnx_order("weight_hh")}
        constants[f"B{i}"] = np.concatenate([in_onnx_order("bias_ih"), in_onnx_order("bias_hh")], axis=1)
        feeds |= {f"h{i}": inputs["h0"][own], f"c{i}": inputs["c0"][own]}
        arguments, x = [x, f"W{i}", f"R{i}", f"B{i}", "", f"h{i}", f"c{i}"], f"y{i}"
        direction = "bidirectional" if directions == 2 else "forward"
        nodes += [
            helper.make_node("LSTM", arguments, [f"split{i}"], hidden_size=hidden, direction=direction),
            helper.make_node("Transpose", [f"split{i}"], [f"moved{i}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"moved{i}", "shape"], [x]),
        ]
    return _model(case, nodes, feeds, constants, {x: y})


def pool(case, inputs):
    if case.dtype != "f32":
        return None
    node = helper.make_node("MaxPool", ["x"], ["y", "indices"], kernel_shape=case["kernel"], strides=case["stride"])
    outputs = {name: data.empty(case["x"], dtype, case.layout) for name, dtype in (("y", "f4"), ("indices", "i8"))}
    return _model(case, [node], inputs, {}, outputs)


def unpool(case, inputs):
    if case.dtype != "f32":
        return None
    planes = np.arange(math.prod(case["x"][:2])).reshape(*case["x"][:2], *[1] * len(case["kernel"]))
    inputs["indices"] += planes * math.prod(case["full"][2:])
    arguments = ["x", "indices", "shape"]
    node = helper.make_node("MaxUnpool", arguments, ["y"], kernel_shape=case["kernel"], strides=case["stride"])
    y = data.empty(case["full"], np.float32, case.layout)
    return _model(case, [node], inputs, {"shape": np.array(case["full"])}, {"y": y})


def whole_model(case):
    """The model's file, and the feeds of each run that one call makes. The last output is the one to check."""
    name = case.spec.get("model", case.name)
    path, feeds = models.in_onnx(name, dynamic="sizes" in case.spec)
    if name == "kokoro":  # Protocol buffers merge by concatenation.
        source, output = path, ModelProto(graph={"output": [{"name": models.KOKORO_CHECKED}]}).SerializeToString()
        path = models.cached("kokoro.checked.onnx", lambda path: path.write_bytes(source.read_bytes() + output))
    return path, models.sentences(name) if case.spec.get("sentences") else [feeds]


def contender(build, prepare):
    """A host's generator for one operator. `prepare` returns a call that gives the first output."""

    def set_ups(case, inputs, **options):
        if graph := build(case, inputs):
            run = prepare(*graph, **options)

            def call():
                return [run()] if case.layout == "cf" else [run().transpose(order)]

            order = (0, -1, *range(1, len(case.spec.get("x", ())) - 1))
            call.facts = lambda: declined(options.get("use_tenon"))
            yield call

    return set_ups
