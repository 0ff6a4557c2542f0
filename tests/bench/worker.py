"""The process that imports one framework, and then forks a fresh worker for each case and contender."""

import ctypes
import importlib
import os
import re
import resource
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

PR_SET_PDEATHSIG = 1
SETTLE_SECONDS = 0.1
TRIES = 4 if "MALLOC_MMAP_MAX_" in os.environ else 1


def memory_mb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def seconds_of(call):
    """A warm allocator takes some calls to settle, so under one a call that touched fresh pages is made again."""
    for _ in range(TRIES):
        faults, start = page_faults(), time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        if page_faults() - faults < 32:
            break
    return seconds


def settle(call):
    """Any allocator takes fresh pages for the first few calls, which a short timing would take for the rule."""
    end = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < end:
        faults = page_faults()
        call()
        if page_faults() == faults:
            break


def time_calls(call, seconds):
    """The time of each call, for that long and at least once."""
    end, times = time.perf_counter() + seconds, [seconds_of(call)]
    while time.perf_counter() < end:
        times.append(seconds_of(call))
    return times


def fastest(set_ups, digest):
    """Returns the fastest set-up's call, the seconds from its start to its first result, and that result's digest."""
    tried, start = [], time.perf_counter()
    for call in set_ups:
        outputs = call()
        tried.append((call, time.perf_counter() - start, digest(outputs)))
        del outputs
        start = time.perf_counter()
    if len(tried) > 1:
        tried.sort(key=lambda row: min(time_calls(row[0], 0.012)))
    return tried[0] if tried else (None, None, None)


def serve(host, connection):
    from bench import data

    def digest(outputs):
        arrays = list(map(getattr(host, "to_numpy", data.np.asarray), outputs or ()))
        facts.update(data.error_of(case, arrays[0]) if arrays else {})
        return [data.digest(array, case.layout, "nans" in case.spec) for array in arrays]

    connection.send(os.getpid())
    case, options = connection.recv()
    set_ups, facts = getattr(host, case.op)(case, getattr(data, case.op)(case), **options), {}
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    memory_before = memory_mb("RssAnon")
    call, first_seconds, digests = fastest(set_ups, digest)
    if call and first_seconds < SETTLE_SECONDS:
        settle(call)
    connection.send(call and (first_seconds, digests))
    while request := connection.recv():
        warm_up, seconds = request
        if warm_up:
            time_calls(call, warm_up)
        connection.send(time_calls(call, seconds))
    peak = memory_mb("VmHWM") - memory_mb("RssFile") - memory_before
    connection.send({"peak_mb": peak} | facts | getattr(call, "facts", dict)())


def main(host_name, descriptor):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host = importlib.import_module(f"bench.hosts.{host_name}")
    importlib.import_module("bench.data")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=int(descriptor))
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        connection = Connection(descriptors[0])
        if os.fork() == 0:
            try:
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # or a stopped worker could be left behind
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Inductor waits for its compiler.
                requests.close()
                serve(host, connection)
            except Exception as error:
                connection.send(RuntimeError(f"{type(error).__name__}: {error}"))
            finally:
                signal.pause()  # until the harness, which knows this process by its id, ends it
        connection.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
