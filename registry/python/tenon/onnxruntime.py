"""Tenon as an execution provider: `InferenceSession(model, providers=tenon.onnxruntime.providers())`."""

import contextlib
import ctypes
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tenon import _core

__all__ = ["NAME", "disable", "enable", "is_enabled", "library_path", "providers"]

NAME = "TenonExecutionProvider"
_STOCK = "CPUExecutionProvider"
_RELEASE = tuple(int(part) for part in ort.__version__.split(".")[:2])
_enabled = False


def providers() -> list[str]:
    """Tenon, and then the stock provider for the nodes that Tenon leaves."""
    return [NAME, _STOCK]


def library_path() -> Path:
    """The provider's shared library, for a C or C++ program to register."""
    return Path(_core.__file__).parent / "libtenon_onnxruntime.so"


def enable() -> None:
    """Put Tenon into every later session: ahead of the stock provider, and behind any other that the session lists."""
    global _enabled
    _enabled = True


def disable() -> None:
    """Leave later sessions as they are written, and free the packed forms of weights that were fed."""
    global _enabled
    _enabled = False
    _core.forget_hashed()


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _enabled


def _has_tenon(options: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # No such entry: no earlier session has used these options.
        return bool(options.get_session_config_entry("tenon.added"))
    return False


def _add_to_options(options: Any, chosen: dict[str, dict[str, str]]) -> None:
    """Release 1.24 takes a plugin only through a session's options."""
    if _has_tenon(options):
        return
    options.add_session_config_entry("tenon.added", "1")
    for name, settings in chosen.items():
        if name == NAME:
            options.add_provider_for_devices([next(d for d in ort.get_ep_devices() if d.ep_name == NAME)], settings)
        elif name != _STOCK:
            options.add_provider(name, settings)


def _with_tenon(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Each provider's settings, in order. Behind the stock provider, which takes every node, Tenon would get none."""
    known = [NAME, *ort.get_available_providers()]
    names, settings = check_and_normalize_provider_args(providers, provider_options, known)
    chosen = {NAME: {}, **dict(zip(names, settings, strict=True))}
    stock = names.index(_STOCK) if _STOCK in names else len(names)
    return {name: chosen[name] for name in [*names[:stock], NAME, *names[stock:]]}


def _wants_tenon(session: Any, providers: Any) -> bool:
    if NAME in [entry[0] if isinstance(entry, tuple) else entry for entry in providers or []]:
        return True
    if not _enabled or (providers and providers is getattr(session, "_fallback_providers", None)):
        return False
    options = session._sess_options
    if providers or not options or not options.has_providers():
        return True
    if not _has_tenon(options):
        _core.note_declined("session", "enable() cannot add to providers that were set through SessionOptions")
    return False


def _wrap_creation() -> None:
    create = ort.InferenceSession._create_inference_session

    def create_with_tenon(session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
        if _wants_tenon(session, providers):
            chosen = _with_tenon(providers, provider_options)
            if session._sess_options and session._sess_options.optimized_model_filepath:
                chosen[NAME].setdefault("regions", "0")  # ONNX Runtime cannot save fused nodes.
            providers, provider_options = list(chosen), list(chosen.values())
            if _RELEASE == (1, 24):
                session._sess_options = session._sess_options or ort.SessionOptions()
                _add_to_options(session._sess_options, chosen)
                providers = provider_options = None
        try:
            create(session, providers, provider_options, *rest)
        except RuntimeError as error:  # ONNX Runtime would print this type, and go on without Tenon.
            _, is_wrong_option, rest_of_message = str(error).partition(f"INVALID_ARGUMENT : {NAME}")
            if is_wrong_option:
                raise InvalidArgument(NAME + rest_of_message.rstrip()) from None
            raise

    ort.InferenceSession._create_inference_session = create_with_tenon


def _register() -> None:
    if _RELEASE < (1, 24):
        raise ImportError(f"onnxruntime is version {ort.__version__}; Tenon needs 1.24 or later")
    ctypes.CDLL(str(library_path())).tenon_onnxruntime_use_registry(ctypes.c_void_p(_core.registry))
    ort.register_execution_provider_library(NAME, str(library_path()))
    _wrap_creation()


_register()
