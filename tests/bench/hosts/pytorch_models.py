"""Whole models in PyTorch. `use` is as in pytorch_user, and `backend` names one of torch.compile."""

import importlib

import torch

import tenon.torch
from bench import models
from bench.hosts import declined
from bench.hosts.pytorch import to_numpy
from bench.hosts.pytorch_user import attach

__all__ = ["model", "to_numpy"]

for _name in ("torch._inductor.compile_fx", *models.PACKAGES):  # once, and not in each worker
    importlib.import_module(_name)


def _training_step(module, x):
    """Forward, a squared loss, backward and the optimizer. The output and the first weight's gradient are checked."""
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-4, momentum=0.9)
    first = next(weight for weight in module.parameters() if weight.ndim > 1)

    def step():
        optimizer.zero_grad()
        y = module(x)
        y.square().mean().backward()
        optimizer.step()
        return y.detach(), first.grad

    return step


def model(case, inputs, *, use="stock", backend=None, frozen=False):
    module, x = models.in_pytorch(case.name)
    train = "train" in case.spec
    torch.set_grad_enabled(train)

    def set_up():
        attach(use, module.train(train))
        # A model with nothing for Tenon goes to Inductor whole, and so gets the same settings on both sides.
        idle = not any(isinstance(layer, torch.nn.modules.conv._ConvNd) for layer in module.modules())
        torch._inductor.config.freezing = frozen and (backend == "inductor" or idle)
        if frozen and backend == "tenon":
            tenon.torch.freeze(module)
        forward = torch.compile(module, backend=backend) if backend else module
        call = _training_step(module, x) if train else lambda: [forward(x)]
        call.facts = lambda: declined(use != "stock" or backend == "tenon")
        yield call

    return set_up()
