"""What the plugins ran and declined in this process, through any adapter."""

import sys

from tenon import _core

_HOSTS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "jax": "JAX"}
_NOTES = ("session", "region", "cache")  # Rows of these names are about no single operator.


def stats() -> dict[str, int]:
    """Map each operator's name to the number of calls that a plugin ran."""
    return {name: calls for name, reason, calls, _ in _core.stat_rows() if not reason}


def reset_stats() -> None:
    """Start the counts of `stats` and `report` again."""
    _core.reset_stats()


def _times(ran: list[tuple[str, int, int]]) -> list[str]:
    first = {name: (calls, ns) for name, _, calls, ns in _core.first_call_rows()}
    lines = [f"{'ran':<24}{'calls':>10}{'total ms':>12}{'first calls':>13}{'their ms':>12}{'mean us of the rest':>21}"]
    for name, calls, ns in ran:
        first_calls, first_ns = first.get(name, (0, 0))
        mean = f"{(ns - first_ns) / (calls - first_calls) / 1e3:.1f}" if calls > first_calls else "-"
        lines.append(f"{name:<24}{calls:>10}{ns / 1e6:>12.3f}{first_calls:>13}{first_ns / 1e6:>12.3f}{mean:>21}")
    return lines


def _attachments(has_session: bool) -> dict[str, str]:
    """Map each host that the program has imported to how Tenon is attached to it, or to "" if it is not."""
    other_ways = {
        "torch": "to what torch.compile gives it" if "tenon.torch._backend" in sys.modules else "",
        "onnxruntime": "to the sessions that name its provider" if has_session else "",
    }
    adapters = {host: sys.modules.get(f"tenon.{host}") for host in _HOSTS if host in sys.modules}
    return {
        host: "by enable()" if getattr(adapter, "is_enabled", bool)() else other_ways.get(host, "")
        for host, adapter in adapters.items()
    }


def report() -> str:
    """Return the time spent in each operator, the declined calls with their reasons, and which hosts are attached."""
    rows = sorted(_core.stat_rows(), key=lambda row: (-row[3], -row[2]))
    ran = [(name, calls, ns) for name, why, calls, ns in rows if not why]
    declined = [f"{name:<24}{calls:>10}  {why}" for name, why, calls, _ in rows if why and name not in _NOTES]
    notes = [f"{name}: {why}" + f" ({calls} times)" * (calls > 1) for name, why, calls, _ in rows if name in _NOTES]
    attachments = _attachments(any(row[0] == "session" for row in rows))
    for host, how in attachments.items():
        state = f"attached {how}" if how else f"not attached; call tenon.{host}.enable(), or use `tenon run`"
        notes.append(f"{_HOSTS[host]}: {state}")
    if not ran:
        idle = "Tenon has run no call" + ": it is attached, but has had nothing to take" * any(attachments.values())
        notes.append(idle if attachments else f"{idle}, and this process has imported none of its hosts")
    sections = [_times(ran) if ran else [], declined and [f"{'declined':<24}{'calls':>10}  reason", *declined], notes]
    return "\n\n".join("\n".join(section) for section in sections if section)
