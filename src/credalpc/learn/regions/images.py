"""Region graphs that keep neighbouring pixels together."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from credalpc.learn.regions.base import RegionStructure, feature_columns
from credalpc.learn.regions.graph import RegionGraph
from credalpc.learn.regions.inputs import Leaves
from credalpc.learn.regions.layers import Layer
from credalpc.recipes import check_whole
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals, Subset, table_marginals

# Regions by row and column. One that lies outside the image is absent.
Grid = dict[tuple[int, int], int]
#: The pixels whose values stand for those of all.
_POOLED_CELLS = 1_000_000
_MOST_PIECES = 16


class ImageStructure(RegionStructure):
    """A structure over the pixels of an image, with one image in each row of the table."""

    shape: tuple[int, ...] | None

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        units: int = 32,
        layer: Layer = "cp",
        leaves: Leaves = "auto",
    ) -> None:
        self.shape = shape
        self.units = units
        self.layer = layer
        self.leaves = leaves

    @property
    def pixels(self) -> Literal["auto", "levels", "numbers"]:
        return "auto" if self.leaves == "auto" else "numbers" if self.leaves == "gaussian" else "levels"

    def prepare(self, data: TrainingSet) -> TrainingSet:
        """Give all real-valued pixels one scale and one floor, or those that hardly vary would be spikes."""
        whole, columns = table_marginals(data), feature_columns(data)
        columns = columns[np.diff(whole.offsets)[columns] == 0]
        if len(columns):
            rows = slice(None, None, 1 + len(data.values) * len(columns) // _POOLED_CELLS)
            pooled = Marginals.of(data.values[rows, columns].reshape(-1, 1), (data.variables[columns[0]],))
            shared = {
                name: getattr(whole, name).copy()
                for name in ("centre", "scale", "floor", "variance", "varies")
            }
            for name, values in shared.items():
                values[columns] = getattr(pooled, name)
            whole = replace(whole, **shared)
        return Subset(**{**vars(data), "whole": whole})

    def graph(self, data: TrainingSet, rng: np.random.Generator) -> RegionGraph:
        columns, graph = feature_columns(data), RegionGraph()
        image = columns.reshape(_sides(data.image if self.shape is None else self.shape, len(columns)))
        if image.ndim == 3 and image.shape[0] < image.shape[2]:
            image = np.moveaxis(image, 0, 2)
        height, width = image.shape[:2]
        grid = {(i, j): graph.add(np.ravel(image[i, j])) for i in range(height) for j in range(width)}
        return graph.under(self._cover(graph, grid))

    def _cover(self, graph: RegionGraph, grid: Grid) -> int:
        """Add regions above the pixels, and return the one that holds them all."""
        raise NotImplementedError


def _sides(shape: Any, pixels: int) -> tuple[int, ...]:
    if shape is None:
        if math.isqrt(pixels) ** 2 != pixels:
            raise ValueError(f"{pixels} columns are not a square image: give shape=(height, width)")
        return (math.isqrt(pixels),) * 2
    if not isinstance(shape, (tuple, list)) or len(shape) not in (2, 3):
        raise ValueError(f"shape must be (height, width) or (height, width, channels), not {shape!r}")
    sides = tuple(check_whole("each side in shape", side) for side in shape)
    if math.prod(sides) != pixels:
        raise ValueError(f"shape={shape!r} needs {math.prod(sides)} columns, but the table has {pixels}")
    return sides


def _size(grid: Grid) -> tuple[int, int]:
    return max(i for i, _ in grid) + 1, max(j for _, j in grid) + 1


def _halved(graph: RegionGraph, grid: Grid, both_ways: bool) -> Grid:
    """Merge each square of four regions: its rows and then those two, and if asked also by its columns."""
    merged = {}
    for i, j in dict.fromkeys((i // 2, j // 2) for i, j in grid):
        a, b, c, d = (grid.get((2 * i + down, 2 * j + right)) for down in (0, 1) for right in (0, 1))
        if d is None:
            merged[i, j] = graph.join((a, b, c))
            continue
        ways = [((a, b), (c, d)), ((a, c), (b, d))][: 1 + both_ways]
        merged[i, j] = graph.join(*([graph.join(pair) for pair in way] for way in ways))
    return merged


def _quartered(graph: RegionGraph, grid: Grid, both_ways: bool) -> int:
    while len(grid) > 1:
        grid = _halved(graph, grid, both_ways)
    return grid[0, 0]


class QuadTree(ImageStructure):
    """Pixels merged in pairs, side by side and then one above the other, until one region is left.

    Parameters
    ----------
    shape : (height, width) or (height, width, channels), optional
        Any sizes. Channels may also come first: they are the shorter of the first and last axes. By default
        the shape of the images in an array of three or four axes, or else a square with one channel.
    units : int
        Sum units in each region, and distributions for each pixel.
    layer : {"cp", "cp-t", "tucker"}
        As for `RatSPN`.
    leaves : {"auto", "categorical", "binomial", "gaussian"}
        "auto" is categorical if all pixels are whole numbers from 0 to 255, and otherwise Gaussian. All
        pixels share one range.
    """

    def _cover(self, graph: RegionGraph, grid: Grid) -> int:
        return _quartered(graph, grid, both_ways=False)


class QuadGraph(ImageStructure):
    """Like `QuadTree`, whose parameters it has, but each square mixes a split by rows with one by columns."""

    def _cover(self, graph: RegionGraph, grid: Grid) -> int:
        return _quartered(graph, grid, both_ways=True)


class PoonDomingos(ImageStructure):
    """Every rectangle of a coarse grid, mixed over all ways to cut it in two (Poon and Domingos 2011).

    Within a cell of the grid, the pixels form a `QuadTree`.

    Parameters
    ----------
    shape, units, layer, leaves
        As for `QuadTree`.
    pieces : int
        The cells along each side, up to 16. The number of cuts grows as its fifth power.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        units: int = 32,
        pieces: int = 4,
        layer: Layer = "cp",
        leaves: Leaves = "auto",
    ) -> None:
        super().__init__(shape, units, layer, leaves)
        self.pieces = pieces

    def _cover(self, graph: RegionGraph, grid: Grid) -> int:
        pieces = check_whole("pieces", self.pieces, most=_MOST_PIECES)
        rows, columns = (
            list(pairwise(sorted({side * piece // pieces for piece in range(pieces + 1)})))
            for side in _size(grid)
        )

        @cache
        def rectangle(top: int, bottom: int, left: int, right: int) -> int:
            cuts = [
                (rectangle(top, cut, left, right), rectangle(cut, bottom, left, right))
                for cut in range(top + 1, bottom)
            ] + [
                (rectangle(top, bottom, left, cut), rectangle(top, bottom, cut, right))
                for cut in range(left + 1, right)
            ]
            if cuts:
                return graph.join(*cuts)
            down, across = enumerate(range(*rows[top])), list(enumerate(range(*columns[left])))
            return _quartered(
                graph, {(i, j): grid[y, x] for i, y in down for j, x in across}, both_ways=False
            )

        return rectangle(0, len(rows), 0, len(columns))


class ConvSPN(ImageStructure):
    """A deep generalised convolutional SPN (van de Wolfshaar and Pronobis 2020).

    Each layer slides a window over the image in steps of one. A window is the product of four windows of the
    layer below, half as wide, so windows overlap but the factors of a product never do. What lies outside the
    image is padding. The root mixes every way to tile the image with four windows of the last layer. Each
    position has its own weights.

    Parameters
    ----------
    shape, units, layer, leaves
        As for `QuadTree`.
    pooling : int, optional
        How many of the first layers halve the image, with windows that do not overlap. By default, as many as
        bring its longer side down to 8.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        units: int = 32,
        pooling: int | None = None,
        layer: Layer = "cp-t",
        leaves: Leaves = "auto",
    ) -> None:
        super().__init__(shape, units, layer, leaves)
        self.pooling = pooling

    def _cover(self, graph: RegionGraph, grid: Grid) -> int:
        pooling = max(0, (max(_size(grid)) - 1).bit_length() - 3) if self.pooling is None else self.pooling
        for _ in range(check_whole("pooling", pooling, least=0)):
            grid = _halved(graph, grid, both_ways=False)
        (height, width), side = _size(grid), 1

        def quarters(i: int, j: int) -> list[int | None]:
            return [grid.get((i + down, j + right)) for down in (0, side) for right in (0, side)]

        while side < max(height, width):
            corners = [(i, j) for i in range(1 - 2 * side, height) for j in range(1 - 2 * side, width)]
            grid, side = {corner: graph.join(quarters(*corner)) for corner in corners}, 2 * side
        return graph.join(*(quarters(i, j) for i in range(1 - side, 1) for j in range(1 - side, 1)))
