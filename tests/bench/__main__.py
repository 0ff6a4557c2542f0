"""Times Tenon beside its peers. docs/performance.md gives the method."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

from bench import cases, report, suites
from bench.harness import Harness

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "docs/performance.md", ROOT / "README.md")
WORKER_ENV = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy only prepares data,
    "NUMPY_MADVISE_HUGEPAGE": "0",  # on the pages that any other allocator would give.
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "JAX_PLATFORMS": "cpu",
}
HOSTS = {"PyTorch": "torch", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "MNN": "mnn", "JAX": "jax"}


def parse_arguments():
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add("-s", "--suite", help="a regular expression for the suites' whole names; add _avx2 to hold all to AVX2")
    add("-c", "--case", default="", help="a regular expression to find in a case's name/layout/dtype")
    add("-w", "--who", default=".*", help="a regular expression for the contenders' whole names")
    add("-k", "--keep-peers", action="store_true", help="time a peer only where the results have no time for it yet")
    add("--resume", action="store_true", help="time only the cases for which a chosen contender has no time yet")
    add("--list", action="store_true", help="list the suites and their contenders")
    add("--workloads", type=Path, default=Path(__file__).with_name("workloads.json"), help="another workload file")
    add("--seed", type=int, default=1, help="of the random shapes")
    add("--count", type=int, help="of each sweep's random shapes (default: 10 to 50, by suite)")
    add("--threads", type=int, default=2, help="the CPUs that every contender gets (default: 2)")
    add("--rounds", type=int, help="of timing; more are steadier (default: 3 to 15, by suite)")
    add("--build", type=Path, default=ROOT / "build", help="the build folder")
    add("--baseline", type=Path, help="the lib folder of another build, whose kernels are timed too")
    add("--json", type=Path, help="the file to merge the results into (default: bench.json in the build folder)")
    add("--publish", action="store_true", help="merge into docs/performance.json, and rewrite the pages' tables")
    arguments = parser.parse_args()
    arguments.publish |= arguments == parser.parse_args([f"--build={arguments.build}"])
    arguments.json = arguments.json or (
        ROOT / "docs/performance.json" if arguments.publish else arguments.build / "bench.json"
    )
    if not 1 <= arguments.threads <= len(os.sched_getaffinity(0)):
        parser.error(
            f"--threads is {arguments.threads}; it must be from 1 to {len(os.sched_getaffinity(0))}, the usable CPUs"
        )
    return arguments


def describe_machine(threads):
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = f"{info.get('model name', 'A CPU')} (family {info.get('cpu family')}, model {info.get('model')})"
    versions = [f"{name} {found.version}" for name, package in HOSTS.items() for found in distributions(name=package)]
    return f"{cpu}, {threads} threads; {', '.join(versions)}."


def load(path, machine):
    """Times from another machine, or from other releases of the peers, cannot be compared with new ones."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    return saved if saved.pop("machine", None) == machine else {}


def save(path, results, machine):
    """One line for each case."""

    def lines(rows):
        rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.4g}"))
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in rounded.items())

    parts = [f' "{name}": {{\n{lines(rows)}\n }}' for name, rows in results.items() if rows]
    path.write_text("{\n" + ",\n".join([f' "machine": {json.dumps(machine)}', *parts]) + "\n}\n")


def to_time(suite, case, row, arguments):
    """The contenders to time on a case whose earlier figures are `row`."""
    chosen = {who: contender for who, contender in suite.entered(case).items() if re.fullmatch(arguments.who, who)}
    missing = {who for who in chosen if who not in row or "error" in row[who]}
    if arguments.resume and not missing:
        return {}
    return {who: c for who, c in chosen.items() if not arguments.keep_peers or who in missing or "tenon" in who}


def run(jobs, arguments, results):
    """Merges into `results`."""
    env = WORKER_ENV | {"BENCH_BUILD": str(arguments.build.resolve())}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), str(arguments.build.resolve() / "python")])
    if names := {case.spec.get("model", case.name) for _, _, case in jobs if case.op == "model"}:
        subprocess.run([sys.executable, "-m", "bench.models", *names], env=os.environ | env, check=True)
    start = time.monotonic()
    with Harness(env) as harness:
        for done, (name, suite, case) in enumerate(jobs, 1):
            rows = results.setdefault(name, {})
            if not (timed := to_time(suite, case, rows.get(case.key, {}), arguments)):
                continue
            figures = harness.measure(case, suite, timed, arguments.rounds or suite.rounds)
            rows[case.key] = rows.get(case.key, {}) | figures
            cells = [
                f"{who} {report.number(f.get('ms')) or 'FAILED: ' + f['error']}" for who, f in figures.items() if f
            ]
            cells += [f"({who} was declined)" for who, f in figures.items() if f.get("declined")]
            progress = f"[{done}/{len(jobs)} {time.monotonic() - start:.0f}s]"
            print(f"{progress} {name} {case.key}: {'  '.join(cells)}", file=sys.stderr, flush=True)


def main():
    arguments = parse_arguments()
    known = suites.build(cases.load(arguments.workloads), arguments.seed, arguments.count, arguments.baseline)
    chosen = {
        name: suite
        for name, suite in known.items()
        if (suites.in_whole_run(name) if arguments.suite is None else re.fullmatch(arguments.suite, name))
    }
    if arguments.list:
        for name, suite in chosen.items():
            print(f"{name:20}{len(suite.cases):4} cases: {' '.join(suite.contenders)}")
        return 0
    jobs = [(name, s, case) for name, s in chosen.items() for case in s.cases if re.search(arguments.case, case.key)]
    if not jobs and not arguments.publish:
        return "No case matches; --list shows the suites."
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    machine = describe_machine(arguments.threads)
    saved = load(arguments.json, machine)
    results = {name: saved.get(name, {}) for name in known}
    if arguments.publish:  # without the cases that these suites no longer have, such as those of another seed
        for name, suite in chosen.items():
            results[name] = {case.key: results[name][case.key] for case in suite.cases if case.key in results[name]}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    interrupted = False
    try:
        run(jobs, arguments, results)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        save(arguments.json, results, machine)
    shown = {}
    for name, _, case in jobs:
        if case.key in results[name]:
            shown.setdefault(name, {})[case.key] = results[name][case.key]
    tables = [*(report.by_case(*item) for item in shown.items()), report.summary(shown or results, aligned=True)]
    print(*tables, f"All figures: {arguments.json}", sep="\n\n")
    for page in PAGES if arguments.publish else ():
        report.update_page(page, results, machine)
    failed = sum("error" in figures for rows in shown.values() for row in rows.values() for figures in row.values())
    return "Interrupted; --resume goes on." if interrupted else f"{failed} contenders failed." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
