"""tenon.torch.compare."""

import json

import pytest
import torch
from torch import nn

import tenon
from torch_support import assert_same, enabled, without_inductor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.wide = nn.Conv1d(16, 16, 7), nn.BatchNorm1d(16), nn.Conv1d(16, 2, 1).double()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x, *, gain):
        self.passes += 1
        y = self.norm(self.conv(x.mul_(gain))) + torch.randn(1)
        return {"y": y, "wide": self.wide(y.double())}


def test_it_reports_each_layer_and_leaves_everything_as_it_was():
    model, x = Model(), torch.randn(1, 16, 300)
    before = [each.clone() for each in (x, torch.get_rng_state(), *model.buffers())]
    with enabled():
        result = tenon.torch.compare(model, x, gain=2, seconds=0.05)
        assert tenon.torch.is_enabled()
    assert model.training
    assert_same([x, torch.get_rng_state(), *model.buffers()], before, tolerance=0)
    assert result.difference < 1e-5
    assert 0 < result.own_difference < 1e-5
    left = {layer.name: layer.left_because for layer in result.layers}
    assert (left["conv"], left["norm"]) == ("", "Tenon has no such operator")
    assert "f64" in left["wide"]
    assert "speed-up" in str(result)
    assert json.loads(result.json())["speedup"] > 0


def test_stock_s_side_never_runs_in_tenon():
    seen = set()

    def function(x):
        tenon.reset_stats()
        y = torch.conv1d(x, x)
        seen.add((tenon.torch.is_enabled(), bool(tenon.stats())))
        return y

    tenon.torch.compare(function, torch.randn(2, 2, 4).bfloat16(), seconds=0)
    assert seen == {(False, False), (True, True)}
    assert not tenon.torch.is_enabled()


def test_compiled():
    with without_inductor():
        result = tenon.torch.compare(nn.Conv1d(4, 4, 3), torch.randn(1, 4, 50), compiled=True, seconds=0)
    assert {layer.kind for layer in result.layers} == {"graph", ""}
    assert result.difference < 1e-5


def test_bad_arguments_say_what_to_pass():
    with pytest.raises(TypeError, match="model is a str; pass a module"):
        tenon.torch.compare("model.pt")
    with pytest.raises(ValueError, match="returned a NoneType without a tensor"):
        tenon.torch.compare(lambda: None)
