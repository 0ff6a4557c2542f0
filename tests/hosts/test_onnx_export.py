"""nn.LSTM with a projection, exported to the tenon domain."""

import onnx
import pytest
import torch

from onnx_models import assert_close, calls, stock_session, tenon_session
from tenon import onnx_export

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Recognizer(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.lstm = torch.nn.LSTM(7, 12, **settings)

    def forward(self, x, h=None, c=None):
        y, (h, c) = self.lstm(x, None if h is None else (h, c))
        return y.relu(), h, c


def assert_runs_anywhere(program, model, inputs, layers):
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    feeds = {value.name: tensor.numpy() for value, tensor in zip(proto.graph.input, inputs, strict=True)}
    with torch.no_grad():
        expected = [tensor.numpy() for tensor in model(*inputs)]
    before = calls("lstm")
    assert_close(stock_session(proto).run(None, feeds), expected)
    assert calls("lstm") == before
    assert_close(tenon_session(proto).run(None, feeds), expected)
    assert calls("lstm") == before + layers


def test_stacked_bidirectional_with_any_length_and_batch():
    torch.manual_seed(0)
    model = Recognizer(proj_size=5, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5).eval()
    program = onnx_export.export(model, (torch.randn(2, 4, 7),), dynamic_shapes=({0: "batch", 1: "steps"},))
    assert [node.op_type for node in program.model_proto.graph.node if node.domain == "tenon"] == ["ProjectedLSTM"] * 2
    for batch, steps in [(1, 1), (3, 23)]:
        assert_runs_anywhere(program, model, (torch.randn(batch, steps, 7),), layers=2)


def test_streaming_step_without_bias():
    torch.manual_seed(0)
    model = Recognizer(proj_size=5, bias=False).eval()
    inputs = torch.randn(1, 3, 7), torch.randn(1, 3, 5), torch.randn(1, 3, 12)
    assert_runs_anywhere(onnx_export.export(model, inputs, opset_version=18), model, inputs, layers=1)


def test_without_a_projection_it_is_the_standard_operator():
    torch.manual_seed(0)
    model, inputs = Recognizer().eval(), (torch.randn(20, 2, 7),)
    program = onnx_export.export(model, inputs)
    assert not program.model_proto.functions
    assert_runs_anywhere(program, model, inputs, layers=1)


def test_an_old_opset_is_refused():
    with pytest.raises(ValueError, match="opset is 17"):
        onnx_export.projected_lstm_function(17)
