import io
import re
from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure

import credalpc as cp
from credalpc.formats.drawing import draw, to_dot

AWKWARD = 'a"];\\N $\\frac$ &lt;'


def small(weights=(0.7, 0.3)):
    shared = cp.Gaussian(AWKWARD, 12, 4)
    days = [cp.Product([cp.Indicator("rain", value), shared]) for value in ("no", "yes")]
    return cp.Sum(days, weights, name="root")


def wide():
    def product(index):
        return cp.Product([cp.Gaussian(f"x{column}", index, 1) for column in range(20)])

    return cp.Circuit(cp.Sum([product(index) for index in range(200)]))


def deep():
    node = cp.Gaussian("x", 0, 1)
    for _ in range(3000):
        node = cp.Sum([node, cp.Gaussian("x", 1, 1)])
    return cp.Circuit(node)


def blocks():
    left, right = (cp.Gaussian(name, np.arange(3), 1) for name in "xy")
    return cp.Circuit(cp.Sum([cp.Outer(left, right)]))


def test_dot_has_each_node_once_and_labels_stay_text():
    dot = cp.Circuit(small()).to_dot()
    assert len(re.findall(r"(?m)^  n\d+ \[", dot)) == 6
    assert re.findall(r'n0 -> n\d+ \[label="(.*)"\]', dot) == ["0.7", "0.3"]
    assert dot.count("->") == 6
    assert r'label="a\"];\\N $\\frac$ &amp;lt;\n12 ± 4"' in dot
    assert "dashed" not in dot


def test_imprecise_nodes_are_marked():
    dot = cp.CredalCircuit(small(cp.Intervals([0.5, 0.2], [0.8, 0.5]))).to_dot()
    assert dot.count("dashed") == 1
    assert "[0.5, 0.8]" in dot
    assert cp.Circuit(small()).credal(cp.Contamination(0.1), leaves=True).to_dot().count("dashed") == 2


@pytest.mark.parametrize("build", [wide, deep])
def test_a_large_circuit_is_cut_down_and_says_so(build):
    dot = to_dot(build().layout, max_nodes=60)
    assert len(re.findall(r"(?m)^  n\d+ \[", dot)) <= 62
    assert "more" in dot


@pytest.mark.parametrize("build", [lambda: cp.Circuit(small()), wide, deep, blocks])
def test_nodes_are_drawn_apart(build):
    figure = Figure(figsize=(14, 8))
    ax = draw(build().layout, figure.subplots())
    figure.savefig(io.BytesIO(), format="png", dpi=figure.dpi)
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts if text.get_zorder() == 4]
    assert len(boxes) >= 4
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
