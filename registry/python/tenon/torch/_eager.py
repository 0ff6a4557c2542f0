"""Keeps torch.compile out of Python code that runs inside a kernel."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """As torch.compiler.disable, but at little cost per call and without the second that importing Dynamo takes."""
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
        return function

    def unwatched(*args: Any, **kwargs: Any) -> Any:  # PyTorch 2.6 can skip a frame, but not those that it calls.
        watcher = eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            eval_frame.set_eval_frame(watcher)

    vars(eval_frame)["skip_code"](unwatched.__code__)
    return cast(Function, unwatched)
