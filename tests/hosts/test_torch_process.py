"""Signals, threads and forks under tenon.torch.enable()."""

import gc
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from torch_support import enabled

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*fork.*:")


def unpool_step():
    x = torch.randn(2, 4, 16, 16, requires_grad=True)
    return lambda: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).sum().backward()


def volume_step():
    layer, x = nn.ConvTranspose3d(32, 32, 2), torch.randn(2, 32, 3, 3, 3).to(memory_format=torch.channels_last_3d)
    return lambda: layer(x).sum().backward()


def declined_step():
    x = torch.ones(2, 2, 8, 8, dtype=torch.float64)
    return lambda: (F.conv_transpose2d(x, x), F.max_pool2d(x.byte(), 2))


def lstm_step():
    lstm, x = nn.LSTM(8, 32, proj_size=8), torch.randn(20, 2, 8)
    return lambda: lstm(x)[0].sum().backward()


@pytest.mark.parametrize("error", [SystemExit, ValueError])
@pytest.mark.parametrize("make", [unpool_step, volume_step, declined_step, lstm_step])
def test_a_signal_handler_s_exception_arrives(make, error):
    step, handled = make(), []

    def handler(*_):
        handled.append(True)
        raise error("stop")

    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops an exception in a collection's callbacks and finalizers, such as JAX's.
    try:
        with enabled():
            step()
            for microseconds in range(50, 1500, 25):
                handled.clear()
                with pytest.raises(error, match="stop"):
                    signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                    while not handled:
                        step()
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.max_pool2d(torch.ones(1, 1, 256, 256, dtype=torch.uint8), 24, 1),
        lambda: torch.conv_transpose1d(*[torch.ones(1, 1, 2000, dtype=torch.float64)] * 2),
    ],
)
def test_other_threads_run_during_a_declined_call(call):
    """The other thread gets the GIL only when this one lets go of it, and looks if a call is declined by then."""
    inside, seen = True, []

    def watch():
        while inside and not seen:
            seen.extend(row for row in tenon._core.stat_rows() if row[1] and inside)
            time.sleep(1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        with enabled():
            watcher = threading.Thread(target=watch)
            watcher.start()
            for _ in range(20):
                tenon.reset_stats()
                call()
                if seen:
                    break
            inside = False
            watcher.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen


def test_a_forked_child_can_thaw_while_other_threads_serve():
    model, x, serving = tenon.torch.freeze(nn.ConvTranspose1d(2, 2, 2).eval()), torch.ones(1, 2, 2), True

    @torch.no_grad()
    def serve():
        while serving:
            model(x)

    def fork():
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            model.train()
            os._exit(0)
        return os.waitpid(child, 0)[1]

    with enabled():
        threads = [threading.Thread(target=serve) for _ in range(2)]
        for thread in threads:
            thread.start()
        statuses = {fork() for _ in range(30)}
        serving = False
        for thread in threads:
            thread.join()
    assert statuses == {0}


def test_a_gpu_s_status_becomes_an_assertion():
    tenon._core.assert_status(torch.zeros(3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="index is out of range"):
        tenon._core.assert_status(torch.tensor([3, 99, 4]))
