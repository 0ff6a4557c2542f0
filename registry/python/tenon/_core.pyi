from collections.abc import Callable
from typing import Any

# The address of the process's one TenonRegistry, for adapters that have a C library of their own.
registry: int
__version__: str

def run(
    name: str,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    attrs: dict[str, Any],
    weights_change: bool = False,
    add_to: bool = False,
    unbatched: int = 0,
    /,
) -> tuple[Any, ...]:
    """Run an operator on arguments in the order of its schema, without the GIL.

    An input is None, an array or a Blocked. So is an output, or else a pair (dtype, layout) of names or Nones that
    asks for a fresh one. That is a tensor if the first input is one, and otherwise an object to pass to from_dlpack;
    if it is blocked, it comes paired with its number of channels. The first `unbatched` inputs, which must be
    tensors, and then all fresh outputs, lack a leading dimension of size 1.
    """

def vector(values: bytes, dtype: str, /) -> Any:
    """Return a DLPack array, good for one use, that holds these bytes."""

def infer(
    name: str,
    inputs: tuple[tuple[str, tuple[int, ...]] | None, ...],
    outputs: tuple[str | None, ...],
    attrs: dict[str, Any],
    /,
) -> tuple[tuple[str, tuple[int, ...]] | None, ...]:
    """Map the inputs' (dtype, shape) to the outputs'. An output that is wanted is a dtype, or "" for any."""

def stat_rows() -> list[tuple[str, str, int, int]]:
    """Return rows of (operator, reason if declined, calls, nanoseconds)."""

def first_call_rows() -> list[tuple[str, str, int, int]]:
    """As `stat_rows`, of each operator's very first call and of those that packed weights."""

def forget_hashed() -> None:
    """Drop the packed weights that were found by a hash."""

def reset_stats() -> None: ...
def note_declined(name: str, reason: str, /) -> None: ...
def set_cache_limit(limit: int, /) -> None:
    """Set the most bytes that packed weights may take. Past that, weights are read in place or packed by each call."""

def cache_bytes() -> int:
    """Return the bytes that packed weights take now."""

def set_num_threads(count: int, /) -> None:
    """Set how many of Tenon's own threads a call may use; 0 restores the default. The hosts' calls use the hosts'."""

def get_num_threads() -> int:
    """Return that count. By default it obeys the affinity mask, OMP_NUM_THREADS and a cgroup's quota."""

def install_hooks(stock_kernels: Callable[[str], tuple[Callable[..., Any], ...]], /) -> bool:
    """Register the C kernels in PyTorch's dispatcher, or return False if its release is too old for that."""

def remove_hooks() -> None: ...
def hooked() -> dict[str, bool]:
    """Map each ATen operator that has a hook to whether a plugin also has it for CUDA."""

def take(name: str, args: tuple[Any, ...], /) -> Any:
    """Offer a call of an ATen operator to its hook. Return the results, or None if Tenon declines."""

def take_everywhere(on: bool, /) -> None:
    """Let the hooks take calls also outside a scope."""

def swap_scope(scope: int, /) -> int:
    """Set this thread's `enum scope`, and return the one before."""

def taking() -> bool:
    """Tell whether the hooks take this thread's calls now."""

def keep_activations_warm() -> None: ...
def in_eval_mode() -> bool:
    """Tell whether the innermost caller outside PyTorch's and Tenon's plumbing is a module in eval mode."""

def assert_status(status: Any, /) -> None:
    """Queue a device-side assertion that a GPU operator's `status` reports no bad index."""

def freeze(tensor: Any, storage: str, /) -> None:
    """Treat a tensor as constant, and keep it alive, until `thaw`."""

def thaw(tensor: Any, /) -> None: ...
def frozen(tensor: Any, /) -> str | None:
    """Return the `storage` of a frozen tensor."""
