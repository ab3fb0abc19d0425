"""Plots of a credal classifier's results, in the style of scikit-learn's ``Display`` classes.

Each has ``from_estimator``, which reaches through pipelines and searches, and ``from_predictions``. Both draw
on ``ax``, or on a new figure, and return the display with its ``ax_`` and ``figure_``.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.labels import label_codes
from credalpc.errors import DataError
from credalpc.metrics import RiskCoverage, risk_coverage_area, risk_coverage_curve
from credalpc.wrappers import unwrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#6b7280"
_MOST_POINTS = 1000


@dataclass
class _Display:
    ax_: "Axes" = field(init=False, repr=False)
    figure_: Any = field(init=False, repr=False)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Draw on ``ax``, or on a new figure."""
        if ax is None:
            import matplotlib.pyplot as plt

            _, ax = plt.subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color="#e5e7eb")
        ax.set_axisbelow(True)
        self._draw(ax)
        # Above the axes, since the curves may pass through any corner.
        ax.legend(
            frameon=False,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=2,
            fontsize="small",
            borderaxespad=0.2,
        )
        return self

    def _draw(self, ax: "Axes") -> None:
        raise NotImplementedError


def _outcomes(estimator: Any, X: Any, y: Any) -> tuple[Any, Any, Bools]:
    """The classifier, the rows as they reach it, and whether each prediction is right."""
    classifier, X = unwrap(estimator, X, "robustness")
    predicted, true = (label_codes(labels, classifier.classes_) for labels in (classifier.predict(X), y))
    if len(predicted) != len(true):
        raise DataError(f"there are {len(predicted)} rows but {len(true)} labels")
    return classifier, X, predicted == true


def _thinned(curve: RiskCoverage) -> RiskCoverage:
    keep = np.unique(np.linspace(0, len(curve.risk) - 1, _MOST_POINTS).round().astype(int))
    return RiskCoverage(*(values[keep] for values in curve))


def _percent(axis: Any) -> None:
    axis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")


def _scale_floor(robustness: Floats) -> float | None:
    """Where a logarithmic axis should start, if most levels are too small to see on a linear one."""
    positive = robustness[robustness > 0]
    if not len(positive) or np.median(positive) > positive.max() / 20:
        return None
    return float(np.quantile(positive, 0.02))


