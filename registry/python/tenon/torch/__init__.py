"""Runs PyTorch's convolutions, LSTMs, max-pools and unpools in Tenon. Also defines torch.ops.tenon."""

from tenon.torch import _conv_ops, _ops  # noqa: F401
from tenon.torch._compare import compare
from tenon.torch._freeze import freeze, unfreeze
from tenon.torch._hooks import disable, enable, is_enabled

__all__ = ["compare", "disable", "enable", "freeze", "is_enabled", "unfreeze"]
