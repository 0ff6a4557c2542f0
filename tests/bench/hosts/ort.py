"""ONNX Runtime, stock or with Tenon's provider."""

import itertools
import random

from bench import models
from bench.hosts import THREADS, declined, graphs, hide_avx512
from bench.worker import memory_mb

hide_avx512()
import onnxruntime  # noqa: E402


def _session(model, use_tenon):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    providers = ["CPUExecutionProvider"]
    if use_tenon:
        import tenon.onnxruntime

        providers = tenon.onnxruntime.providers()
    return onnxruntime.InferenceSession(model, options, providers=providers)


def _prepare(model, feeds, outputs, *, kernel=False, use_tenon=False):
    session = _session(model, use_tenon)
    if not kernel:
        return lambda: session.run(None, feeds)[0]
    binding, first = session.io_binding(), next(iter(outputs.values()))
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call(keep=(feeds, outputs)):
        session.run_with_iobinding(binding)
        return first

    return call


conv, lstm, pool, unpool = (
    graphs.contender(build, _prepare) for build in (graphs.conv, graphs.lstm, graphs.pool, graphs.unpool)
)
deconv = conv


def _growth_mb(session, name, count):
    """Over that many image sizes, after the first tenth of them. None is larger than the one that was timed."""
    batch, channels, *sides = models.MODELS[name].shape
    sizes = random.Random(0).sample(list(itertools.product(*(range(4, side + 1, 2) for side in sides))), count)
    marks = []
    for size in sizes:
        session.run(None, {"x": models.example(name, (batch, channels, *size))})
        marks.append(memory_mb("RssAnon"))
    return {"growth_mb": marks[-1] - marks[count // 10]}


def model(case, inputs, *, use_tenon=False):
    path, runs = graphs.whole_model(case)

    def set_up():
        session = _session(path, use_tenon)

        def facts():
            growth = _growth_mb(session, case.name, case["sizes"]) if "sizes" in case.spec else {}
            return declined(use_tenon) | {"weights_mb": path.stat().st_size / 2**20} | growth

        def call():
            return [session.run(None, feeds)[-1] for feeds in runs]

        call.facts = facts
        yield call

    return set_up()
