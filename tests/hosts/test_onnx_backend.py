"""The onnx package's own backend tests of the operators that the provider takes, alone or in a region."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import tenon
from onnx_models import stock_session, tenon_only_session

OPERATORS = """Conv ConvTranspose AveragePool MaxPool MaxUnpool LSTM
Add Sum Sub Mul Div Pow Sqrt Min Max Neg Abs Identity
Reciprocal Exp Sin Cos Erf Tanh Sigmoid Relu LeakyRelu PRelu Elu Gelu HardSwish HardSigmoid Clip Shape Size Reshape
Squeeze Unsqueeze Transpose Expand ConstantOfShape Slice Split Concat Pad DepthToSpace Resize ReduceMean ReduceSum
ReduceL2 GlobalAveragePool BatchNormalization InstanceNormalization GroupNormalization LayerNormalization""".split()  # noqa: SIM905
MODULES = {"BatchNormalization": "batch_normalization", "InstanceNormalization": "instance_normalization"}
LAST_OPSET = 25

# Importing an operator's module makes its cases. The public loader would make those of every operator.
for op in OPERATORS:
    importlib.import_module(f"{node_cases.__name__}.{MODULES.get(op, op.lower())}")
CASES = [case for case in node_cases._NodeTestCases if len(case.model.graph.node) == 1]


def prepare(case):
    """The model, its feeds and its results. A model that is exported holds lists and exponents as constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (inputs, expected), node = case.data_sets[0], model.graph.node[0]
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    for value in list(model.graph.input)[1:]:
        array = np.asarray(feeds[value.name])
        if node.op_type in ("Pow", "Resize") or (array.dtype == np.int64 and array.ndim == 1):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
            del feeds[value.name]
    if node.op_type in ("Shape", "Size"):  # Or the stock optimizer would fold the node.
        for size in model.graph.input[0].type.tensor_type.shape.dim:
            size.Clear()
    model.ir_version = min(model.ir_version, 10)
    model.opset_import[0].version = min(model.opset_import[0].version, LAST_OPSET)
    if node.op_type == "LayerNormalization":  # Its other results serve training.
        del node.output[1:], model.graph.output[1:]
    return model, {name: np.asarray(array) for name, array in feeds.items()}, expected[: len(model.graph.output)]


@pytest.mark.parametrize("op", OPERATORS)
def test_every_case_that_is_claimed(op):
    claimed = 0
    for case in (case for case in CASES if case.model.graph.node[0].op_type == op):
        if not all(isinstance(array, np.ndarray | np.generic) for array in case.data_sets[0][0]):
            continue
        model, feeds, expected = prepare(case)
        try:
            session = tenon_only_session(model)
        except Exception:  # It is left to the stock provider, or this release cannot load it.
            continue
        if case.name == "test_maxunpool_export_with_output_shape":  # See "Differences" in the manual.
            expected = stock_session(model).run(None, feeds)
        tenon.reset_stats()
        for result, wanted in zip(session.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(result, wanted, case.rtol, 10 * case.atol, err_msg=case.name, strict=True)
        claimed += sum(tenon.stats().values())
    assert claimed
