"""Kernel densities on ranks: each remembered row tilts the features' marginals towards itself."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from credalpc.arrays import Floats, Ints, aligned_copy, aligned_zeros
from credalpc.engine.jit import jit
from credalpc.engine.program import Value
from credalpc.engine.simd import LANES
from credalpc.engine.structs import address_of
from credalpc.model.leaves import scoring
from credalpc.model.leaves.base import Leaf, LeafBounds, Site, Terms, draw
from credalpc.model.leaves.binned import Bins, Codes
from credalpc.model.leaves.locating import Locator, locate

#: No two rows are further apart than this, so that distances add up exactly in 16 bits.
LONGEST = 32767
_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class _Kernels:
    """The kernels as they are evaluated. Each unit's are padded, with weight 0, to whole vectors.

    Attributes
    ----------
    columns : (m,) array
        The features in which a kernel differs from the marginal.
    centres : (m, kernels) array
        Each kernel's bin; -1 where it has none.
    log_norms : (m, kernels) array
        The logarithm of the marginal's mean of each kernel factor.
    blocks : array
        The centres' places, which ``record`` points to.
    """

    columns: Ints
    centres: Codes
    log_norms: Floats
    starts: Ints
    blocks: NDArray[np.int16]
    record: scoring.Kernels


class KernelDensity(Leaf):
    """A mixture of product kernels for each unit, over numbers and categories together. Always precise.

    With ``q_j`` the binned marginal of feature j, a unit's density is::

        prod_j q_j(x_j) * (1 - share + share * sum_i w_i * prod_j exp(-rate * distance_j(x_j, c_ij)) / Z_ij)

    where ``Z_ij`` normalises each factor, so a missing cell simply drops out.

    Parameters
    ----------
    bins : Bins
    positions : (all bins,) integers
        Two bins of a number are as far apart as their positions, which must not fall. A category variable
        has one value throughout: the distance between any two different categories.
    centres : (kernels, d) integers
        The bins of each kernel's row, unit after unit. At -1 the kernel keeps that feature's marginal.
    weights : (kernels,) array
        Summing to 1 within each unit.
    sizes : (width,) integers
        The number of kernels in each unit, at least 1.
    rate, share : float
    """

    imprecise_with = "never"
    exact_mode = False

    def __init__(
        self,
        bins: Bins,
        positions: ArrayLike,
        centres: ArrayLike,
        weights: ArrayLike,
        sizes: ArrayLike,
        rate: float,
        share: float = 1.0,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(bins.variables, np.size(sizes), count, name)
        parameters, structure = bins.pack()
        self.parameters = np.concatenate([parameters, [rate, share], np.ravel(weights)], dtype=np.float64)
        integers = [structure, np.ravel(positions), np.ravel(sizes), np.ravel(centres)]
        self.structure = np.concatenate(integers, dtype=np.int32)

    @cached_property
    def _parts(self) -> tuple[Bins, Floats, Codes, Codes, Codes]:
        """The bins; the rate, share and weights; the positions; the sizes; and the centres."""
        bins, reals, integers = Bins.unpack(self.variables, self.parameters, self.structure)
        total = len(bins.masses)
        positions, sizes, centres = np.split(integers, [total, total + self.width])
        return bins, reals, positions, sizes, centres

    def check(self) -> None:
        bins, reals, positions, sizes, centres = self._parts
        bins.check()
        count = int(sizes.sum(dtype=np.int64))
        fits = len(sizes) == self.width and (sizes > 0).all() and len(reals) == count + 2
        self._require(
            fits and len(centres) == count * len(self.variables), "a centre and a weight per kernel"
        )
        self._require(0 <= reals[0] < 1e100 and 0 < reals[1] <= 1, "a finite rate and a share in (0, 1]")
        totals = np.add.reduceat(reals[2:], np.cumsum(sizes) - sizes)
        self._require((reals[2:] > 0).all() and (abs(totals - 1) < 1e-9).all(), "weights that sum to 1")
        rows = centres.reshape(count, -1)
        self._require(((rows >= -1) & (rows < bins.sizes)).all(), "centres within the bins")
        inner = np.delete(np.arange(len(positions)), bins.offsets[:-1])
        rises, numeric = positions[inner] - positions[inner - 1], np.repeat(bins.tails > 0, bins.sizes)[inner]
        ordered = (positions >= 0).all() and np.where(numeric, rises >= 0, rises == 0).all()
        reaches = positions[bins.offsets[1:] - 1].astype(np.int64)
        short = reaches.sum() <= LONGEST and (bins.sizes[reaches > 0] <= LONGEST).all()
        self._require(ordered and short, f"rising positions, with no distance above {LONGEST}")

    def _smoothed(self, column: int, values: Floats) -> Floats:
        """The marginal's mean of ``values * kernel``, (n, bins), for a kernel at each bin in turn."""
        bins, reals, positions, _, _ = self._parts
        span = bins.span(column)
        masses = np.ascontiguousarray(values * bins.masses[span])
        if bins.tails[column]:
            smoothed = masses.copy()
            _spread(masses, np.exp(-reals[0] * np.diff(positions[span])), smoothed)
            return smoothed
        kept = math.exp(-reals[0] * positions[span][0])
        return np.asarray((1 - kept) * masses + kept * masses.sum(axis=1, keepdims=True))

    @cached_property
    def _kernels(self) -> _Kernels:
        bins, reals, positions, sizes, rows = self._parts
        starts = np.cumsum([0, *(-(-sizes // LANES) * LANES)], dtype=np.int64)
        size = int(starts[-1] + -starts[-1] % scoring.BLOCK)
        slots = np.arange(sizes.sum()) + np.repeat(starts[:-1] - np.cumsum(sizes) + sizes, sizes)
        starts[-1], reaches = size, positions[bins.offsets[1:] - 1]
        columns = np.flatnonzero(reaches)
        centres = np.full((len(columns), size), -1, dtype=np.int32)
        centres[:, slots] = rows.reshape(len(slots), -1).T[columns]
        log_norms, log_weights = aligned_zeros(*centres.shape), np.full(size, -math.inf)
        for k, column in enumerate(columns.tolist()):
            log_norms[k] = np.append(np.log(self._smoothed(column, np.ones((1, 1)))), 0.0)[centres[k]]
        log_weights[slots] = np.log(reals[2:])
        codes = np.arange(len(positions)) - np.repeat(bins.offsets[:-1], bins.sizes)
        places = np.where(np.repeat(bins.tails > 0, bins.sizes), positions, codes).astype(np.int32)
        blocks = np.where(centres < 0, -1, places[bins.offsets[columns, np.newaxis] + centres]).astype(
            np.int16
        )
        blocks = aligned_copy(
            blocks.reshape(len(columns), size // scoring.BLOCK, scoring.BLOCK).swapaxes(0, 1)
        )
        lowest = rows.reshape(len(slots), -1).min(axis=0)
        record = scoring.Kernels(
            score=scoring.score.address,
            features=len(columns),
            units=self.width,
            size=size,
            columns=columns,
            firsts=bins.offsets[columns],
            places=places,
            penalties=np.where(bins.tails == 0, reaches, np.minimum(lowest, 0))[columns].astype(np.int64),
            centres=address_of(blocks),
            log_norms=log_norms,
            log_weights=aligned_copy(log_weights - log_norms.sum(axis=0)),
            starts=starts,
            rate=float(reals[0]),
            log_share=math.log(reals[1]),
            log_rest=math.log1p(-reals[1]) if reals[1] < 1 else -math.inf,
        )
        # Another thread's program may already point to its own record.
        own = _Kernels(columns, centres, log_norms, starts, blocks, record)
        return cast(_Kernels, vars(self).setdefault("_kernels", own))

    @cached_property
    def _locator(self) -> Locator:
        return cast(Locator, vars(self).setdefault("_locator", self._parts[0].locator()))

    def __getstate__(self) -> dict[str, Any]:
        # Records hold addresses, which mean nothing in a copy.
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_parts", "_kernels", "_locator")
        }

    def emit(self, site: Site) -> Value:
        builder, record, locator = site.builder, self._kernels.record, self._locator
        tile, cost = builder.memory(locator.tile_size), record.size * (record.features + 8) // 8
        builder.step(
            locate,
            0,
            data=site.variables,
            option=locator.address,
            memory=tile,
            cost=40 * locator.features,
        )
        size = (1 + self.width) * LANES + scoring.scratch_size(record.features)
        own: dict[str, Any] = {"option": record.address, "stride": tile, "memory": builder.memory(size)}
        slots = builder.step(scoring.density, self.width, cost=cost, **own)
        return builder.value(slots, slots)

    def _scores(self, codes: Codes, every: bool = False) -> tuple[Floats, Floats]:
        """The log-ratio to the marginals of each unit's mixture, and with ``every`` of each weighted kernel."""
        record, rows = self._kernels.record, len(codes)
        batch = scoring.Batch(
            rows=rows,
            codes=codes,
            row_stride=codes.shape[1],
            column_stride=1,
            totals=np.empty((self.width, rows)),
            unit_stride=rows,
            scores=np.empty((rows * every, record.size)),
            score_stride=record.size * every,
            scratch=aligned_zeros(scoring.scratch_size(record.features)),
        )
        scoring.score.call(record.address, batch.address)
        return batch.totals.T, batch.scores

    def log_ratios(self, codes: Codes) -> Floats:
        """For rows given as bins: the logarithm of the sum over i in the formula above, (n, width)."""
        return self._scores(codes)[0]

    def _factors(self, terms: Terms) -> list[tuple[int, Floats, Floats]]:
        return [(column, *self._parts[0].expectations(column, term)) for column, term in terms.items()]

    def _weighted(self, codes: Codes, factors: list[tuple[int, Floats]]) -> tuple[Floats, Floats, Floats]:
        """Each kernel's part, (n, kernels), and the marginals', (n, width), of the factors' mean, scaled.

        The third result is each unit's log-scale, (n, width).
        """
        (bins, reals, *_), own = self._parts, self._kernels
        totals, scores = self._scores(codes, every=True)
        with np.errstate(divide="ignore"):
            background = np.log1p(-reals[1])
        scale = np.logaddexp(background, totals + math.log(reals[1]))
        parts = reals[1] * np.exp(scores - np.repeat(scale, np.diff(own.starts), axis=1))
        rest = np.exp(background - scale)
        for column, values in factors:
            mean = (values @ bins.masses[bins.span(column)])[:, np.newaxis]
            rest = rest * mean
            if len(found := np.flatnonzero(own.columns == column)):
                means = np.hstack([self._smoothed(column, values), mean])
                mean = means[:, own.centres[found[0]]] * np.exp(-own.log_norms[found[0]])
            parts *= mean
        return parts, rest, scale

    def _pieces(self, count: int) -> list[slice]:
        step = max(1, _SCORES_AT_ONCE // int(self._kernels.starts[-1]))
        return [slice(start, start + step) for start in range(0, count, step)]

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        bins, reals, *_ = self._parts
        codes, log_marginal = bins.locate(rows)
        if not terms:
            logs = self.log_ratios(codes) + math.log(reals[1])
            logs = np.logaddexp(logs, math.log1p(-reals[1])) if reals[1] < 1 else logs
            return LeafBounds(1.0, 1.0, logs + log_marginal[:, np.newaxis])
        factors = self._factors(terms)
        value, logs = np.empty((2, len(rows), self.width))
        for piece in self._pieces(len(rows)):
            own = [(column, _rows_of(values, piece)) for column, values, _ in factors]
            parts, rest, logs[piece] = self._weighted(codes[piece], own)
            value[piece] = np.add.reduceat(parts, self._kernels.starts[:-1], axis=1) + rest
        return LeafBounds(value, value, logs + log_marginal[:, np.newaxis] + sum(f[2] for f in factors))

    def _draw_bins(self, column: int, centres: Ints, factor: Floats | None, rng: np.random.Generator) -> Ints:
        """A bin for each row from one feature of its kernel, or at -1 of the marginal, times a factor."""
        (bins, reals, positions, _, _), values = self._parts, np.ones((1, 1)) if factor is None else factor
        span = bins.span(column)
        masses = np.ascontiguousarray(values * bins.masses[span])
        if not bins.tails[column]:
            apart = (np.arange(bins.sizes[column]) != centres[:, np.newaxis]) & (centres[:, np.newaxis] >= 0)
            return draw(masses * np.exp(-reals[0] * positions[span] * apart), rng)
        totals = np.column_stack([self._smoothed(column, values), masses.sum(axis=1)])
        shares = totals[np.arange(len(centres)) % len(totals), centres] * rng.random(len(centres))
        chosen = np.empty(len(centres), dtype=np.int64)
        _walk_out(masses, np.exp(-reals[0] * np.diff(positions[span])), centres, shares, chosen)
        return chosen

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        bins, own = self._parts[0], self._kernels
        codes, factors = bins.locate(rows)[0], {column: values for column, values, _ in self._factors(terms)}
        owners = np.repeat(np.arange(self.width), np.diff(own.starts))
        for piece in self._pieces(len(rows)):
            local = {column: _rows_of(values, piece) for column, values in factors.items()}
            parts, rest, _ = self._weighted(codes[piece], list(local.items()))
            unit = units[piece, np.newaxis]
            picked = draw(np.hstack([parts * (owners == unit), np.take_along_axis(rest, unit, axis=1)]), rng)
            centres = np.full((len(self.variables), len(picked)), -1)
            centres[own.columns] = np.where(
                picked < len(owners), own.centres.take(picked, 1, mode="clip"), -1
            )
            for column in np.flatnonzero(np.isnan(rows[piece]).any(axis=0)).tolist():
                codes[piece, column] = self._draw_bins(column, centres[column], local.get(column), rng)
        result = rows.copy()
        for column in np.flatnonzero(np.isnan(rows).any(axis=0)).tolist():
            drawn = bins.draw(column, codes[:, column].clip(0).astype(np.int64), terms.get(column), rng)
            result[:, column] = np.where(np.isnan(rows[:, column]), drawn, rows[:, column])
        return result

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        """Completes each row from the kernel that fits its observed cells best."""
        bins, own = self._parts[0], self._kernels
        owners, codes = np.repeat(np.arange(self.width), np.diff(own.starts)), bins.locate(rows)[0]
        best = np.tile(bins.densest - bins.offsets[:-1], (len(rows), 1))
        for piece in self._pieces(len(rows)):
            scores = np.where(
                owners == units[piece, np.newaxis], self._scores(codes[piece], True)[1], -math.inf
            )
            centres = own.centres[:, scores.argmax(axis=1)].T
            best[piece, own.columns] = np.where(centres < 0, best[piece, own.columns], centres)
        result = np.where(np.isnan(rows), bins.peaks[bins.offsets[:-1] + best], rows)
        return result, self.expectation(result, {}, np.zeros(1)).log_scale[np.arange(len(rows)), units]


def _rows_of(values: Floats, piece: slice) -> Floats:
    return values if len(values) == 1 else values[piece]


@jit
def _walk_out(masses: Floats, decays: Floats, centres: Ints, shares: Floats, chosen: Ints) -> None:
    """Go outward from each centre, where most of the mass is, until the row's share of it has been passed."""
    for row, centre in enumerate(centres):
        own, left, start = masses[min(row, len(masses) - 1)], shares[row], max(centre, 0)
        chosen[row], upward, downward = start, 1.0, 1.0
        for step in range(len(own)):
            up, down = start + step, start - step - 1
            if up < len(own):
                upward *= decays[up - 1] if step and centre >= 0 else 1.0
                if upward * own[up] > 0:
                    chosen[row], left = up, left - upward * own[up]
            if down >= 0 and left >= 0:
                downward *= decays[down]
                if downward * own[down] > 0:
                    chosen[row], left = down, left - downward * own[down]
            if left < 0:
                break


@jit
def _spread(masses: Floats, decays: Floats, smoothed: Floats) -> None:
    """Add to each bin the others' masses, which decay at each step between neighbours."""
    last = len(decays)
    for row in range(len(masses)):
        upward = downward = 0.0
        for b in range(last):
            upward = (upward + masses[row, b]) * decays[b]
            downward = (downward + masses[row, last - b]) * decays[last - b - 1]
            smoothed[row, b + 1] += upward
            smoothed[row, last - b - 1] += downward