@dataclass
class RobustnessCurveDisplay(_Display):
    """The share of rows that reach each robustness threshold, and the accuracy among them."""

    curve: RiskCoverage
    epsilon: float | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: "Axes | None" = None) -> Self:
        """Plot a fitted classifier's results on labelled rows, and mark its ``epsilon_``."""
        classifier, X, correct = _outcomes(estimator, X, y)
        epsilon = None if np.ndim(classifier.epsilon_) else classifier.epsilon_
        return cls.from_predictions(correct, classifier.robustness(X), epsilon=epsilon, ax=ax)

    @classmethod
    def from_predictions(
        cls,
        correct: ArrayLike,
        robustness: ArrayLike,
        *,
        epsilon: float | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot from whether each prediction was right, and its robustness."""
        return cls(risk_coverage_curve(correct, robustness), epsilon).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        kept, risk, thresholds = _thinned(self.curve)
        floor = _scale_floor(thresholds)
        # The thresholds fall. Every row is kept from the lowest down to 0.
        levels = np.append(thresholds, 0.0)
        ax.step(
            levels, 1 - np.append(risk, risk[-1]), where="post", color=BLUE, label="accuracy of rows kept"
        )
        ax.step(levels, np.append(kept, 1.0), where="post", color=ORANGE, label="share of rows kept")
        if self.epsilon is not None:
            ax.axvline(self.epsilon, color=GREY, linestyle=":", label=f"epsilon in use, {self.epsilon:.3g}")
        if floor is not None:
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(floor)))
        ax.set(xlabel="robustness threshold", ylim=(0, 1.02), xlim=(0, None))
        _percent(ax.yaxis)


@dataclass
class RiskCoverageDisplay(_Display):
    """The error among the surest rows against their share, ranked by robustness and by probability."""

    curves: dict[str, RiskCoverage]
    areas: dict[str, float]

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: "Axes | None" = None) -> Self:
        """Plot a fitted classifier's results on labelled rows."""
        classifier, X, correct = _outcomes(estimator, X, y)
        probability = classifier.predict_proba(X).max(axis=1)
        return cls.from_predictions(correct, classifier.robustness(X), probability, ax=ax)

    @classmethod
    def from_predictions(
        cls,
        correct: ArrayLike,
        robustness: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot from whether each prediction was right, its robustness and its probability."""
        rankings = {"robustness": robustness} | ({} if probability is None else {"probability": probability})
        curves = {name: risk_coverage_curve(correct, score) for name, score in rankings.items()}
        areas = {name: risk_coverage_area(correct, score) for name, score in rankings.items()}
        return cls(curves, areas).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        for (name, curve), style in zip(self.curves.items(), ((BLUE, "-"), (ORANGE, "--")), strict=False):
            kept, risk, _ = _thinned(curve)
            label = f"by {name} (area {self.areas[name]:.4f})"
            ax.plot(np.append(0, kept), np.append(risk[0], risk), color=style[0], ls=style[1], label=label)
        ax.set(xlabel="share of rows answered, surest first", ylabel="error among them", xlim=(0, 1))
        ax.set_ylim(0, max(1.15 * ax.get_ylim()[1], 0.01))
        _percent(ax.xaxis)
        _percent(ax.yaxis)


@dataclass
class RobustnessDistributionDisplay(_Display):
    """Histograms of the robustness of right and of wrong predictions."""

    right: Floats
    wrong: Floats

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: "Axes | None" = None) -> Self:
        """Plot a fitted classifier's results on labelled rows."""
        classifier, X, correct = _outcomes(estimator, X, y)
        return cls.from_predictions(correct, classifier.robustness(X), ax=ax)

    @classmethod
    def from_predictions(cls, correct: ArrayLike, robustness: ArrayLike, *, ax: "Axes | None" = None) -> Self:
        """Plot from whether each prediction was right, and its robustness."""
        right, levels = np.asarray(correct, dtype=bool), np.asarray(robustness, dtype=np.float64)
        return cls(levels[right], levels[~right]).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        levels = np.concatenate([self.right, self.wrong])
        floor, top = _scale_floor(levels), float(levels.max()) or 1.0
        bins = np.linspace(0, top, 21) if floor is None else np.geomspace(floor, top, 21)
        for name, values, colour in (("right", self.right, BLUE), ("wrong", self.wrong, ORANGE)):
            shares = np.histogram(np.clip(values, bins[0], bins[-1]), bins)[0] / max(len(values), 1)
            ax.stairs(shares, bins, fill=True, alpha=0.15, color=colour)
            ax.stairs(shares, bins, linewidth=1.5, color=colour, label=f"{name} ({len(values):,} rows)")
        ax.set(xlabel="robustness", ylabel="share of the group", xscale="linear" if floor is None else "log")
        _percent(ax.yaxis)


@dataclass
class SetSizeDisplay(_Display):
    """How many sets have each size, and how many of those hold the true class. Both are indexed by size."""

    covering: Ints
    missing: Ints

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, *, epsilon: float | None = None, ax: "Axes | None" = None
    ) -> Self:
        """Plot a fitted classifier's sets on labelled rows."""
        classifier, X = unwrap(estimator, X, "predict_set")
        return cls.from_predictions(y, classifier.predict_set(X, epsilon), classifier.classes_, ax=ax)

    @classmethod
    def from_predictions(cls, y: Any, sets: ArrayLike, classes: Any, *, ax: "Axes | None" = None) -> Self:
        """Plot from the true labels, the boolean sets of ``predict_set``, and the label of each column."""
        members, codes = np.asarray(sets, dtype=bool), label_codes(y, classes)
        if members.shape != (len(codes), len(classes)):
            raise DataError(f"sets has shape {members.shape}, not {(len(codes), len(classes))}")
        sizes, covered = members.sum(axis=1), members[np.arange(len(codes)), codes] & (codes >= 0)
        counts = (np.bincount(sizes[rows], minlength=sizes.max() + 1) for rows in (covered, ~covered))
        return cls(*counts).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        from matplotlib.ticker import MaxNLocator

        total, sizes = (self.covering + self.missing).sum(), np.arange(len(self.covering))
        covering, missing = self.covering / total, self.missing / total
        ax.bar(sizes, covering, 0.7, color=BLUE, label=f"holds the true class ({covering.sum():.1%})")
        ax.bar(sizes, missing, 0.7, bottom=covering, color=ORANGE, label=f"misses it ({missing.sum():.1%})")
        ax.set(xlabel="classes in the set", ylabel="share of rows", xlim=(0.4, max(sizes[-1], 2) + 0.6))
        ax.set_ylim(0, 1.02)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        _percent(ax.yaxis)
