"""torch.ops.tenon.* against PyTorch's own operators, and under torch.library.opcheck."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import assert_same, enabled, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
ops = torch.ops.tenon
ACTIVATIONS = {
    ("none", None): lambda y: y,
    ("relu", None): F.relu,
    ("leaky_relu", None): F.leaky_relu,
    ("leaky_relu", -0.5): lambda y: F.leaky_relu(y, -0.5),
    ("bounded_relu", None): F.relu6,
    ("bounded_relu", 1.5): lambda y: y.clamp(0, 1.5),
    ("sigmoid", None): torch.sigmoid,
    ("tanh", None): torch.tanh,
    ("gelu", None): F.gelu,
    ("elu", None): F.elu,
    ("elu", 0.5): lambda y: F.elu(y, 0.5),
    ("silu", None): F.silu,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rand(*shape, last=False, dtype=torch.float32):
    x = torch.randn(shape, dtype=dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()


def pooled(x):
    y, indices = ops.max_pool(x.detach(), 2)
    return y.requires_grad_(), indices


def lstm_args(lstm):
    return rand(3, 2, 4), rand(4, 2, 3), rand(4, 2, 6), list(lstm.parameters()), 2, True


@pytest.mark.parametrize(("activation", "alpha"), ACTIVATIONS)
def test_fused_conv_transpose(activation, alpha):
    tensors = x, weight, bias, residual = rand(2, 4, 5, 5, last=True), rand(4, 3, 3, 3), rand(6), rand(2, 6, 10, 9)
    geometry = {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2}
    expected = ACTIVATIONS[activation, alpha](F.conv_transpose2d(x, weight, bias, **geometry) + residual)
    y = ops.conv_transpose(x, weight, bias, **geometry, residual=residual, activation=activation, alpha=alpha)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same(with_gradients(y, tensors), with_gradients(expected, tensors), strides=False)


@pytest.mark.parametrize(("activation", "alpha"), ACTIVATIONS)
def test_fused_input_activation(activation, alpha):
    tensors = x, weight = rand(2, 4, 9), rand(4, 4, 3)
    for ours, stock in [(ops.conv, F.conv1d), (ops.conv_transpose, F.conv_transpose1d)]:
        expected = F.gelu(stock(ACTIVATIONS[activation, alpha](x), weight))
        y = ours(x, weight, activation="gelu", input_activation=activation, input_alpha=alpha)
        assert_same(with_gradients(y, tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_conv_to_the_second_order(mode):
    tensors = x, weight, bias, residual = rand(2, 4, 6, 7, last=True), rand(6, 2, 3, 2), rand(6), rand(2, 6, 3, 4)

    def penalty(y):
        grads = torch.autograd.grad(y.square().sum(), tensors, create_graph=True)
        return y, grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    padded = F.pad(F.silu(x), (0, 2, 1, 0), mode.replace("zeros", "constant"))
    expected = F.elu(F.conv2d(padded, weight, bias, 2, 0, (1, 2), 2) + residual)
    y = ops.conv(x, weight, bias, 2, (1, 0), (1, 2), 2, (0, 2), mode, residual, "elu", input_activation="silu")
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same(penalty(y), penalty(expected), strides=False)
    assert "conv_backward" in tenon.stats()


def test_3d_unpool_keeps_channels_last():
    x = rand(2, 3, 4, 4, 5, last=True)
    y = ops.max_unpool(*ops.max_pool(x, 2), x.shape)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    expected = F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, output_size=x.shape)
    assert_same(with_gradients(y, [x]), with_gradients(expected, [x]), strides=False)


def test_pooling_gradients_to_the_second_order():
    x = rand(1, 2, 5, 4, dtype=torch.float64)
    y, indices = pooled(x)
    for function, value in [
        (lambda x: ops.max_pool(x, 3, 1, 1)[0], x),
        (lambda y: ops.max_unpool(y, indices, [5, 4]), y),
        (lambda y: ops.avg_unpool(y, [5, 4], 2), y),
        (lambda y: ops.avg_unpool(y, [4, 3], 3, 2, 1, False), y),
        (lambda x: ops.convert(x, True), x),
    ]:
        assert torch.autograd.gradcheck(function, value)
        assert torch.autograd.gradgradcheck(function, value)


def test_lstm():
    lstm = nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3)
    x, h0, c0, params, *_ = args = lstm_args(lstm)
    tensors = [x, h0, c0, *params]
    assert_same(with_gradients(ops.lstm(*args), tensors), with_gradients(lstm(x, (h0, c0)), tensors), strides=False)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("conv", lambda: (rand(2, 4, 5, 6, last=True), rand(6, 2, 3, 3), rand(6), 2, 1, 1, 2, [0, 2], "reflect")),
        ("conv_transpose", lambda: (rand(2, 4, 5), rand(4, 3, 3))),
        (
            "conv_transpose",
            lambda: (rand(2, 4, 3, 5, last=True), rand(4, 3, 2, 2), rand(6), 2, 0, 1, 1, 2, None, "gelu"),
        ),
        ("max_pool", lambda: (rand(2, 3, 9, last=True), 3, 2, 1, 1, True)),
        ("max_unpool", lambda: (*pooled(rand(2, 3, 4, 4, 4, last=True)), [4, 4, 5])),
        ("avg_unpool", lambda: (rand(2, 3, 4, 4), [9, 8], 2)),
        ("convert", lambda: (rand(2, 3, 4, 5), True, torch.bfloat16)),
        ("lstm", lambda: lstm_args(nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3))),
    ],
)
def test_opcheck(name, args):
    with enabled():
        torch.library.opcheck(getattr(ops, name).default, args())
    assert name in tenon.stats()


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="weight has 3 input channels but x has 4"):
        ops.conv_transpose(rand(1, 4, 5), rand(3, 2, 2))
    with pytest.raises(ValueError, match="parameters"):
        ops.lstm(rand(3, 2, 4), rand(1, 2, 6), rand(1, 2, 6), [], 0)
    with pytest.raises(IndexError, match="99"):
        ops.max_unpool(rand(1, 1, 1), torch.tensor([[[99]]]), [4])
