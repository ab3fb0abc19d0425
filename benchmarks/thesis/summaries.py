"""Each experiment's records as tables of text: means over seeds, some with their 95% interval."""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.thesis.measures import THRESHOLDS
from benchmarks.thesis.ranking import KINDS
from benchmarks.thesis.structures import PUBLISHED, PUBLISHED_COLUMNS


def over_seeds(records, by, column):
    """For each group the mean, and half the width of its 95% interval.

    Tables are averaged within a seed first, so the interval is about splits and fits, not about other tables.
    """
    seeds = records.groupby([*by, "seed"], sort=False)[column].mean().groupby(by, sort=False)
    return pd.DataFrame({"mean": seeds.mean(), "margin": seeds.sem() * stats.t.ppf(0.975, seeds.count() - 1)})


def _cells(records, by, column, digits=3, sign=""):
    def text(mean, margin):
        return f"{mean:{sign}.{digits}f}" + (f" ± {margin:.{digits}f}" if np.isfinite(margin) else "")

    return over_seeds(records, by, column).apply(lambda row: text(*row), axis=1)


def _means(records, by, columns):
    return records.groupby(by, sort=False)[columns].mean()


def _across(cells):
    """Move the last level of the index to the columns, in the order of first appearance."""
    levels = cells.index.get_level_values(-1)
    return pd.DataFrame({key: cells[levels == key].droplevel(-1) for key in levels.unique()})


def sizes(records):
    ours = _means(records, ["table", "model"], list(PUBLISHED_COLUMNS))
    theirs = pd.DataFrame([PUBLISHED[key] for key in ours.index], ours.index, PUBLISHED_COLUMNS)
    counts = ours.drop(columns="seconds").map("{:,.0f}".format) + theirs.drop(columns="seconds").map(
        " / {:,}".format
    )
    times = {"ms": (1000 * ours.seconds).map("{:.2f}".format), "thesis, s": theirs.seconds.map("{:,}".format)}
    yield "Sizes, ours / the thesis's, and the time for the test rows' robustness", counts.assign(**times)


def filters(records):
    own = records[records.model == records["filter"]]
    own = own.assign(kept=own.kept_curve.str[np.searchsorted(THRESHOLDS, 0.25)])
    for title, column in (
        ("Accuracy", "accuracy"),
        ("Accuracy on the more robust half of the rows", "surer_half"),
        ("Share of rows with a robustness of 0.25 or more", "kept"),
    ):
        yield title, _across(_cells(own, ["model", "table"], column))
    halves = _across(_cells(records, ["model", "filter"], "surer_half")).add_prefix("half kept by ")
    halves.insert(0, "all rows", _cells(own, ["model"], "accuracy"))
    yield "Accuracy on the half that each model finds more robust, over the tables", halves


def losses(records):
    yield "Accuracy by structure and loss", _across(_cells(records, ["model", "loss", "table"], "accuracy"))


def windows(records):
    by = ["reading", "width"]
    means = _means(records, by, ["near_zero", "near_zero_and_wrong"])
    columns = {
        "robustness below 0.01": _cells(records, by, "near_zero"),
        "wrong among those": (means.near_zero_and_wrong / means.near_zero).map("{:.2f}".format),
        "class changed": _cells(records, by, "changed"),
        "accuracy": _cells(records, by, "accuracy"),
        "area": _cells(records, by, "area"),
    }
    table = pd.DataFrame(columns).loc[records.reading.unique()]
    yield "Windows, over the tables and the three models", table


def _gap_table(records, by, kinds):
    gaps = records.assign(**{kind: records[kind] - records.probability for kind in kinds})
    columns = {"area by top probability": _means(records, by, "probability").map("{:.4f}".format)}
    return pd.DataFrame(columns | {f"{kind} less that": _cells(gaps, by, kind, 4, "+") for kind in kinds})


def ranking(records):
    by, default = ["training", "shift"], records.model == "default"
    yield "Risk-coverage area, over the tables and the three models", _gap_table(records[~default], by, KINDS)
    yield "The same for the default classifier", _gap_table(records[default], by, ["contamination"])
    gaps = records.assign(gap=records.contamination - records.probability)
    found = over_seeds(gaps, [*by, "table", "model"], "gap")
    clear = pd.DataFrame(
        {"robustness": found["mean"] < -found.margin, "probability": found["mean"] > found.margin}
    )
    wins = clear.assign(neither=~clear.any(axis=1)).groupby(by, sort=False).sum()
    yield "Pairs of a table and a model by which ranks better, beyond the interval", wins


def discrete(records):
    by = ["noise", "spread"]
    means = {f"mean {name}": _cells(records, by, name) for name in ("log_loss", "area")}
    yield (
        "Soft evidence on categories: accuracy",
        _across(_cells(records, [*by, "table"], "accuracy")).assign(**means),
    )


def signed(records):
    by = ["model", "factors"]
    table = _means(records, by, ["exact", "exact_by_branching", "sign_known"]).assign(
        largest_excess=records.groupby(by).excess.max(),
        right_if_known=_means(records[records.sign_known], by, "sign_right"),
        right_if_not=_means(records[~records.sign_known], by, "sign_right"),
    )
    yield "Several signed factors, over the tables", table.round(3)


def images(records):
    table = _gap_table(records, ["shift"], ["contamination"])
    shares = {
        name: _cells(records, ["shift"], name) for name in ("accuracy", "surer_half", "median_robustness")
    }
    yield f"Images, with {records.nodes.mean():,.0f} nodes", pd.DataFrame(shares).join(table)


def as_markdown(table):
    """A table in the form that the manual uses."""
    flat = table.reset_index()
    rows = [flat.columns, ["---"] * flat.shape[1], *flat.astype(object).fillna("").to_numpy()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
