"""TorchScript, its tracer and PyTorch's own optimizers under tenon.torch.enable()."""

import io

import pytest
import torch
from torch import nn
from torch.jit import _freeze, _script, _trace  # PyTorch 2.16 no longer exports their functions.

import tenon
from torch_support import assert_like_stock, assert_same, enabled

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections",
    "ignore::torch.jit.TracerWarning",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
)


class PlusInput(nn.Module):
    """With the input added, a layer that became a constant still leaves a graph that runs."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x)
        return (y[0] if isinstance(y, tuple) else y) + x


class PoolAndUnpool(nn.Module):
    def forward(self, x):
        return torch._C._nn.max_unpool2d(*nn.functional.max_pool2d(x, 2, return_indices=True), [4, 4])


LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 4, 3, padding="same"), (2, 4, 6, 6)),
    "conv_transpose": (lambda: nn.ConvTranspose1d(4, 4, 3, padding=1), (2, 4, 6)),
    "normed": (lambda: tenon.torch.freeze(nn.utils.weight_norm(nn.ConvTranspose1d(4, 4, 1))), (2, 4, 6)),
    "pool": (PoolAndUnpool, (2, 3, 4, 4)),
    "lstm": (lambda: nn.LSTM(4, 6, proj_size=4), (3, 2, 4)),
    "cell": (lambda: nn.LSTMCell(4, 4), (2, 4)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("name", LAYERS)
def test_the_tracer_records_what_it_does_on_stock(name, mode):
    make, shape = LAYERS[name]
    model, example, x = PlusInput(make()), torch.randn(shape), torch.randn(shape)

    def trace():
        with mode():
            traced = _trace.trace(model, example, check_trace=False)
        return traced, [node.kind() for node in traced.inlined_graph.nodes()]

    with enabled():
        traced, nodes = trace()
    assert nodes == trace()[1]
    assert_same(traced(x), model(x), strides=False)


def test_the_older_onnx_exporter_keeps_the_layer():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, file = PlusInput(nn.ConvTranspose1d(1, 1, 1, bias=False)), io.BytesIO()
    nn.init.constant_(model.layer.weight, 2)
    with enabled(), torch.no_grad():
        torch.onnx.export(model, (torch.tensor([[[1.0, 2]]]),), file, input_names=["x"], dynamo=False)
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": [[[10.0, 20.0]]]})
    assert y.tolist() == [[[30, 60]]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_traced_before_enable_runs_in_tenon(mode):
    x = torch.randn(2, 4, 6)
    traced = _trace.trace(nn.ConvTranspose1d(4, 4, 3).eval(), x)
    assert_like_stock(mode()(lambda: traced(x)), ran=["conv_transpose"])


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("x.gather(7, x.long())", "Dimension out of range"),
        ("torch.conv_transpose2d(x > 0, x > 0)", "not implemented for 'Bool'"),
        ("torch.max_pool2d(x > 0, [1, 1])", "not implemented for 'Bool'"),
    ],
)
def test_an_error_keeps_its_text(body, text):
    function = torch.jit.CompilationUnit(f"def f(x):\n    return {body}\n").f
    with enabled(), pytest.raises(RuntimeError, match=text):
        function(torch.zeros(1, 1, 1, 1))


def test_a_layer_that_an_optimizer_gave_to_onednn_is_reported():
    """These are the calls that Inductor's freezing makes."""
    x, layer = torch.randn(1, 4, 6, 6), nn.ConvTranspose2d(4, 4, 3).eval().requires_grad_(False)
    geometry = ([0, 0], [0, 0], [1, 1], [1, 1], 1)
    packed = torch.ops.mkldnn._reorder_convolution_transpose_weight(layer.weight, *geometry)
    assert_like_stock(
        lambda: torch.ops.mkldnn._convolution_transpose_pointwise(x, packed, None, *geometry, "none", [], "")
    )
    assert "Inductor's freezing" in tenon.report()

    optimized = _freeze.optimize_for_inference(_script.script(nn.Conv2d(4, 4, 3).eval()))
    assert_like_stock(lambda: optimized(x))
    assert "optimize_for_inference" in tenon.report()
