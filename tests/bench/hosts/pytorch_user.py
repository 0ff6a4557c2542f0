"""PyTorch as users run it. `use` is "stock", "enable", "freeze", or "functions" for Tenon's own array functions."""

import functools
import math
import random

import torch
from torch import nn

import tenon.torch
from bench import cases, data
from bench.hosts import declined, pytorch
from bench.hosts.pytorch import from_numpy, to_numpy
from bench.worker import memory_mb, seconds_of

__all__ = ["conv", "deconv", "lstm", "pool", "to_numpy", "unpool"]


def attach(use, module):
    """Stock gets the allocator's state that `enable()` leaves, so that a ratio is the kernels' own."""
    tenon.torch.enable()
    if use not in ("enable", "freeze"):
        tenon.torch.disable()
    if use == "freeze":
        tenon.torch.freeze(module)


def _user(build):
    """`build` returns a module, its arguments, and the same call by Tenon's own function."""

    @pytorch.contender
    def set_up(case, use, train=False, lengths=False, **tensors):
        module, arguments, function = build(case, **tensors)
        torch.set_grad_enabled(train)
        module.train(train)
        attach(use, module)
        forward = function if use == "functions" else functools.partial(module, *arguments)
        call = _training_step(forward, arguments[0], module) if train else lambda: _flatten(forward())
        call.facts = lambda: declined(use != "stock") | (_new_lengths(module, *arguments) if lengths else {})
        return call

    return set_up


def _flatten(result):
    if isinstance(result, tuple) and isinstance(result[-1], tuple):
        return result[0], *result[1]
    return result if isinstance(result, tuple) else [result]


def _training_step(forward, x, module):
    """All gradients. One value of each weight changes after every step, which is enough to make any cache stale."""
    leaves = [x.requires_grad_(), *module.parameters()]
    corners = [weight.detach().as_strided([1], [1]) for weight in leaves[1:]]
    dy = None

    def step():
        nonlocal dy
        y = _flatten(forward())[0]
        if dy is None:
            dy = from_numpy(data.noise(y.shape, layout="cf" if y.is_contiguous() else "cl", seed=99))
        gradients = torch.autograd.grad(y, leaves, dy)
        torch._foreach_mul_(corners, 1.0001)
        return y, *gradients

    return step


def _new_lengths(module, x):
    """A pass over 100 lengths that are new, and then the same pass again."""
    length = x.shape[-1]
    lengths = random.Random(0).sample(range(length // 2 + 1, max(3 * length // 2, length // 2 + 101)), 100)
    flat = x.flatten().repeat(math.ceil(max(lengths) / length))
    inputs = [flat[: x.numel() // length * n].view(*x.shape[:2], n) for n in lengths]

    def one_pass():
        return sum(seconds_of(functools.partial(module, x)) for x in inputs) * 1e3, memory_mb("RssAnon")

    before = memory_mb("RssAnon")
    (new_ms, after), (repeated_ms, _) = one_pass(), one_pass()
    return {"new_ms": new_ms, "repeated_ms": repeated_ms, "growth_mb": after - before}


@_user
def conv(case, x, weight, bias):
    transposed, geometry = case.op == "deconv", cases.geometry(case)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{x.ndim - 2}d")
    module = kind(x.shape[1], case["out_channels"], case["kernel"], **geometry, device="meta")
    weight = weight.contiguous(memory_format=pytorch.memory_format(case))
    module.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return module, [x], lambda: (tenon.conv_transpose if transposed else tenon.conv)(x, weight, bias, **geometry)


deconv = conv


@_user
def lstm(case, x, h0, c0, cells):
    options = {"proj_size": case["projection"], "bidirectional": case["directions"] == 2}
    module = nn.LSTM(case["input"], case["hidden"], case["layers"], **options, device="meta")
    weights = [weight for cell in cells for weight in cell.values()]
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)), assign=True)
    arguments = (x, [list(cell.values()) for cell in cells], (h0, c0))
    return module, [x, (h0, c0)], lambda: tenon.lstm(*arguments, bidirectional=options["bidirectional"])


@_user
def pool(case, x):
    module = getattr(nn, f"MaxPool{x.ndim - 2}d")(case["kernel"], case["stride"], return_indices=True)
    return module, [x], lambda: tenon.max_pool(x, case["kernel"], case["stride"])


@_user
def unpool(case, x, indices):
    module = getattr(nn, f"MaxUnpool{x.ndim - 2}d")(case["kernel"], case["stride"])
    return module, [x, indices, case["full"][2:]], lambda: tenon.max_unpool(x, indices, case["full"][2:])
