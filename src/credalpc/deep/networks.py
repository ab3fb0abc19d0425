"""An integral circuit in torch: its networks, evaluated on a quadrature's grid, supply the parameters."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import softplus

from credalpc.deep.devices import device_of, dtype_of
from credalpc.deep.fused import networks
from credalpc.deep.layers import Layers, Source
from credalpc.deep.leaves import Scales, tables
from credalpc.deep.module import Differentiable
from credalpc.deep.operations import Net
from credalpc.model.layout import LEAF, MIX
from credalpc.quadrature.rules import Grid
from credalpc.quadrature.skeleton import Network, Skeleton

Arrays = Mapping[str, NDArray[Any]]
# Below this, softplus would give a weight that a matrix product in single precision cannot use.
_LEAST_OUTPUT = -40.0


class Functions(nn.Module):
    """One `Network`, on every combination of the points. The last input runs fastest."""

    frequencies: Tensor
    outer: Tensor
    inner: Tensor
    weights: Tensor
    biases: Tensor
    head_weights: Tensor
    head_biases: Tensor

    def __init__(self, network: Network, arrays: Arrays, points: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        for name in network.shapes:
            values = torch.tensor(arrays[name], dtype=dtype)
            if name == "frequencies":
                self.register_buffer(name, values)
            else:
                self.register_parameter(name, nn.Parameter(values))
        self._points = points
        self._set_angles()
        self.register_load_state_dict_post_hook(Functions._set_angles)  # type: ignore[no-untyped-call]

    def _set_angles(self, *_: object) -> None:
        """The features of the points, which have to follow the frequencies when a state is loaded."""
        turns = 2 * math.pi * self.frequencies.cpu().double()[..., None] * self._points
        outer = turns.new_zeros(len(turns), 1)
        for further in turns.unbind(1)[:-1]:
            outer = (outer[:, :, None] + further[:, None]).flatten(1)
        for name, angles in (("outer", outer), ("inner", turns[:, -1])):
            self.register_buffer(name, torch.cat([angles.cos(), angles.sin()]).to(self.frequencies), False)

    def forward(self) -> Net:
        return Net(self.outer, self.inner, self.weights, self.biases, self.head_weights, self.head_biases)


class IntegralModule(Differentiable):
    """The quadrature of an integral circuit, trainable through its networks. `IntegralCircuit.to_torch` makes one."""

    log_weights: Tensor

    def __init__(
        self,
        skeleton: Skeleton,
        arrays: list[Arrays],
        grid: Grid,
        target: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
    ) -> None:
        place, dtype = device_of(device), dtype_of(dtype)
        layout = skeleton.layout(len(grid.points))
        labels = {block: index for index, own in enumerate(skeleton.networks) for block in own.blocks}
        super().__init__(layout, Layers(layout, Scales(*skeleton.scales), target, place, labels), target)
        self.skeleton, points = skeleton, torch.tensor(grid.points)
        self.register_buffer("log_weights", torch.tensor(np.log(grid.weights), dtype=dtype), False)
        self.functions = nn.ModuleList(
            Functions(network, own, points, dtype)
            for network, own in zip(skeleton.networks, arrays, strict=True)
        )
        # For each network its folds, and then which of its functions they need, if not all in order.
        self._folds: list[list[int]] = [[] for _ in arrays]
        self.fixed = nn.ParameterDict()
        for index, layer in enumerate(self.layers.each):
            if layer.blocks[0] in labels:
                self._folds[labels[layer.blocks[0]]].append(index)
            elif layer.has_parameters:
                raw = layer.raw(tables(skeleton.template, layer.blocks)).to(dtype)
                self.fixed[str(index)] = nn.Parameter(raw, requires_grad=False)
        for network, folds, functions in zip(skeleton.networks, self._folds, self.functions, strict=True):
            blocks = [block for index in folds for block in self.layers.each[index].blocks]
            order = torch.from_numpy(np.searchsorted(network.blocks, blocks))
            functions.register_buffer("order", None if blocks == sorted(blocks) else order, False)
        self.to(place)

    def arrays(self) -> list[Arrays]:
        """A copy of the networks' present arrays."""
        return [
            {name: values.cpu().numpy().copy() for name, values in functions.state_dict().items()}
            for functions in self.functions
        ]

    def source(self) -> Source:
        held: list[Tensor | None] = [self.fixed.get(str(index)) for index in range(len(self.layers.each))]
        for label, outputs in enumerate(networks([functions() for functions in self.functions])):
            for index, own in zip(self._folds[label], self._dealt(label, outputs), strict=True):
                held[index] = own
        return Source(held, self._raw)

    def _dealt(self, label: int, outputs: Tensor) -> list[Tensor]:
        """A network's outputs, ``(functions, outputs, combinations)``, for each of its folds."""
        functions, folds = self.functions[label], self._folds[label]
        outputs = outputs.view(-1, self.skeleton.networks[label].outputs, outputs.shape[2])
        if len(outputs) == 1:
            return [outputs] * len(folds)
        if isinstance(order := functions.order, Tensor):
            outputs = outputs.index_select(0, order)
        return list(outputs.split_with_sizes([len(self.layers.each[index].blocks) for index in folds]))

    def _raw(self, index: int, outputs: Tensor) -> Tensor:
        """A fold's parameters. A weight is the rule's weight times the integrand."""
        if str(index) in self.fixed:
            return outputs
        block = self.layers.each[index].blocks[0]
        kind, points = self.layout.kind_list[block], len(self.log_weights)
        if kind >= LEAF:
            return outputs.mT.contiguous()
        logs = softplus(outputs.clamp(min=_LEAST_OUTPUT)).log()
        if kind == MIX:
            return logs.mT
        rule = self.log_weights
        if self.skeleton.integrated(block) == 2:
            rule = (rule[:, None] + rule).flatten()
        given = points if self.skeleton.ranks[block] else 1
        logs = logs.view(len(logs), -1, len(self.layout.children[block]), given, len(rule)) + rule
        return logs.transpose(2, 3).reshape(len(logs), self.layout.width_list[block], -1)
