"""What is computed: the cases of a workload file."""

import json
import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    spec: dict
    layout: str = "cf"  # or "cl"; for a conversion, that of its result
    dtype: str = "f32"

    def __getitem__(self, key):
        return self.spec[key]

    @property
    def key(self):
        return f"{self.name}/{self.layout}/{self.dtype}"

    def with_spec(self, **changes):
        return replace(self, spec=self.spec | changes)


def conv_case(spec, layout="cf", op="conv"):
    rank = len(spec["kernel"])
    defaults = {"stride": [1] * rank, "padding": [0] * rank, "dilation": [1] * rank, "groups": 1}
    return Case(op, spec["name"], defaults | spec, layout)


def deconv_case(spec, layout="cf"):
    return conv_case({"output_padding": [0] * len(spec["kernel"])} | spec, layout, "deconv")


def geometry(case):
    names = ("stride", "padding", "output_padding", "dilation", "groups")
    return {name: case[name] for name in names if name in case.spec}


def y_shape(case):
    """Of a convolution of either kind."""
    axes = list(zip(case["x"][2:], *(case[name] for name in ("kernel", "stride", "padding", "dilation")), strict=True))
    if case.op == "conv":
        sizes = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in axes]
    else:
        sizes = [(n - 1) * s + (k - 1) * d + 1 - 2 * p for n, k, s, p, d in axes]
        sizes = [size + extra for size, extra in zip(sizes, case["output_padding"], strict=True)]
    return [case["x"][0], case["out_channels"], *sizes]


def weight_shape(case):
    inputs, outputs = case["x"][1], case["out_channels"]
    first, second = (outputs, inputs) if case.op == "conv" else (inputs, outputs)
    return [first, second // case["groups"], *case["kernel"]]


def lstm_case(spec):
    spec = {"projection": 0} | spec
    derived = {"directions": 2 if spec.get("bidirectional") else 1, "output": spec["projection"] or spec["hidden"]}
    return Case("lstm", spec["name"], spec | derived)


def lstm_weight_shapes(case, layer):
    """In PyTorch's order."""
    gates, width = 4 * case["hidden"], case["directions"] * case["output"] if layer else case["input"]
    shapes = {
        "weight_ih": (gates, width),
        "weight_hh": (gates, case["output"]),
        "bias_ih": (gates,),
        "bias_hh": (gates,),
    }
    return shapes | ({"weight_hr": (case["projection"], case["hidden"])} if case["projection"] else {})


def lstm_weight_count(case):
    shapes = (shape for layer in range(case["layers"]) for shape in lstm_weight_shapes(case, layer).values())
    return case["directions"] * sum(map(math.prod, shapes))


def pool_case(spec, layout="cf"):
    """`x` is the pooled shape and `full` the unpooled one."""
    size = [(n - 1) * s + k for n, s, k in zip(spec["x"][2:], spec["stride"], spec["kernel"], strict=True)]
    spec = spec | {"full": spec["x"][:2] + spec.get("output_size", size)}
    return Case(spec.get("op", "unpool"), spec["name"], spec, layout, spec.get("dtype", "f32"))


def multiply_adds(case):
    """Of the plain algorithm, taps on the padding included."""
    if case.op == "lstm":
        return case["steps"] * case["batch"] * lstm_weight_count(case)
    batch, _, *sizes = y_shape(case) if case.op == "conv" else case["x"]
    return batch * math.prod(sizes) * math.prod(weight_shape(case))


def load(path):
    """Returns the cases by section. A workload file may leave any section out."""
    sections = json.loads(path.read_text())
    readers = {
        "conv": conv_case,
        "conv_plain": conv_case,
        "deconv": deconv_case,
        "deconv_awkward": deconv_case,
        "lstm": lstm_case,
        "unpool": pool_case,
        "pool_awkward": pool_case,
        "reorder": lambda spec: Case("convert", spec["name"], spec),
    }
    listed = {name: [read(spec) for spec in sections.get(name, [])] for name, read in readers.items()}
    streaming = [readers[name](spec) for name, specs in sections.get("streaming", {}).items() for spec in specs]
    return listed | {"streaming": streaming}
