"""Weights are never stale, and freeze() holds until something ends it."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import assert_like_stock, assert_same, enabled, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*weight_norm. is deprecated")
X = torch.randn(2, 64, 24, 24, generator=torch.Generator().manual_seed(0))
NORMS = {"hook": nn.utils.weight_norm, "parametrization": nn.utils.parametrizations.weight_norm}


def forget():
    tenon.set_cache_limit(0)
    tenon.set_cache_limit(1 << 30)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    """Packs are to outlive `disable` here, since the checks turn Tenon off to ask stock."""
    forget()
    monkeypatch.setattr(tenon._core, "forget_hashed", lambda: None)


def layer():
    """Large enough on X for its packed weights to be cached."""
    return nn.ConvTranspose2d(64, 64, 4, 2, 1)


def check(model, x=X):
    with torch.no_grad():
        assert_like_stock(lambda: model(x), ran=["conv_transpose" if x is X else "lstm"])


def fused_step(model):
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def write_one_through_numpy(model):
    next(model.parameters()).detach().numpy().flat[-1] += 5


def load_other(model):
    model.load_state_dict({name: torch.randn_like(value) / 8 for name, value in model.state_dict().items()})


CHANGES = [fused_step, write_one_through_numpy, load_other, lambda model: next(model.parameters()).data.mul_(2)]


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_seen(change):
    for model, x in [(layer(), X), (nn.LSTM(24, 128, proj_size=32), X[0, :4])]:
        check(model, x)
        assert tenon.cache_bytes() > 0
        change(model)
        check(model, x)


@pytest.mark.parametrize("norm", NORMS)
def test_normed_layers_of_one_shape_stay_apart(norm):
    models = [NORMS[norm](layer()) for _ in range(2)]
    for model in models * 2:
        check(model)
        fused_step(model)


def test_another_weight_at_the_same_address():
    memory = bytearray(4 * 64 * 64 * 16)
    for _ in range(3):
        weight = torch.frombuffer(memory, dtype=torch.float32).view(64, 64, 4, 4).normal_()
        check(lambda x, weight=weight: F.conv_transpose2d(x, weight, stride=2))


def test_disable_frees_the_packs_that_were_found_by_hash(monkeypatch):
    monkeypatch.undo()
    with enabled(), torch.no_grad():
        layer()(X)
        assert tenon.cache_bytes() > 0
    assert tenon.cache_bytes() == 0


def test_training_caches_nothing():
    with enabled():
        layer()(X).sum().backward()
    assert tenon.cache_bytes() == 0


STRIDED = torch.randn(4 * 64, 2 * 24)[:, ::2]  # An LSTM packs only what it cannot read in place.


@pytest.mark.parametrize("kind", ["plain", *NORMS, "lstm", "cell"])
def test_eval_mode_caches_without_no_grad(kind):
    if kind in ("lstm", "cell"):
        model, x = (nn.LSTM(24, 64), X[0, :4]) if kind == "lstm" else (nn.LSTMCell(24, 64), X[0, 0])
        next(model.parameters()).data = STRIDED
    else:
        model, x = NORMS.get(kind, lambda same: same)(layer()), X
    with enabled():
        model.train()(x)
        assert tenon.cache_bytes() == 0
        model.eval()(x)
        assert tenon.cache_bytes() > 0
    assert_like_stock(lambda: with_gradients(model(x), model.parameters()), strides=False)
    assert tenon.cache_bytes() == 0  # Fine-tuning in eval mode leaves no packs behind.


def is_frozen(model):
    """A frozen layer misses a change that is made behind its back."""
    with enabled(), torch.no_grad():
        x = X.to(next(model.parameters()).dtype)
        before = model(x)
        [param for name, param in model.named_parameters() if "bias" not in name][-1].data.neg_()
        return torch.equal(model(x), before)


def step_by_hand(model):
    """Neither Tenon nor an optimizer sees this."""
    model(X).sum().backward()
    for param in model.parameters():
        param.data -= 1e-4 * param.grad


ENDINGS = [
    tenon.torch.unfreeze,
    load_other,
    fused_step,
    step_by_hand,
    lambda model: model.train().eval(),
    nn.Module.bfloat16,
]


@pytest.mark.parametrize("norm", [None, *NORMS])
@pytest.mark.parametrize("end", ENDINGS)
def test_freeze_lasts_until_it_is_ended(norm, end):
    model = nn.Sequential(NORMS[norm](layer()) if norm else layer())
    names, attributes = list(model.state_dict()), [set(vars(module)) for module in model.modules()]
    expected = model(X).detach()
    assert tenon.torch.freeze(model).eval() is model
    with enabled(), torch.no_grad():
        assert_same(model(X), expected)
    assert list(model.state_dict()) == names
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert is_frozen(model)
    end(model)
    assert not is_frozen(model)


@pytest.mark.parametrize("norm", NORMS)
def test_a_frozen_norm_passes_gradients_on(norm):
    model, x = NORMS[norm](nn.ConvTranspose1d(3, 4, 2)), torch.randn(2, 3, 5, requires_grad=True)

    def penalty():
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    expected = penalty()
    tenon.torch.freeze(model)
    assert_same(penalty(), expected)


def test_a_gradient_for_the_input_alone_keeps_the_freeze():
    model, x = tenon.torch.freeze(NORMS["parametrization"](layer())), X.clone().requires_grad_()
    with enabled():
        torch.autograd.grad(model(x).sum(), x)
    assert is_frozen(model)


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_that_is_removed_leaves_a_parameter(norm):
    model = tenon.torch.freeze(NORMS[norm](layer()))
    check(model)
    remove = nn.utils.remove_weight_norm if norm == "hook" else nn.utils.parametrize.remove_parametrizations
    remove(model, "weight")
    assert isinstance(model.weight, nn.Parameter)
    fused_step(model)
    check(model)


def test_a_frozen_weight_that_is_replaced_or_moved_is_seen():
    model = tenon.torch.freeze(layer())
    check(model)
    model.weight.data = torch.randn_like(model.weight)
    check(model)
    tenon.torch.freeze(model).weight.share_memory_()
    assert not is_frozen(model)


def test_freezing_again_takes_the_present_weights():
    model = tenon.torch.freeze(layer())
    check(model)
    fused_step(model)
    check(tenon.torch.freeze(model))


CLONES = [copy.deepcopy, lambda model: torch.optim.swa_utils.AveragedModel(model).module]


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("norm", [None, *NORMS])
def test_a_copy_of_a_frozen_model_is_an_ordinary_one(norm, clone):
    model = tenon.torch.freeze(NORMS[norm](layer()) if norm else layer())
    assert not is_frozen(clone(model))
    assert is_frozen(model)


def test_a_pickle_of_a_frozen_model_does_not_need_tenon():
    assert b"tenon" not in pickle.dumps(tenon.torch.freeze(NORMS["hook"](layer())))


@pytest.mark.parametrize("norm", [None, "hook"])  # PyTorch's own parametrizations are cycles.
def test_a_dropped_model_is_freed_at_once(norm):
    gc.disable()
    try:
        model = tenon.torch.freeze(nn.Sequential(NORMS[norm](layer()) if norm else layer()))
        check(model)
        assert tenon.cache_bytes() > 0
        storages = [weakref.ref(each.untyped_storage()) for each in (model[0].weight, *model.parameters())]
        del model
        assert tenon.cache_bytes() == 0
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


@pytest.mark.parametrize(("weights", "least", "most"), [("exact", 0, 1e-5), ("bf16", 1e-5, 1e-2), ("int8", 1e-5, 2e-2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_rounded_lstm_weights(weights, least, most, mode):
    for model, x in [(nn.LSTM(24, 64, 2, proj_size=32), X[0, :6]), (nn.LSTMCell(24, 64), X[0, 0])]:
        expected = model(x)[0]
        with enabled(), mode():
            error = (tenon.torch.freeze(model, weights=weights)(x)[0] - expected).abs().max() / expected.abs().max()
            assert least <= error <= most
            assert_same(model.train()(x)[0].detach(), expected.detach())
        assert tenon.stats() == {"lstm": 2}


def test_unknown_storage():
    with pytest.raises(ValueError, match="weights is 'int4'"):
        tenon.torch.freeze(layer(), weights="int4")
