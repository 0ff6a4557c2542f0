"""torch.compile(model, backend="tenon") as programs use it, against eager PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import assert_same, detach, left_to_inductor, with_gradients, without_inductor


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    tenon.reset_stats()
    yield
    detach()


@pytest.fixture
def quick():
    with without_inductor(), torch.no_grad():
        yield


class Vocoder(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        normed = nn.utils.parametrizations.weight_norm
        self.first, self.norm = nn.Conv1d(4, width, 3, padding=1), nn.BatchNorm1d(width)
        self.up = normed(nn.ConvTranspose1d(width, width, 4, 2, 1))
        self.block = normed(nn.Conv1d(width, width, 7, padding=6, dilation=2, padding_mode="reflect"))

    def forward(self, x):
        x = self.up(F.leaky_relu(self.norm(self.first(x)), 0.1))
        return (x + self.block(F.elu(x))).tanh()


# ---- With Inductor's compiler ----


def test_it_is_found_by_name_and_needs_no_enable():
    program = (
        "import sys, torch; torch.set_grad_enabled(False); layer, x = torch.nn.Conv1d(2, 2, 3), torch.ones(1, 2, 8);"
        "torch.testing.assert_close(torch.compile(layer, backend='tenon')(x), layer(x)); tenon = sys.modules['tenon'];"
        "assert tenon.stats() == {'graph': 1} and not tenon.torch.is_enabled(); print(tenon.report())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "region: 1 nodes" in done.stdout


class Stream(nn.Module):
    """It has a node for Inductor between two regions, and writes to its input and to a buffer that they read."""

    def __init__(self):
        super().__init__()
        self.vocoder, self.last = Vocoder(), nn.Conv1d(32, 4, 3, 2)
        self.register_buffer("state", torch.zeros(2, 32, 1))

    def forward(self, x):
        y = F.silu(self.vocoder(x).softmax(1)).cumsum(2)
        z = self.last(torch.cat([self.state, y], 2)) + x
        self.state.copy_(y[..., -1:])
        x.mul_(2)
        return z.transpose(1, 2), z, x[0]


@torch.inference_mode()
def test_one_compilation_serves_every_length():
    model = Stream().eval()
    twin, counter = copy.deepcopy(model), torch._dynamo.utils.counters["stats"]
    compiled, before = torch.compile(model, backend="tenon", dynamic=True, fullgraph=True), counter["unique_graphs"]
    for length in (9, 40, 133):
        x = torch.randn(2, 4, length)
        same = x.clone()
        results = compiled(x)
        assert_same((results, x, model.state), (twin(same), same, twin.state))
        assert results[0].data_ptr() == results[1].data_ptr()
    assert counter["unique_graphs"] == before + 1
    tenon.reset_stats()
    compiled(x)
    assert tenon.stats() == {"graph": 2}
    assert "no such node" in left_to_inductor()["cumsum"]


def test_gradients_come_from_the_single_operators():
    model, x = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ConvTranspose2d(128, 4, 2, 2)), torch.randn(2, 128, 14, 14)
    compiled, before = torch.compile(model, backend="tenon"), tenon.cache_bytes()
    compiled(x)
    assert tenon.cache_bytes() == before
    model.eval()
    compiled(x)
    assert tenon.cache_bytes() > before
    expected = with_gradients(model(x), model.parameters())
    assert_same(with_gradients(compiled(x), model.parameters()), expected, strides=False)
    assert set(tenon.stats()) == {"conv", "conv_backward", "conv_transpose", "conv_transpose_backward"}
    assert "records gradients" in tenon.report()


# ---- Without it ----


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.vocoder, self.lstm, self.last = Vocoder(), nn.LSTM(32, 8), nn.Conv1d(8, 2, 3)

    def forward(self, x):
        y = self.lstm(self.vocoder(x).permute(2, 0, 1))[0].permute(1, 2, 0)
        return torch.compiler.disable(self.last)(y)


def test_what_dynamo_leaves_to_eager_runs_in_tenon_too(quick):
    model, x = Broken().eval(), torch.randn(2, 4, 9)
    assert_same(torch.compile(model, backend="tenon")(x), model(x))
    assert tenon.stats() == {"graph": 1, "lstm": 1, "conv": 1}  # and not the eager model's calls


def test_so_do_its_elu_and_reflection(quick):
    @torch.compiler.disable
    def between(x):
        return F.pad(F.elu(x[..., 2:], 0.5), (3, 0), "reflect"), F.elu(x.mT), F.selu(x), F.pad(x, (-1, 1), "reflect")

    x = torch.randn(2, 8, 5000) * torch.logspace(-6, 1, 5000)
    results = torch.compile(lambda x: between(x), backend="tenon")(x)
    assert_same(results, between(x))
    torch.testing.assert_close(results[0].double(), between(x.double())[0], rtol=1e-6, atol=0)  # also near zero
    assert tenon.stats() == {"graph": 2}


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "channels_last"])
def test_dtypes_and_strides_are_eager_s(quick, how):
    model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(inplace=True), nn.Conv2d(16, 4, 1))
    x = torch.randn(2, 4, 9, 9)
    if how == "bfloat16":
        model, x = model.bfloat16(), x.bfloat16()
    if how == "channels_last":
        x = x.to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        assert_same(torch.compile(model, backend="tenon")(x), model(x))
    assert tenon.stats() == {"graph": 1}


def test_a_single_signal_needs_no_second_compilation(quick):
    """Stock picks its kernel by the length, and so does its tracer."""
    model = Vocoder().eval()
    compiled = torch.compile(model, backend="tenon", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(1, 4, length) for length in (700, 9, 6000)):
            assert_same(compiled(x), model(x))


def test_weights_are_checked_unless_frozen(quick):
    model, x = Vocoder(64).eval(), torch.randn(1, 4, 500)
    compiled = torch.compile(model, backend="tenon")
    for tensor in (*model.parameters(), model.norm.running_mean):
        tensor.detach().numpy().flat[-1] += 0.5
        assert_same(compiled(x), model(x))
    assert tenon.cache_bytes() > 0

    before = tenon.torch.freeze(model) and compiled(x)
    model.first.weight.data.neg_()
    assert torch.equal(compiled(x), before)
    model.train().eval()
    assert_same(compiled(x), model(x))
    assert tenon.stats().keys() == {"graph"}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_the_older_weight_norm_is_not_computed_again_when_frozen(quick):
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(4, 8, 3))), torch.randn(1, 4, 20)
    compiled = torch.compile(lambda x: model(x), backend="tenon")
    model[0].weight_g.mul_(2)
    assert_same((compiled(x), model[0].weight), (model(x), model[0].weight))
    kept = tenon.torch.freeze(model)[0].weight
    result = compiled(x)
    assert model[0].weight.data_ptr() == kept.data_ptr()
    assert_same(result, model(x))


def test_two_models_of_one_class_share_code_but_not_weights(quick):
    x = torch.randn(1, 4, 200)
    for model in [tenon.torch.freeze(Vocoder().eval()) for _ in range(2)] * 2:
        assert_same(torch.compile(model, backend="tenon")(x), model(x))


def test_a_model_with_nothing_for_tenon_goes_to_inductor_whole(monkeypatch):
    from tenon.torch import _backend

    calls = []
    monkeypatch.setattr(_backend, "compile_fx", lambda module, _, **how: calls.append(how) or module)
    torch.compile(nn.Linear(2, 2), backend="tenon", options={"epilogue_fusion": False})(torch.ones(2))
    assert calls == [{"config_patches": {"epilogue_fusion": False}}]
    assert "without a convolution" in tenon.report()
