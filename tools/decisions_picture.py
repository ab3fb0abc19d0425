"""Draw the README's picture from a real fit.

Usage, from the root of the repository: python -m tools.decisions_picture
"""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from sklearn.datasets import make_moons

import credalpc as cp
from tools import png

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "decisions.png"
LEFT, RIGHT, BOTTOM, TOP = -2.4, 3.6, -1.6, 2.2
FILLS = {
    "class A": "#c4dcf2",
    "class B": "#fbd9b5",
    "the set {A, B}: ambiguous": "#c3aade",
    "deferred: unlike the training rows": "#eceef1",
}
INKS = ("#1f6fb2", "#c2610a")


def panel(ax, title, regions, X, y):
    extent = (LEFT, RIGHT, BOTTOM, TOP)
    fills = ListedColormap(list(FILLS.values()))
    ax.imshow(
        regions,
        fills,
        vmin=0,
        vmax=3,
        origin="lower",
        aspect="auto",
        extent=extent,
        interpolation_stage="rgba",
    )
    for label, (ink, marker) in enumerate(zip(INKS, "o^", strict=True)):
        ax.scatter(*X[y == label].T, s=7, color=ink, marker=marker, linewidths=0)
    ax.set_title(title, fontsize=11)
    ax.set(xlim=extent[:2], ylim=extent[2:])
    ax.set_axis_off()


def main():
    X, y = make_moons(600, noise=0.27, random_state=0)
    classifier = cp.CredalClassifier(
        cp.GaussianMixture(components=3), epsilon=cp.Coverage(0.97), random_state=0
    )
    across, up = np.meshgrid(np.linspace(LEFT, RIGHT, 560), np.linspace(BOTTOM, TOP, 360))
    table = classifier.fit(X, y).decide(np.column_stack([across.ravel(), up.ravel()]))
    decided = np.select([table.reason == "novel", table.reason == "ambiguous"], [3, 2], table.prediction)

    figure = Figure((8, 3.1), layout="constrained")
    plain, cautious = figure.subplots(1, 2)
    panel(plain, "An ordinary classifier always answers", table.prediction.to_numpy().reshape(up.shape), X, y)
    panel(cautious, "A cautious one knows when to ask", decided.reshape(up.shape), X, y)
    patches = [Patch(facecolor=fill, edgecolor="#9ca3af", label=label) for label, fill in FILLS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=4, frameon=False)
    png.save(figure, PICTURE)


if __name__ == "__main__":
    main()
