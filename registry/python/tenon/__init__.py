"""Fast convolution, transposed convolution, LSTM, pooling and format conversion for any DLPack array."""

import importlib
from types import ModuleType

from tenon._arrays import (
    Blocked,
    LSTMWeights,
    Quantization,
    avg_unpool,
    conv,
    conv_transpose,
    convert,
    lstm,
    max_pool,
    max_unpool,
)
from tenon._core import __version__, cache_bytes, get_num_threads, set_cache_limit, set_num_threads
from tenon._stats import report, reset_stats, stats

__all__ = [
    "Blocked",
    "LSTMWeights",
    "Quantization",
    "__version__",
    "avg_unpool",
    "cache_bytes",
    "conv",
    "conv_transpose",
    "convert",
    "get_num_threads",
    "lstm",
    "max_pool",
    "max_unpool",
    "report",
    "reset_stats",
    "set_cache_limit",
    "set_num_threads",
    "stats",
]


def __getattr__(name: str) -> ModuleType:
    """Import an adapter, and with it its framework, on first use."""
    if name in ("torch", "onnxruntime", "jax"):
        return importlib.import_module(f"tenon.{name}")
    raise AttributeError(f"module 'tenon' has no attribute {name!r}")
