"""Each experiment's records as figures."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.thesis.measures import THRESHOLDS
from benchmarks.thesis.summaries import over_seeds
from benchmarks.thesis.trial import MODELS
from benchmarks.thesis.windows import AS_PUBLISHED, NONE, PER_VARIABLE, WIDTHS

_MODEL_COLOURS = dict(zip((*MODELS, "default"), ("#009e73", "#1f6fb2", "#d9730d", "#111827"), strict=True))
_WIDTH_COLOURS = dict(zip((0, *WIDTHS), ("#111827", "#1f6fb2", "#d9730d", "#cc79a7"), strict=True))
#: Accuracy is not drawn where some seed keeps a smaller share of the rows, since it is then mostly chance.
_FEWEST_KEPT = 0.02


def _grid(rows, columns, xlabel, legend, row_height=1.75, **shared):
    """A figure, and its axes by (row, column). ``legend`` has the style of a line for each label."""
    figure = Figure((10, 0.9 + row_height * len(rows)), layout="constrained")
    axes = figure.subplots(len(rows), len(columns), squeeze=False, sharex=True, **shared)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    for ax, title in zip(axes[0], columns, strict=True):
        ax.set_title(title, fontsize=11)
    for ax, label in zip(axes[:, 0], rows, strict=True):
        ax.set_ylabel(label)
    figure.supxlabel(xlabel, fontsize=10)
    lines = [Line2D([], [], label=label, **style) for label, style in legend.items()]
    figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    return figure, {
        (row, column): axes[i, j] for i, row in enumerate(rows) for j, column in enumerate(columns)
    }


def _curve(ax, records, column, colour, band=True, **style):
    """The mean of a curve over the seeds, in a band from the lowest seed to the highest."""
    curves = np.array(records[column].tolist(), dtype=float)
    if column == "accuracy_curve":
        curves[:, np.min(records.kept_curve.tolist(), axis=0) < _FEWEST_KEPT] = np.nan
    ax.plot(THRESHOLDS, curves.mean(axis=0), color=colour, **{"linewidth": 1.5} | style)
    if band:
        ax.fill_between(THRESHOLDS, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.15, lw=0)


def filters(records):
    tables, legend = records.table.unique(), {name: {"color": _MODEL_COLOURS[name]} for name in MODELS}
    own, own_axes = _grid(["accuracy", "share kept"], tables, "robustness threshold", legend)
    rows = {name: f"accuracy on rows\nthat {name} keeps" for name in MODELS}
    crossed, axes = _grid(list(rows.values()), tables, "robustness threshold", legend, sharey="col")
    for (table, model, judge), seeds in records.groupby(["table", "model", "filter"]):
        _curve(axes[rows[judge], table], seeds, "accuracy_curve", _MODEL_COLOURS[model], band=False)
        if model == judge:
            _curve(own_axes["accuracy", table], seeds, "accuracy_curve", _MODEL_COLOURS[model])
            _curve(own_axes["share kept", table], seeds, "kept_curve", _MODEL_COLOURS[model])
            own_axes["share kept", table].set_ylim(0, 1.03)
    yield "structures", own
    yield "filters", crossed


def windows(records):
    legend = {
        f"width {width}" if width else NONE: {"color": colour} for width, colour in _WIDTH_COLOURS.items()
    }
    legend |= {
        "accuracy": {"color": "grey"},
        "share kept": {"color": "grey", "linestyle": "--", "linewidth": 1},
    }
    for name, reading in (("per-leaf", AS_PUBLISHED), ("per-variable", PER_VARIABLE)):
        figure, axes = _grid(MODELS, records.table.unique(), "robustness threshold", legend, sharey=True)
        chosen = records[records.reading.isin([NONE, reading])]
        for (model, table, width), seeds in chosen.groupby(["model", "table", "width"]):
            ax, colour = axes[model, table], _WIDTH_COLOURS[width]
            _curve(ax, seeds, "accuracy_curve", colour, band=False)
            _curve(ax, seeds, "kept_curve", colour, band=False, linestyle="--", linewidth=1)
        yield f"windows-{name}", figure


def ranking(records):
    shifts = list(records["shift"].unique())
    legend = {name: {"color": colour, "marker": "o"} for name, colour in _MODEL_COLOURS.items()}
    xlabel = (
        "risk-coverage area by robustness less that by top probability (left of 0, robustness ranks better)"
    )
    figure, axes = _grid([""], records.training.unique(), xlabel, legend, row_height=2.8, sharey=True)
    gaps = records.assign(gap=records.contamination - records.probability)
    for (training, shift, model), mean, margin in over_seeds(
        gaps, ["training", "shift", "model"], "gap"
    ).itertuples():
        height = shifts.index(shift) + 0.17 * (list(_MODEL_COLOURS).index(model) - 1.5)
        axes["", training].errorbar(mean, height, xerr=margin, markersize=4, **legend[model])
    for (_, training), ax in axes.items():
        ax.axvline(0, color="grey", linewidth=0.8, zorder=0)
        ax.set_yticks(range(len(shifts)), shifts, fontsize=10)
        ax.set(ylim=(len(shifts) - 0.5, -0.5), title=f"trained on {training}")
    yield "ranking", figure
