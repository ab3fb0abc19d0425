"""The upward pass over folds. It holds no parameters: they come from whoever runs it."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from credalpc.deep.folds import Fold, Stage, fold, stages
from credalpc.deep.fused import dense, fetch, workers
from credalpc.deep.leaves import Family, Scales, check_families, family_of
from credalpc.deep.operations import Link, LogSum, Probed, Tucker, recomputed
from credalpc.model.layout import Layout

# The numbers per row in a fold. A processor wants a batch of them in its cache, and a GPU wants few calls.
_FOLD_SIZE = {"cpu": 1024, "cuda": 1 << 18}
# A pass whose gradient would need more numbers than this keeps only those between stages, and runs each again.
_MOST_KEPT = 1 << 23
# The numbers per row that a stage keeps. A GPU has room for the whole pass.
_STAGE_SIZE = {"cpu": 8192, "cuda": math.inf}


class Source(NamedTuple):
    """A tensor for each fold that has parameters, and ``raw(fold, tensor)``, which makes them of it.

    Raw parameters are unconstrained: for sums, logarithms of weights up to a constant.
    """

    held: list[Tensor | None]
    raw: Callable[[int, Tensor], Tensor] = lambda index, held: held

    def at(self, index: int) -> Tensor | None:
        return None if (held := self.held[index]) is None else self.raw(index, held)


class Contaminated(NamedTuple):
    """One end of a pass in which each fold's units, ``(blocks, units, 1)``, have these levels."""

    levels: list[Tensor | None]
    upper: bool


class _Pass(NamedTuple):
    raw: Callable[[int, Tensor], Tensor]
    classes: Tensor | None
    contaminated: Contaminated | None


