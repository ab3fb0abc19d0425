"""A circuit as a ``torch.nn.Module``."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from credalpc.arrays import Floats
from credalpc.deep.devices import device_of, dtype_of, return_memory
from credalpc.deep.layers import Layers, Source
from credalpc.deep.leaves import Scales, tables
from credalpc.deep.operations import Seeded
from credalpc.errors import DataError
from credalpc.model.checks import checked
from credalpc.model.layout import Layout
from credalpc.quadrature.skeleton import hollow
from credalpc.queries.asking import rows_of

# In single precision a smaller weight in a matrix product could leave a unit with a value of zero.
LEAST_SINGLE_LOG_WEIGHT = -50.0
# The parameters in a fold whose memory is worth handing back.
_LARGE_FOLD = 1 << 15


class Differentiable(nn.Module):
    """Log-likelihoods of a layout's shape, differentiable in whatever supplies its parameters.

    Rows are ``(n, variables)`` tensors as `encode` makes them: numbers, positions of categories, and NaN for a
    cell that is marginalised.
    """

    def __init__(self, layout: Layout, layers: Layers, target: int | None) -> None:
        super().__init__()
        self.layout, self.layers, self.target = hollow(layout), layers, target
        if target is not None and not layout.variables[target].categories:
            raise DataError(
                f"the target must have categories, and {layout.variables[target].name!r} has none"
            )

    def source(self) -> Source:
        """The parameters of each fold, as they are now."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def encode(self, X: Any) -> Tensor:
        """An array or a frame as rows on this module's device. The target's column may be absent."""
        target = None if self.target is None else self.layout.variables[self.target].name
        return torch.tensor(rows_of(self.layout, X, target).matrix(), device=self.device)

    def _checked(self, rows: Any) -> Tensor:
        if not isinstance(rows, Tensor) or rows.shape[1:] != (len(self.layout.variables),) or not len(rows):
            found = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            raise DataError(
                f"rows must be a tensor of shape (n, {len(self.layout.variables)}) with n > 0, as encode gives, "
                f"not {found}"
            )
        return rows

    def forward(self, rows: Tensor) -> Tensor:
        """The log-likelihood of each row."""
        logs: Tensor = self.layers(self.source(), self._checked(rows))
        return logs[0]

    def log_joint(self, rows: Tensor) -> Tensor:
        """The log-likelihood of each row with each class, ``(n, classes)``: the logits of a classifier."""
        if self.target is None:
            raise DataError("log_joint needs a class variable: give target= when making the module")
        classes = torch.arange(len(self.layout.variables[self.target].categories), device=self.device)
        logs: Tensor = self.layers(self.source(), self._checked(rows), classes[:, None].expand(-1, len(rows)))
        return logs.T

    @torch.no_grad()
    def to_layout(self, counts: Floats | None = None) -> Layout:
        """The layout with the present parameters, normalised in double precision."""
        layout, source = self.layout, self.source()
        parameters, starts = np.empty(len(layout.parameters)), layout.parameter_start
        for index, layer in enumerate(self.layers.each):
            if (raw := source.at(index)) is not None:
                table = layer.table(raw.double().expand(len(layer.blocks), -1, -1)).cpu().numpy()
                for block, own in zip(layer.blocks, table, strict=True):
                    parameters[starts[block] : starts[block + 1]] = own.ravel()
                # A network's outputs make room as the result grows.
                source.held[index] = None
                if table.size >= _LARGE_FOLD:
                    return_memory()
        return checked(
            replace(layout, parameters=parameters, counts=layout.counts if counts is None else counts)
        )

    def counts(self, batches: Iterable[Tensor]) -> Floats:
        """How many of these rows reach each unit, in expectation; for a leaf, with its cell observed."""
        each = self.layers.each
        with torch.no_grad():
            held, raw = self.source()
        fixed = Source([own if own is None else own.detach() for own in held], raw)
        like = next(own for own in held if own is not None)
        probes = [like.new_zeros(len(layer.blocks), layer.shape.width, 1).requires_grad_() for layer in each]
        totals = [torch.zeros_like(probe, dtype=torch.float64) for probe in probes]
        for batch in batches:
            logs = self.layers(fixed, batch, probes=probes)
            flows = torch.autograd.grad(Seeded.run((logs.isfinite().to(logs),), logs), probes)
            for total, flow in zip(totals, flows, strict=True):
                total += flow
        counts = np.full(len(self.layout.counts), np.nan)
        for layer, total in zip(each, totals, strict=True):
            if layer.has_parameters:
                for block, own in zip(layer.blocks, total.cpu().numpy(), strict=True):
                    counts[self.layout.units(block)] = own[:, 0]
        return counts


class CircuitModule(Differentiable):
    """A circuit whose own weights and leaf parameters are trainable. `Circuit.to_torch` makes one.

    Every value of the parameters is a normalised circuit, so any optimiser may step freely. A weight that is
    exactly zero stays so, and indicators are fixed.
    """

    def __init__(
        self,
        layout: Layout,
        target: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        floors: Floats | None = None,
    ) -> None:
        place, dtype = device_of(device), dtype_of(dtype)
        super().__init__(layout, Layers(layout, Scales.of(layout, floors), target, place), target)
        self.raw = nn.ParameterDict()
        for index, layer in enumerate(self.layers.each):
            if layer.has_parameters:
                raw = layer.raw(tables(layout, layer.blocks)).to(dtype)
                if dtype == torch.float32 and layer.shape.operation in ("dense", "tucker"):
                    raw.clamp_(min=LEAST_SINGLE_LOG_WEIGHT)
                self.raw[str(index)] = nn.Parameter(raw, layer.family is None or layer.family.trainable)
        self.to(place)

    def source(self) -> Source:
        return Source([self.raw.get(str(index)) for index in range(len(self.layers.each))])
