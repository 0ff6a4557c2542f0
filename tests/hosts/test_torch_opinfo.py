"""The samples and error inputs of PyTorch's own OpInfo database, with Tenon enabled."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import tenon
from torch_support import assert_like_stock, assert_same, enabled, with_gradients

OPERATORS = {
    f"nn.functional.{name}{rank}d": name
    for name in ("conv", "conv_transpose", "max_pool", "max_unpool")
    for rank in (1, 2, 3)
}
INFOS = [info for info in op_db if info.name in OPERATORS]
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples(info, dtype):
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))

    def run(sample):
        tensors = [each for each in (sample.input, *sample.args) if isinstance(each, torch.Tensor)]
        return with_gradients(info(sample.input, *sample.args, **sample.kwargs), tensors)

    expected = list(map(run, samples))
    with enabled():
        actual = list(map(run, samples))
    assert_same(actual, expected)
    name = OPERATORS[info.name]
    assert tenon.stats() == {name: len(samples), f"{name}_backward": len(samples)}, tenon.report()


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=lambda info: info.full_name)
def test_error_inputs(info):
    for error in info.error_inputs("cpu"):
        sample = error.sample_input
        raised = assert_like_stock(lambda s=sample: info(s.input, *s.args, **s.kwargs), may_raise=True)
        assert isinstance(raised, error.error_type)


@pytest.mark.parametrize("module", [torch.nn.LSTM, torch.nn.LSTMCell])
def test_lstm_samples(module):
    """LSTM has no OpInfo, but an entry in the database of modules."""
    (info,) = (info for info in module_db if info.module_cls is module)
    for sample in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True):
        made, given = sample.constructor_input, sample.forward_input
        model = module(*made.args, **made.kwargs)

        def run(model=model, given=given):
            return with_gradients(model(*given.args, **given.kwargs), model.parameters())

        assert_like_stock(run, ran=["lstm", "lstm_backward"], strides=False)
