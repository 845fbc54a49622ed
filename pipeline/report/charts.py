"""The report's charts, as SVG. Most have one bar for each job."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipeline.quoting import escaped
from pipeline.report.answers.analysis import Analysis
from pipeline.report.summary import JobSummary

COLOURS = ["#2a6f97", "#e09f3e", "#6a994e", "#9e2a2b", "#7b6d8d", "#8d99ae", "#3d3d3d", "#c98bb9"]
LONGEST_LABEL = 44
MAX_POINTS = 150
QUARTILES = (0, 0.25, 0.5, 0.75, 1)
STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "prefold",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
}


def chart(width: float, height: float, draw: Callable[[Figure, Axes], None]) -> str:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure, figure.subplots())
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(svg := io.StringIO(), format="svg", metadata=no_metadata)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def bar_chart(labels: Sequence[str], unit: str, draw: Callable[[Axes], None], bars_per_label: int = 1) -> str:
    def draw_all(figure: Figure, axes: Axes) -> None:
        draw(axes)
        shown = [label if len(label) <= LONGEST_LABEL else "…" + label[1 - LONGEST_LABEL :] for label in labels]
        axes.set_yticks(range(len(labels)), [escaped(re.sub(r"[\x00-\x1f]", " ", label)) for label in shown])
        axes.set(xlabel=unit, ylim=(len(labels) - 0.4, -0.6), xlim=(0, axes.get_xlim()[1] * 1.06))
        if entries := axes.get_legend_handles_labels()[1]:
            figure.legend(loc="outside upper right", ncols=len(entries) if len(entries) <= 6 else 4, frameon=False)

    return chart(8, 1.1 + len(labels) * (0.12 + 0.18 * bars_per_label), draw_all)


def grouped_bars(labels: Sequence[str], unit: str, series: Mapping[str, Sequence[float]], number: str) -> str:
    """A chart with a bar for each series and label. A series whose name starts with `_` is not in the legend."""

    def draw(axes: Axes) -> None:
        height = 0.8 / len(series)
        for index, (name, values) in enumerate(series.items()):
            places = [row - 0.4 + height * (index + 0.5) for row in range(len(labels))]
            axes.bar_label(axes.barh(places, values, height, label=name), fmt=number, padding=3)

    return bar_chart(labels, unit, draw, len(series))


def metric_bars(jobs: Sequence[JobSummary], unit: str, keys: Mapping[str, str]) -> str:
    """`keys` has the metric that each series shows."""
    series = {name: [job.metrics.get(key) or 0 for job in jobs] for name, key in keys.items()}
    return grouped_bars([job.label for job in jobs], unit, series, "{:,.0f}")


def time_by_stage(jobs: Sequence[JobSummary]) -> str:
    def draw(axes: Axes) -> None:
        ends = [0.0] * len(jobs)
        for stage in dict.fromkeys(stage for job in jobs for stage in job.metrics["stage_seconds"]):
            seconds = [job.metrics["stage_seconds"].get(stage, 0.0) for job in jobs]
            axes.barh(range(len(jobs)), seconds, left=ends, label=stage)
            ends = [end + more for end, more in zip(ends, seconds, strict=True)]

    return bar_chart([job.label for job in jobs], "seconds", draw)


def answer_lengths(jobs: Sequence[JobSummary]) -> str:
    def draw(axes: Axes) -> None:
        for row, job in enumerate(jobs):
            lengths, counts = zip(*(job.answer_lengths or {0: 1}).items(), strict=True)
            least, low, median, high, most = np.quantile(lengths, QUARTILES, weights=counts, method="inverted_cdf")
            axes.plot([least, most], [row, row], "|-", color=COLOURS[5], zorder=1)
            axes.barh(row, high - low, 0.5, left=low, color=COLOURS[0], zorder=2)
            axes.plot(median, row, "o", color=COLOURS[1], zorder=3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return bar_chart([job.label for job in jobs], "generated tokens", draw)


def accuracy_by_coverage(analysis: Analysis) -> str:
    cuts = [cut for cut in analysis.coverage.curve() if cut.judged]
    cuts = cuts[:: -(-len(cuts) // MAX_POINTS)]

    def draw(_: Figure, axes: Axes) -> None:
        coverages = [cut.coverage for cut in cuts]
        low, high = zip(*(analysis.interval(cut.right, cut.judged) for cut in cuts), strict=True)
        axes.fill_between(coverages, low, high, alpha=0.15, linewidth=0)
        axes.plot(
            coverages, [cut.right / cut.judged for cut in cuts], marker="o" if len(cuts) < 12 else "", clip_on=False
        )
        axes.set(xlabel="answers kept, the surest first", ylabel="their accuracy", xlim=(0, 1), ylim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return chart(4.2, 2.7, draw)
