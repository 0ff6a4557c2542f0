"""OpenVINO, held to f32, reading and writing the caller's arrays."""

import sys

from bench.hosts import THREADS, graphs, hide_avx512

hide_avx512()
sys.modules["openvino.tools.ovc"] = None  # The model converter reports its import over the network.
import openvino  # noqa: E402

SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
CORE = openvino.Core()


def _prepare(model, feeds, outputs):
    request = CORE.compile_model(CORE.read_model(model), "CPU", SETTINGS).create_infer_request()
    for name, array in (feeds | outputs).items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    first = next(iter(outputs.values()))

    def call(keep=(feeds, outputs)):
        request.infer(share_outputs=True)
        return first

    return call


conv, lstm = (graphs.contender(build, _prepare) for build in (graphs.conv, graphs.lstm))
deconv = conv


def model(case, inputs):
    path, runs = graphs.whole_model(case)

    def set_up():
        network = CORE.read_model(path)
        request = CORE.compile_model(network, "CPU", SETTINGS).create_infer_request()
        yield lambda: [request.infer(feeds, share_inputs=True)[len(network.outputs) - 1] for feeds in runs]

    return set_up()
