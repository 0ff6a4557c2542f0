"""Ordinary convolution under tenon.torch.enable(), against stock PyTorch and against f64."""

import copy
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import assert_like_stock, assert_same, enabled, random_tensor, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
BOTH = ["conv", "conv_backward"]
ROUNDS = 80


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_convolutions(rank):
    rng, taken = random.Random(rank), 0
    for _ in range(ROUNDS):

        def sizes(low, high, count=rank):
            return [rng.randint(low, high) for _ in range(count)]

        dtype, groups = rng.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16]), rng.choice([1, 1, 2, 3])
        inputs, outputs = sizes(1, 4, 2)
        x = random_tensor(rng, [rng.randint(1, 2), groups * inputs, *sizes(rng.choice([1, 4, 4]), 8)], dtype)
        x = x[0] if rng.random() < 0.1 else x
        weight = random_tensor(rng, [groups * outputs, inputs, *sizes(1, 3)], dtype)
        bias = [random_tensor(rng, [groups * outputs], dtype)] * rng.randint(0, 1)
        tensors = [x.requires_grad_(), *(each.requires_grad_(rng.random() < 0.7) for each in (weight, *bias))]
        geometry = {"stride": sizes(1, 2), "padding": sizes(0, 2), "dilation": sizes(1, 2), "groups": groups}

        def run(tensors=tensors, geometry=geometry):
            return with_gradients(getattr(F, f"conv{rank}d")(*tensors, **geometry), tensors)

        assert_like_stock(run, may_raise=True)
        taken += set(BOTH) <= set(tenon.stats())
    assert taken > ROUNDS / 2


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_modules(rank, mode):
    for kernel, padding, batch in [(3, 2, [2]), (4, "same", [2]), (3, "valid", []), (3, "same", [])]:
        layer = getattr(nn, f"Conv{rank}d")(6, 8, kernel, padding=padding, dilation=1, padding_mode=mode)
        x = torch.randn(*batch, 6, *[6] * rank, requires_grad=True)
        assert_like_stock(lambda f=layer, x=x: with_gradients(f(x), [x, *f.parameters()]), ran=BOTH)


X, W = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3)
BAD_CALLS = {
    "booleans": lambda: F.conv2d(X.bool(), W.bool()),
    "channels": lambda: F.conv2d(X, W[:, :1]),
    "groups": lambda: F.conv2d(X, W, groups=0),
    "kernel larger than x": lambda: F.conv2d(X, W, dilation=2),
    "negative padding": lambda: F.conv2d(X, W[..., :1, :1], padding=-1),
    "empty axis": lambda: F.conv2d(X[..., :0], W, padding=2),
    "zero stride": lambda: F.conv2d(X, W, stride=0),
    "weight's rank": lambda: F.conv2d(X, W[0]),
    "weight's dtype": lambda: F.conv2d(X, W.half()),
    "bias's shape": lambda: F.conv2d(X, W, torch.ones(1, 2)),
    "unused output padding": lambda: torch.convolution(X, W, None, [1], [0], [1], False, [-1], 1),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_what_stock_does(name):
    assert isinstance(assert_like_stock(BAD_CALLS[name], may_raise=True), Exception)


@pytest.mark.parametrize(
    ("layer", "x", "ran"),
    [
        (lambda: nn.Conv1d(320, 320, 3, padding=1), torch.ones(1, 320, 8), "conv_backward"),
        (lambda: nn.Conv1d(320, 320, 3), torch.ones(1, 320, 3), "conv"),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), torch.ones(2, 6, 6, 8).permute(0, 3, 1, 2), "conv"),
    ],
)
def test_where_stock_is_faster_it_runs(layer, x, ran):
    layer = layer()
    assert_like_stock(lambda: with_gradients(layer(x), layer.parameters()))
    assert set(tenon.stats()) == {ran}
    assert "stock is faster" in tenon.report()


def test_groups_do_not_mix():
    with enabled():
        y = F.conv2d(torch.tensor([0.0, 0, 0, 1]).view(1, 4, 1, 1), torch.ones(16, 2, 1, 1), groups=2)
    assert y.flatten().tolist() == [0] * 8 + [1] * 8


@pytest.mark.parametrize(("shape", "kernel"), [((1, 32, 40, 40), 3), ((1, 64, 500), 7)])
def test_a_mask_is_counted_in_whole_numbers(shape, kernel):
    mask, ones = (torch.rand(shape) < 0.02).float(), torch.ones(32, shape[1], *[kernel] * (len(shape) - 2))
    convolve = getattr(F, f"conv{len(shape) - 2}d")
    with enabled():
        counts = convolve(mask, ones)
    assert tenon.stats() == {"conv": 1}
    assert torch.equal(counts.double(), convolve(mask.double(), ones.double()))


def test_a_huge_kernel():
    x, weight = torch.randn(1, 1, 24_000), torch.randn(1, 1, 19_200)
    size = x.shape[-1]
    spectrum = torch.fft.rfft(x.double()) * torch.fft.rfft(weight.double(), size).conj()
    with enabled():
        assert_same(F.conv1d(x, weight), torch.fft.irfft(spectrum, size)[..., : size - 19_199].float())


def test_new_lengths_add_nothing_to_the_cache():
    layer, sizes = nn.Conv1d(32, 32, 7).eval(), []
    with enabled(), torch.no_grad():
        for length in range(10_000, 10_020):
            layer(torch.ones(1, 32, length))
            sizes.append(tenon.cache_bytes())
    assert tenon.stats() == {"conv": 20}
    assert len(set(sizes)) == 1


def test_the_mimi_example():
    """It asserts that the pretrained codec's audio is stock's."""
    pytest.importorskip("transformers")
    example = Path(__file__).parents[2] / "docs/examples/mimi_decode.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"stock [\d.]+ ms, Tenon [\d.]+ ms(.|\n)*\nconv ", done.stdout)


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()

        def block(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU())

        self.first, self.down = block(1, width), nn.Sequential(block(width, 2 * width, 2), block(2 * width, 2 * width))
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.last = nn.Sequential(block(2 * width, width), nn.Conv2d(width, 1, 1))

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.up(self.down(skip))], 1))


def loss_curve(model, batches, threads):
    before, model, losses = torch.get_num_threads(), copy.deepcopy(model), []
    torch.set_num_threads(threads)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for noisy, mask in batches:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(noisy), mask)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.set_num_threads(before)
    return torch.tensor(losses)


def test_a_u_net_follows_stock_s_loss_curve():
    """It learns to find blobs in noise. It has no kink, at which any two runs would part by chance."""
    masks = (F.interpolate(torch.randn(200 * 2, 1, 4, 4), size=16, mode="bicubic") > 0).float().chunk(200)
    model, batches = UNet(), [(mask + torch.randn_like(mask) / 2, mask) for mask in masks]
    one, two = (loss_curve(model, batches, threads) for threads in (1, 2))
    with enabled():
        curve = loss_curve(model, batches, 2)
    assert set(BOTH) <= set(tenon.stats())
    assert curve[-20:].mean() < curve[0] / 2
    # Stock's spread is a unit or two in the last place, so that it is known only to one such unit.
    spread, last_place = (one - two).abs().max(), torch.finfo().eps * curve.max()
    assert (curve - two).abs().max() <= spread + last_place
