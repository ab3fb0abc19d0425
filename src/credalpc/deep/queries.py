"""Likelihoods and their contamination bounds on a torch device, in double precision."""

from typing import Any

import numpy as np
import torch

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.deep.layers import Contaminated
from credalpc.deep.module import CircuitModule, device_of
from credalpc.errors import IntractableError
from credalpc.model.layout import Layout, spans
from credalpc.queries.bounds import Bounds
from credalpc.queries.settable import SetTable

# The numbers in the widest fold of a batch, which bounds the memory of a pass: on a processor, and on a GPU.
_BATCH_NUMBERS = {"cpu": 1 << 18, "cuda": 1 << 26}


def _module(layout: Layout, device: Any) -> CircuitModule:
    key = ("torch", device_of(device))
    if key not in layout.cache:
        layout.cache[key] = CircuitModule(layout, None, device, torch.float64)
    module: CircuitModule = layout.cache[key]
    return module


@torch.no_grad()
def _passes(module: CircuitModule, rows: Rows, ends: list[Contaminated | None]) -> Floats:
    widest = max(len(layer.blocks) * layer.shape.size for layer in module.layers.each)
    step = max(16, _BATCH_NUMBERS[module.device.type] // widest)
    logs, source = np.empty((len(ends), len(rows))), module.source()
    present = torch.tensor(rows.columns >= 0, device=module.device)
    columns = torch.tensor(rows.columns, device=module.device)[present]
    for start in range(0, len(rows), step):
        cells = torch.tensor(np.ascontiguousarray(rows.chunk(start, min(start + step, len(rows)))))
        batch = torch.full((len(cells), len(present)), np.nan, dtype=torch.float64, device=module.device)
        batch[:, present] = cells.to(module.device)[:, columns]
        for found, end in zip(logs, ends, strict=True):
            found[start : start + step] = module.layers(source, batch, contaminated=end)[0].cpu().numpy()
    return logs


def log_likelihood(layout: Layout, rows: Rows, device: Any) -> Floats:
    """The log-density of each row's observed cells."""
    return np.asarray(_passes(_module(layout, device), rows, [None])[0])


def log_likelihood_bounds(table: SetTable, level: float, rows: Rows, device: Any) -> Bounds:
    """Bounds on `log_likelihood`, for sets that are contaminations."""
    layout = table.layout
    for block in table.general:
        raise IntractableError(
            f"{layout.label(block)} has the set {type(table.sets[block]).__name__}, but a torch device bounds "
            "only Contamination and ImpreciseDirichlet; leave device out"
        )
    module, starts = _module(layout, device), np.array(layout.unit_start)
    levels: list[torch.Tensor | None] = []
    for layer in module.layers.each:
        levels.append(None)
        if any(block in table.sets for block in layer.blocks):
            epsilon = table.epsilon(
                spans(starts[layer.blocks], layout.widths[layer.blocks]), np.array([level])
            )
            levels[-1] = torch.tensor(epsilon, device=module.device).view(len(layer.blocks), -1, 1)
    lower, upper = _passes(module, rows, [Contaminated(levels, False), Contaminated(levels, True)])
    return Bounds(lower, upper, np.ones(len(rows), dtype=bool))
