"""Tenon under JAX on the CPU: `enable()` for unchanged programs, and the operators as JAX functions.

The functions take the arguments of `tenon.conv` and its siblings. A JAX array has no strides, so `channels_last` says
that arrays are (N, spatial..., C).
"""

import jax

if jax.__version_info__ < (0, 10):
    raise ImportError(f"jax is version {jax.__version__}; Tenon needs 0.10 or later")

from tenon.jax._conv import conv, conv_transpose
from tenon.jax._functions import lstm, max_pool, max_unpool
from tenon.jax._lax import disable, enable, is_enabled

__all__ = ["conv", "conv_transpose", "disable", "enable", "is_enabled", "lstm", "max_pool", "max_unpool"]
