"""Likelihoods and their contamination bounds on a torch device."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.deep.devices import Replay, device_of
from credalpc.deep.layers import Contaminated
from credalpc.deep.module import LEAST_SINGLE_LOG_WEIGHT, CircuitModule
from credalpc.errors import IntractableError
from credalpc.model.layout import Layout, spans
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.queries.bounds import Bounds
from credalpc.queries.settable import SetTable

# The numbers in the widest fold of a batch, which bounds the memory of a pass: on a processor, and on a GPU.
_BATCH_NUMBERS = {"cpu": 1 << 18, "cuda": 1 << 26}
_MANY_PARAMETERS = 1_000_000


class _Server:
    """A circuit on a device, which answers one caller at a time."""

    def __init__(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
        self.module, self.device = CircuitModule(layout, None, device, dtype), device
        widest = max(len(layer.blocks) * layer.shape.size for layer in self.module.layers.each)
        self._step, self._lock = max(16, _BATCH_NUMBERS[device.type] // widest), threading.Lock()
        self._precise, self._credal = Replay(), Replay()
        self._sets: tuple[SetTable, float] | None = None
        self._ends: list[Contaminated] = []

    def likelihood(self, rows: Rows) -> Floats:
        with self._lock:
            return self._answers(self._precise, [None], rows)

    def bounds(self, table: SetTable, level: float, rows: Rows) -> Floats:
        with self._lock:
            if self._sets != (table, level):
                levels = [self._levels(table, level, layer.blocks) for layer in self.module.layers.each]
                self._ends = [Contaminated(levels, upper) for upper in (False, True)]
                self._sets, self._credal = (table, level), Replay()
            return self._answers(self._credal, self._ends, rows)

    def _levels(self, table: SetTable, level: float, blocks: list[int]) -> Tensor | None:
        if not any(block in table.sets for block in blocks):
            return None
        layout = table.layout
        units = spans(np.array([layout.unit_start[block] for block in blocks]), layout.widths[blocks])
        return torch.tensor(table.epsilon(units, np.array([level])), device=self.device).view(
            len(blocks), -1, 1
        )

    @torch.no_grad()
    def _answers(self, replay: Replay, ends: Sequence[Contaminated | None], rows: Rows) -> Floats:
        logs = np.empty((len(ends), len(rows)))
        in_order = np.array_equal(rows.columns, np.arange(len(rows.columns)))
        for start in range(0, len(rows), self._step):
            cells = rows.chunk(start, start + self._step)
            cells = cells[:, : len(rows.columns)] if in_order else Rows.of(cells, rows.columns).matrix()
            batch = torch.from_numpy(np.require(cells, requirements=["C", "W"])).to(self.device)
            logs[:, start : start + self._step] = replay(partial(self._passes, ends), batch).cpu().numpy()
        return logs

    def _passes(self, ends: Sequence[Contaminated | None], batch: Tensor) -> Tensor:
        return torch.cat([self.module.layers(self.module.source(), batch, contaminated=end) for end in ends])


def _precise_dtype(layout: Layout) -> torch.dtype:
    """Single precision for a large circuit over categories, unless a weight is too small for it."""
    if "torch dtype" not in layout.cache:
        weights = layout.parameters
        single = len(weights) >= _MANY_PARAMETERS and set(layout.families) <= {Categorical, Indicator}
        single = single and weights.min(where=weights > 0, initial=1) > math.exp(LEAST_SINGLE_LOG_WEIGHT)
        layout.cache["torch dtype"] = torch.float32 if single else torch.float64
    dtype: torch.dtype = layout.cache["torch dtype"]
    return dtype


def _server(layout: Layout, device: Any, dtype: torch.dtype) -> _Server:
    key = ("torch", device_of(device), dtype)
    if key not in layout.cache:
        layout.cache[key] = _Server(layout, *key[1:])
    server: _Server = layout.cache[key]
    return server


def log_likelihood(layout: Layout, rows: Rows, device: Any) -> Floats:
    """The log-density of each row's observed cells."""
    return np.asarray(_server(layout, device, _precise_dtype(layout)).likelihood(rows)[0])


def log_likelihood_bounds(table: SetTable, level: float, rows: Rows, device: Any) -> Bounds:
    """Bounds on `log_likelihood`, for sets that are contaminations."""
    for block in table.general:
        raise IntractableError(
            f"{table.layout.label(block)} has the set {type(table.sets[block]).__name__}, but a torch device "
            "bounds only Contamination and ImpreciseDirichlet; leave device out"
        )
    lower, upper = _server(table.layout, device, torch.float64).bounds(table, level, rows)
    return Bounds(lower, upper, np.ones(len(rows), dtype=bool))
