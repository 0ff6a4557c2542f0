"""Results as Markdown tables and as a chart. Results are {suite: {case: {contender: {figure: value}}}}."""

import re
from itertools import compress
from statistics import geometric_mean, median

import numpy as np

from bench.measures import GROUPS, Measure, figure
from bench.suites import MODELS, PEERS, VOICES

MODEL_TITLES = MODELS | {
    name: f"{name.partition('_')[0].title()}, {voice['phonemes']} phonemes, in ONNX Runtime"
    for name, voice in VOICES.items()
}


def number(value):
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 99.9 else f"{value:#.3g}"


def table(header, rows):
    """Without its empty columns."""
    if not rows:
        return ""
    lines = (header, ["---", *["--:"] * (len(header) - 1)], *rows)
    filled = [any(column) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(compress(line, filled))} |" for line in lines)


def _summary_row(measure, results):
    if not (ratios := measure.ratios(results)):
        return None
    mean, worst = geometric_mean(ratios.values()), (max if measure.at_most else min)(ratios, key=ratios.get)
    cells = [measure.title]
    for value, target, note in (
        (mean, measure.mean, ""),
        (ratios[worst], measure.each, f" {worst.removesuffix('/f32')}"),
    ):
        missed = target and (value > target if measure.at_most else value < target)
        bound = f"{'≤ ' * measure.at_most}{target:g}x{' **missed**' * missed}" if target else ""
        cells += [f"{value:.2f}x{note}", bound]
    if failed := sum(any("error" in figures for figures in row.values()) for _, row in measure.rows(results)):
        cells[0] += f" (**{failed} cases failed**)"
    return cells


def summary(results):
    tables = []
    for title, measures in GROUPS.items():
        rows = [row for measure in measures if (row := _summary_row(measure, results))]
        tables.append(table([title, "Mean", "Target", "Worst case", "Target"], rows))
    return "\n\n".join(filter(None, tables))


def _ratio(above, below):
    return f"{above / below:.2f}x" if above and below else ""


def _best_peer(row):
    return min(filter(None, (figure(row, peer) for peer in PEERS)), default=None)


def _kernels(rows):
    header = ["ms", "PyTorch", "ONNX Runtime", "OpenVINO", "oneDNN", "Limit", "Tenon", "Speed-up"]
    times = {key: [number(figure(row, name)) for name in (*PEERS, "limit", "tenon")] for key, row in rows.items()}
    ratios = {key: _ratio(_best_peer(row), figure(row, "tenon")) for key, row in rows.items()}
    return table(header, [[key.removesuffix("/f32"), *times[key], ratios[key]] for key in rows])


def _first_calls(results):
    rows, lines = results.get("deconv", {}).values(), []
    for name in (*PEERS, "tenon"):
        if times := [time for row in rows if (time := figure(row, f"{name}.first_ms"))]:
            lines.append([name, number(median(times)), number(max(times))])
    return table(["First call, ms", "Median", "Most"], lines)


def _memory(results):
    sources = {
        "Packed weights of a transposed convolution": ("deconv", "tenon.packed_mb"),
        "Packed weights of an LSTM": ("lstm", "tenon.packed_mb"),
        "Growth over 100 lengths, with Tenon": ("deconv_lengths", "tenon.growth_mb"),
        "Growth over 100 lengths, stock PyTorch": ("deconv_lengths", "pytorch.growth_mb"),
    }
    lines = []
    for title, (suite, name) in sources.items():
        sizes = {key: size for key, row in results.get(suite, {}).items() if (size := figure(row, name)) is not None}
        if sizes:
            most = max(sizes, key=sizes.get)
            lines.append([title, f"{median(sizes.values()):.1f}", f"{sizes[most]:.1f} {most.removesuffix('/f32')}"])
    return table(["MB", "Median", "Most"], lines)


def _sweep(results):
    ratios, lines = Measure("", "sweep", PEERS).ratios(results), []
    for kind in ("", "/cf/", "/cl/", *sorted({key.split("_")[0] for key in ratios})):
        if values := [ratio for key, ratio in ratios.items() if kind in key]:
            spread = [*np.percentile(values, (0, 10, 50, 90, 100)), geometric_mean(values)]
            counts = (len(values), sum(value < 0.95 for value in values))
            lines.append([kind.strip("/") or "all", *map(str, counts), *(f"{value:.2f}x" for value in spread)])
    return table(["Random shapes", "Count", "Below 0.95x", "Least", "10%", "Median", "90%", "Most", "Mean"], lines)


def _models(results):
    lines = []
    for key, row in (results.get("models", {}) | results.get("voices", {})).items():
        stock, ours = _best_peer(row), figure(row, "tenon")
        if stock and ours:
            share = figure(row, "pytorch.share") or figure(row, "onnxruntime.deconv_ms") / stock
            lines.append(
                [MODEL_TITLES[key.split("/")[0]], number(stock), f"{share:.0%}", number(ours), _ratio(stock, ours)]
            )
    return table(["Model", "Stock, ms", "In Tenon's operators", "With Tenon, ms", "Speed-up"], lines)


def update_page(path, results, machine):
    """Rewrites what stands between each <!-- table NAME --> and the next <!-- end -->."""
    tables = {
        "machine": machine,
        "summary": summary(results),
        "deconv": _kernels(results.get("deconv", {})),
        "lstm": _kernels(results.get("lstm", {})),
        "first_calls": _first_calls(results),
        "memory": _memory(results),
        "sweep": _sweep(results),
        "models": _models(results),
    }
    pattern = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    path.write_text(pattern.sub(lambda m: f"{m[1]}{tables[m[2]] or 'Not measured.'}\n{m[3]}", path.read_text()))


def draw_chart(path, results):
    import matplotlib
    from matplotlib.figure import Figure

    panels = {"Kernels, against the best peer for each case": {}}
    panels["As users see it, against PyTorch or the host named"] = {}
    kernels, users = panels.values()
    for measure in (measure for measures in GROUPS.values() for measure in measures if measure.chart):
        if ratios := measure.ratios(results):
            (kernels if measure.above in (PEERS, ("onednn",)) else users)[measure.chart] = geometric_mean(
                ratios.values()
            )
    models = Measure("", "models voices", PEERS).ratios(results)
    panels["Whole unchanged models"] = {MODEL_TITLES[re.split("[ /]", key)[1]]: ratio for key, ratio in models.items()}
    if not (panels := {title: bars for title, bars in panels.items() if bars}):
        return
    heights = [len(bars) for bars in panels.values()]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenon", "font.size": 9}):
        chart = Figure(figsize=(8, 0.22 * sum(heights) + 0.6 * len(heights)), layout="constrained")
        column = chart.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        for axes, (title, bars) in zip(column, panels.items(), strict=True):
            axes.bar_label(axes.barh(list(bars), list(bars.values()), color="#2b6cb0"), fmt="%.2fx", padding=3)
            axes.axvline(1, color="gray", linewidth=0.8)
            axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
            axes.spines[["top", "right"]].set_visible(False)
            axes.invert_yaxis()
        column[-1].set_xlabel("Speed-up (geometric mean over the cases)")
        chart.savefig(path, metadata={"Date": None, "Creator": None})