class Layer(nn.Module):
    """One fold. Its log-values are ``(blocks, units, variants, rows)``, a variant for each class asked about."""

    def __init__(self, layout: Layout, own: Fold, folds: list[Fold], scales: Scales) -> None:
        super().__init__()
        self.shape, self.blocks = own.shape, own.blocks
        self.sources = [edges.source for edges in own.edges]
        self.family: Family | None = None
        if own.shape.operation == "leaf":
            self.family = family_of(layout, own.blocks, scales)
        units = [len(folds[source].blocks) * folds[source].shape.width for source in self.sources]
        self._links = [Link(e, count // own.shape.grain) for e, count in zip(own.edges, units, strict=True)]
        self.links = nn.ModuleList(self._links)

    @property
    def has_parameters(self) -> bool:
        return self.shape.operation not in ("product", "outer")

    def raw(self, table: Tensor) -> Tensor:
        """Unconstrained parameters for the layout's own."""
        return table.log() if self.family is None else self.family.raw(table)

    def table(self, raw: Tensor) -> Tensor:
        """The inverse of `raw`."""
        return raw.softmax(2) if self.family is None else self.family.table(raw)

    def operands(self, sources: list[Tensor], variants: int) -> Tensor:
        """The log-values that the blocks combine, ``(blocks, terms, variants * rows)``."""
        grain, rows = self.shape.grain, sources[0].shape[3]
        count = len(self.blocks) * sum(self.shape.operands) // grain
        first = sources[0]
        if (
            len(sources) > 1
            or not self._links[0].unchanged
            or first.numel() != count * grain * variants * rows
        ):
            pieces = [source.reshape(-1, grain, *source.shape[2:]) for source in sources]
            first = fetch((count, grain, variants, rows), self._links, pieces)
        return first.reshape(len(self.blocks), -1, variants * rows)

    def forward(self, raw: Tensor, terms: Tensor) -> Tensor:
        operation, width = self.shape.operation, self.shape.width
        if operation == "dense":
            return dense(raw.softmax(2).expand(len(terms), -1, -1), terms)
        if operation == "tucker":
            return Tucker.run(raw.softmax(2).expand(len(terms), -1, -1), self._sides(terms))
        if operation == "product":
            return terms
        if operation == "outer":
            left, right = terms.split_with_sizes(self.shape.operands, 1)
            return (left[:, :, None] + right[:, None]).flatten(1, 2)
        each = torch.unflatten(terms, 1, (-1, width if operation == "mix" else 1))
        return LogSum.run(each + raw.log_softmax(2).mT[..., None])

    def _sides(self, terms: Tensor) -> Tensor:
        return torch.unflatten(terms, 1, (-1, 2, self.shape.grain))

    def extreme(self, raw: Tensor, terms: Tensor, epsilon: Tensor, upper: bool) -> Tensor:
        """``(1 - epsilon) * the precise sum + epsilon * its least or greatest term``."""
        end = torch.amax if upper else torch.amin
        each = torch.unflatten(terms, 1, (-1, self.shape.width if self.shape.operation == "mix" else 1))
        if self.shape.operation == "tucker":
            each = end(self._sides(terms), 3).sum(2, keepdim=True)
        return torch.logaddexp(self(raw, terms) + torch.log1p(-epsilon), end(each, 1) + epsilon.log())


class Layers(nn.Module):
    """The folds of a layout.

    Parameters
    ----------
    target : int or None
        A variable whose cells may be replaced by several variants, for which only its ancestors are repeated.
    labels : dict, optional
        Blocks with different labels are kept in different folds.
    """

    def __init__(
        self,
        layout: Layout,
        scales: Scales,
        target: int | None,
        device: torch.device,
        labels: Mapping[int, Hashable] | None = None,
    ) -> None:
        super().__init__()
        check_families(layout)
        # Where networks supply the parameters, no tables share the cache with the values.
        size = _FOLD_SIZE[device.type] * (workers() if device.type == "cpu" else 1) * (2 if labels else 1)
        folds = fold(layout, size, target, labels)
        self.each = [Layer(layout, own, folds, scales) for own in folds]
        self.layers = nn.ModuleList(self.each)
        self._stages = stages(folds, max(_STAGE_SIZE[device.type], 4 * size))
        self._kept = sum(own.kept for own in folds)
        order = [index for stage in self._stages for index in stage.folds]
        self._last_reader = {source: index for index in order for source in self.each[index].sources}

    def forward(
        self,
        source: Source,
        rows: Tensor,
        classes: Tensor | None = None,
        contaminated: Contaminated | None = None,
        probes: list[Tensor] | None = None,
    ) -> Tensor:
        """The log-likelihood of each row, ``(variants, rows)``.

        ``classes``, ``(variants, rows)``, stand in for the target's cells. ``probes``, one for each fold, change
        nothing, but their gradients are the flows through its units.
        """
        columns, asked = rows.T.double().contiguous(), _Pass(source.raw, classes, contaminated)
        lean = torch.is_grad_enabled() and self._kept * len(rows) > _MOST_KEPT
        values: dict[int, Tensor] = {}
        for stage in self._stages:
            inputs: list[Any] = [columns]
            for earlier in stage.reads:
                inputs.append(
                    values.pop(earlier) if self._last_reader[earlier] in stage.folds else values[earlier]
                )
            for index in stage.folds:
                inputs += [source.held[index], None if probes is None else probes[index]]
            run = partial(self._stage, stage, asked)
            found = recomputed(run, *inputs) if lean and stage is not self._stages[-1] else run(*inputs)
            values.update(zip(stage.gives, found, strict=True))
        return values[len(self.each) - 1][0, 0]

    def _stage(self, stage: Stage, asked: _Pass, columns: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        """``inputs`` are the values that the stage reads, and then each fold's tensor and probe."""
        values, own = dict(zip(stage.reads, inputs, strict=False)), inputs[len(stage.reads) :]
        for index, held, probe in zip(stage.folds, own[::2], own[1::2], strict=True):
            layer = self.each[index]
            classes = asked.classes if layer.shape.targeted else None
            variants = 1 if classes is None else len(classes)
            if layer.family is None:
                taken = (values.pop(s) if self._last_reader[s] == index else values[s] for s in layer.sources)
                given = layer.operands(list(taken), variants)
            else:
                given = layer.family.cells(columns, classes)
            step: Family | Layer = layer.family or layer
            raw, ends = None if held is None else asked.raw(index, held), asked.contaminated
            if ends and raw is not None and (levels := ends.levels[index]) is not None:
                logs = step.extreme(raw, given, levels, ends.upper)
            else:
                logs = step(raw, given)
            if probe is not None:
                logs = Probed.run(logs, probe, None if layer.family is None else ~given.isnan())
            values[index] = torch.unflatten(logs, 2, (variants, -1))
        return tuple(values[index] for index in stage.gives)
