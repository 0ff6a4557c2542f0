"""nn.LSTM and nn.LSTMCell under tenon.torch.enable()."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

import tenon
from torch_support import assert_like_stock, assert_same, enabled, random_tensor, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:dropout option")
BOTH = ["lstm", "lstm_backward"]


def random_state(lstm, *batch, dtype=torch.float32):
    cells = lstm.num_layers * (1 + lstm.bidirectional)
    widths = (lstm.proj_size or lstm.hidden_size, lstm.hidden_size)
    return tuple(torch.randn(cells, *batch, width, dtype=dtype, requires_grad=True) for width in widths)


@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
def test_random_networks(form):
    rng = random.Random(form)
    for _ in range(40):
        dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        hidden, steps, batch, width = (rng.randint(2, most) for most in (20, 5, 4, 9))
        options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
        options |= {"proj_size": rng.choice([0, hidden // 2]), "dropout": rng.choice([0, 0.3])}
        lstm = nn.LSTM(width, hidden, rng.randint(1, 3), dtype=dtype, **options).train(rng.random() < 0.7)
        lstm.weight_hh_l0.requires_grad_(rng.random() < 0.7)
        shape = [steps] if form == "unbatched" else [batch, steps] if lstm.batch_first else [steps, batch]
        x = random_tensor(rng, [*shape, width], dtype).requires_grad_()
        state = random_state(lstm, *[batch] * (form != "unbatched"), dtype=dtype)
        lengths = [rng.randint(1, steps) for _ in range(batch)]

        def forward(lstm=lstm, x=x, state=state, lengths=lengths):
            if form != "packed":
                return lstm(x, state)
            y, last = lstm(pack_padded_sequence(x, lengths, lstm.batch_first, enforce_sorted=False), state)
            return y.data, last

        assert_like_stock(torch.no_grad()(forward), ran=["lstm"])
        tensors = [x, *state, *lstm.parameters()]
        assert_like_stock(lambda f=forward, t=tensors: with_gradients(f(), t), ran=BOTH, strides=False)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cell(bias, batch):
    cell, x = nn.LSTMCell(5, 7, bias), torch.randn(4, *batch, 5, requires_grad=True)

    def run(state=None):
        for step in x:
            state = cell(step, state)
        return state

    assert_like_stock(lambda: with_gradients(run(), [x, *cell.parameters()]), ran=BOTH)
    assert_like_stock(torch.inference_mode()(run), ran=["lstm"])


def test_2000_steps_stay_near_f64():
    lstm, x = nn.LSTM(8, 32, 2, proj_size=12), torch.randn(2000, 2, 8)
    state = random_state(lstm, 2)
    with torch.no_grad():
        y, (h, c) = copy.deepcopy(lstm).double()(x.double(), [each.double() for each in state])
        with enabled():
            assert_same(lstm(x, state), (y.float(), h.float(), c.float()), tolerance=1e-5)


@pytest.mark.parametrize("used", range(3))
def test_one_result_alone_reaches_the_loss(used):
    lstm, x = nn.LSTM(4, 6, 2, proj_size=3), torch.randn(3, 2, 4)

    def run():
        y, (h, c) = lstm(x)
        return torch.autograd.grad((y, h, c)[used].sum(), [lstm.weight_ih_l0, lstm.bias_hh_l1])

    assert_like_stock(run, ran=BOTH)


def test_results_may_be_changed_in_place():
    lstm, x = nn.LSTM(4, 6, proj_size=3, batch_first=True), torch.randn(3, 2, 4, requires_grad=True)
    assert_like_stock(lambda: with_gradients(lstm(x)[0].relu_(), [x]), ran=BOTH, strides=False)


def test_gradients_that_are_differentiated_or_batched():
    lstm, x = nn.LSTM(4, 6, 2, proj_size=3, dropout=0.2), torch.randn(3, 2, 4, requires_grad=True)

    def penalty():
        (dx,) = torch.autograd.grad(lstm(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(lstm.parameters()))

    def jacobian():
        return torch.autograd.functional.jacobian(lambda x: lstm(x)[0], x, vectorize=True)

    assert_like_stock(penalty, ran=["lstm"], strides=False)
    assert_like_stock(jacobian, ran=["lstm"], strides=False)


def test_transforms_and_special_tensors_see_stock():
    lstm, x = nn.LSTM(4, 6, proj_size=3), torch.randn(3, 2, 4)

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(lstm(forward_ad.make_dual(x, x))[0]).tangent

    assert_like_stock(tangent, tolerance=0)
    assert_like_stock(lambda: torch.func.grad(lambda x: lstm(x)[0].sum())(x), tolerance=0)
    assert_like_stock(lambda: lstm(x._neg_view()))
    assert_like_stock(lambda: torch.vmap(lstm)(x[None]), may_raise=True)
    assert_like_stock(lambda: torch.vmap(nn.LSTMCell(4, 5))(x), may_raise=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["padded", "projected", "packed", "cell"])
def test_autocast(dtype, form):
    layer = nn.LSTMCell(4, 6) if form == "cell" else nn.LSTM(4, 6, 2, proj_size=3 * (form == "projected"))
    x = torch.randn(3, 2, 4, requires_grad=True)

    def run():
        with torch.autocast("cpu", dtype):
            y, state = layer(pack_padded_sequence(x, [3, 2]) if form == "packed" else x[0] if form == "cell" else x)
        return with_gradients((y.data if form == "packed" else y, state), [x, *layer.parameters()])

    # On a CPU without that dtype, stock fails where it picks oneDNN.
    assert_like_stock(run, ran=BOTH, may_raise=form == "padded", tolerance=0.05, strides=False)


def test_bad_calls_raise_what_stock_does():
    lstm, x = nn.LSTM(4, 6, proj_size=3), torch.randn(3, 2, 4)
    h, c = random_state(lstm, 2)
    params = lstm.all_weights[0]
    calls = [
        lambda: lstm(x[:0]),
        lambda: lstm(x, (h.bfloat16(), c)),
        lambda: torch.lstm(x[..., :3], [h, c], params, True, 1, 0, False, False, False),
        lambda: torch.lstm(x, [h], params, True, 1, 0, False, False, False),
        lambda: torch.lstm(x, [h[0], c[0]], params, True, 1, 0, False, False, False),
        lambda: torch.lstm(x, [h, c], params, True, 2, 0, False, False, False),
        lambda: nn.LSTMCell(4, 6)(x[0], (h[0], c[0])),
    ]
    for call in calls:
        assert isinstance(assert_like_stock(call, may_raise=True), Exception)


def test_what_the_plugin_declines_is_reported():
    lstm, x = nn.LSTM(4, 6, proj_size=3).double(), torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert_like_stock(lambda: with_gradients(lstm(x), [x]), tolerance=0)
    assert tenon.stats() == {}
    assert "f64" in tenon.report()
