"""Checks and times one case: each contender in a process of its own, stopped while another has the cores."""

import contextlib
import hashlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from bench import models

ROUND_SECONDS = 0.008
WARM_UP_SECONDS = 0.003
SLOW_CALL_SECONDS = 0.02  # A call this long warms itself up.
LEAST_ROUNDS = 3
HOPELESS = 1.5  # Where only the best peer counts, one that takes this much longer is timed no further.
# Of the largest value, between two results that both round.
TOLERANCE = {"f64": 1e-6, "f32": 1e-4, "bf16": 3e-2, "f16": 1e-2}
# What makes the inputs. A saved digest holds for as long as these stay the same.
INPUT_SOURCES = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("cases", "data", "models"))


@dataclass(frozen=True)
class Contender:
    host: str  # a module of bench.hosts
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    tolerance: float = 0  # if it rounds more than its case's dtype does
    cases: str = ""  # a pattern for the keys of the cases that it runs
    variant: dict = field(default_factory=dict)  # its changes to a case


@dataclass(frozen=True)
class Suite:
    cases: list
    contenders: dict
    env: dict = field(default_factory=dict)
    rounds: int = 5
    seconds: float = 0.15  # A contender that has been timed for this long sits out the rounds after LEAST_ROUNDS.
    peers: tuple = ()  # those of which only the best counts
    oracle: Contender | None = None  # gives the result that all are checked against; by default the first contender

    def entered(self, case):
        return {name: contender for name, contender in self.contenders.items() if re.search(contender.cases, case.key)}


class Worker:
    def __init__(self, forker):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(forker, [b"."], [theirs.fileno()])
        self.connection = Connection(ours.detach())
        self.pid = self.connection.recv()

    def ask(self, request):
        os.kill(self.pid, signal.SIGCONT)
        self.connection.send(request)
        answer = self.connection.recv()
        os.kill(self.pid, signal.SIGSTOP)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.connection.close()


def check(digests, expected, tolerance):
    """A contender may leave out the last outputs, and a limit has none."""
    for number, ((shape, values), (expected_shape, expected_values)) in enumerate(zip(digests, expected, strict=False)):
        if shape != expected_shape:
            raise RuntimeError(f"output {number} has shape {shape}, not {expected_shape}")
        error = np.abs(values - expected_values).max() / np.abs(expected_values).max()
        if not error <= tolerance:
            raise RuntimeError(f"output {number} is wrong by {error:.1e} of its largest value; at most {tolerance:.0e}")


class Harness(contextlib.ExitStack):
    def __init__(self, env):
        super().__init__()
        self.env, self.forkers = env, {}

    def forker(self, contender, env):
        env = env | contender.env
        key = (contender.host, *sorted(env.items()))
        if key not in self.forkers:
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-m", "bench.worker", contender.host, str(theirs.fileno())]
            with theirs:
                process = subprocess.Popen(command, env=os.environ | self.env | env, pass_fds=[theirs.fileno()])
            self.callback(process.wait)
            self.callback(process.kill)
            self.forkers[key] = self.enter_context(ours)
        return self.forkers[key]

    def start(self, stack, case, contender, env):
        """Returns the worker, and its first call's seconds and digests or None if it cannot run the case."""
        worker = stack.enter_context(contextlib.closing(Worker(self.forker(contender, env))))
        return worker, worker.ask((case, contender.options))

    def expected(self, case, oracle, env, digests=None):
        """The oracle's digests, which are saved so that a run without it need not start it."""

        def compute(path):
            with contextlib.ExitStack() as stack:
                path.write_bytes(pickle.dumps(digests or self.start(stack, case, oracle, env)[1][1]))

        key = hashlib.sha256(INPUT_SOURCES + repr((case, oracle.host, oracle.options)).encode()).hexdigest()
        return pickle.loads(models.cached(f"digests/{key}", compute).read_bytes())

    def measure(self, case, suite, timed, rounds):
        """Returns the figures, or the "error", of each contender in `timed`."""
        results, workers, times = {}, {}, {}
        oracle = suite.oracle or next(iter(suite.entered(case).values()))

        @contextlib.contextmanager
        def attempt(name):
            try:
                yield
            except (RuntimeError, EOFError, OSError) as error:
                results[name] = {"error": str(error) or "its process ended"}
                times.pop(name, None)

        def sits_out(name, done):
            best_peer = min((min(times[peer]) for peer in suite.peers if times.get(peer)), default=np.inf)
            hopeless = done and name in suite.peers and min(times[name]) > HOPELESS * best_peer
            return hopeless or (done >= LEAST_ROUNDS and sum(times[name]) > suite.seconds * rounds / suite.rounds)

        with contextlib.ExitStack() as stack:
            for name, contender in timed.items():
                with attempt(name):
                    own_case = case.with_spec(**contender.variant)
                    workers[name], ready = self.start(stack, own_case, contender, suite.env)
                    results[name] = {}  # which it stays if the contender has no such operator
                    if ready:
                        first_seconds, digests = ready
                        expected = self.expected(own_case, oracle, suite.env, digests if contender == oracle else None)
                        check(
                            digests,
                            expected,
                            max(contender.tolerance, case.spec.get("tolerance", TOLERANCE[case.dtype])),
                        )
                        results[name], times[name] = {"first_ms": first_seconds * 1e3}, []
            for done in range(rounds):
                for name in [name for name in times if not sits_out(name, done)]:
                    taken = times[name]
                    slow = min(taken) > SLOW_CALL_SECONDS if taken else case.op == "model"
                    with attempt(name):
                        taken += workers[name].ask((0 if slow else WARM_UP_SECONDS, ROUND_SECONDS))
            for name, taken in list(times.items()):
                low, middle, high = np.percentile(taken, (25, 50, 75)).tolist()
                with attempt(name):
                    results[name] |= {"ms": middle * 1e3, "noise": (high - low) / 2 / middle} | workers[name].ask(None)
        return results
