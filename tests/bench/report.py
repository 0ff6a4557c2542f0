"""Results as Markdown tables. Results are {suite: {case: {contender: {figure: value}}}}."""

import re
from itertools import compress
from statistics import geometric_mean, median

from bench.measures import COMPILERS, GROUPS, LEAST_NOISE, RUNTIMES, STOCK, Ratio, figure, ratio
from bench.models import MODELS
from bench.suites import PEERS

ISAS = {"": "", "_avx2": "AVX2"}  # a suite's suffix, and its label
MODEL_SUITES = ("models", "models_unseen", "models_other")
# Each way to use Tenon on a whole model, and whom it is compared with.
WAYS = {
    "In ONNX Runtime": (RUNTIMES, "tenon_onnx"),
    "`enable()`": (STOCK, "tenon_enable"),
    "`torch.compile`": (COMPILERS, "tenon_compile"),
}
MODEL_CONTENDERS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "mnn": "MNN",
    "tenon_onnx": "Tenon in ONNX Runtime",
    "pytorch": "PyTorch",
    "inductor": "Inductor",
    "tenon_enable": "Tenon, `enable()`",
    "tenon_compile": "Tenon, compiled",
}


def number(value):
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 99.9 else f"{value:#.3g}"


def table(header, rows, aligned=False):
    """Without its empty columns."""
    if not rows:
        return ""
    lines = (header, ["---", *["--:"] * (len(header) - 1)], *rows)
    if aligned:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines]
    filled = [any(column) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(compress(line, filled))} |" for line in lines)


def _judged(value, target, at_most):
    missed = target and (value.value > target if at_most else value.value < target)
    return f"**{value}**" if missed else str(value)


def _summary_row(measure, results):
    cells = []
    for suffix in ISAS:
        ratios, text = list(measure.ratios(results, suffix).values()), ["", ""]
        if ratios:
            mean = Ratio(geometric_mean(r.value for r in ratios), min(LEAST_NOISE, ratios[0].noise))
            worst = (max if measure.at_most else min)(ratios, key=lambda r: r.value)
            text = [_judged(mean, measure.mean, measure.at_most), _judged(worst, measure.each, measure.at_most)]
        if failed := measure.failures(results, suffix):
            text[1] += f" **({failed} failed)**"
        cells += text
    targets = (f"{measure.mean:g}x" if measure.mean else "", f"each {measure.each:g}x" if measure.each else "")
    target = ", ".join(filter(None, targets))
    return any(cells) and [measure.title, "≤ " * bool(measure.at_most and target) + target, *cells]


def summary(results, aligned=False):
    tables = []
    for title, measures in GROUPS.items():
        rows = [row for measure in measures if (row := _summary_row(measure, results))]
        tables.append(table([title, "Target", "Mean", "Worst", "AVX2 mean", "AVX2 worst"], rows, aligned))
    return "\n\n".join(filter(None, tables))


def _speed_up(row, above, below):
    return "failed" if figure(row, f"{below}.error") else str(ratio(row, above, below) or "")


def by_case(name, rows):
    """Every contender's time, and how much faster Tenon is than the best of those it is compared with."""
    names = list(dict.fromkeys(who for row in rows.values() for who in row))
    ways = WAYS if "tenon" not in names else {"Speed-up": ((*PEERS, "jax"), "tenon"), "/ MNN": (("mnn",), "tenon")}
    lines = [
        [key, *(number(figure(row, who)) for who in names), *(_speed_up(row, *way) for way in ways.values())]
        for key, row in rows.items()
    ]
    return table([f"{name}, ms", *names, *ways], lines, aligned=True)


def _title(key):
    name = key.partition("/")[0]
    return MODELS[name].title if name in MODELS else f"{name.partition('_')[0].title()}, three sentences"


def _speed_ups(results, suites):
    header = [" ".join(filter(None, (way, isa and f"({isa})"))) for way in WAYS for isa in ISAS.values()]
    lines = [
        [_title(key)]
        + [_speed_up(results.get(suite + isa, {}).get(key, {}), *way) for way in WAYS.values() for isa in ISAS]
        for suite in suites
        for key in results.get(suite, {})
    ]
    return table(["Model", *header], lines)


def _model_times(results):
    rows = [item for suite in MODEL_SUITES for item in results.get(suite, {}).items()]
    lines = [[_title(key), *(number(figure(row, who)) for who in MODEL_CONTENDERS)] for key, row in rows]
    return table(["ms", *MODEL_CONTENDERS.values()], lines)


def _memory(results):
    sources = {
        "Packed weights of a convolution": ("conv", "tenon.packed_mb"),
        "Packed weights of a transposed convolution": ("deconv", "tenon.packed_mb"),
        "Packed weights of an LSTM": ("lstm", "tenon.packed_mb"),
        "A small U-Net's growth over 1,000 sizes, with Tenon": ("models_sizes", "tenon.growth_mb"),
        "The same, stock ONNX Runtime": ("models_sizes", "onnxruntime.growth_mb"),
        "A layer's growth over 100 lengths, with Tenon": ("deconv_lengths", "tenon.growth_mb"),
        "The same, stock PyTorch": ("deconv_lengths", "pytorch.growth_mb"),
    }
    lines = []
    for title, (suite, name) in sources.items():
        if sizes := [size for row in results.get(suite, {}).values() if (size := figure(row, name)) is not None]:
            lines.append([title, f"{median(sizes):.1f}", f"{max(sizes):.1f}"])
    return table(["MB", "Median", "Most"], lines)


def update_page(path, results, machine):
    """Rewrites what stands between each <!-- table NAME --> and the next <!-- end -->."""
    tables = {
        "machine": machine,
        "headline": _speed_ups(results, MODEL_SUITES[:1]),
        "models": _speed_ups(results, MODEL_SUITES),
        "model_times": _model_times(results),
        "summary": summary(results),
        "memory": _memory(results),
    }
    pattern = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    path.write_text(pattern.sub(lambda m: f"{m[1]}{tables[m[2]] or 'Not measured.'}\n{m[3]}", path.read_text()))
