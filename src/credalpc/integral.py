"""Probabilistic integral circuits: circuits whose sums are integrals over continuous latent variables."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.errors import CircuitError
from credalpc.formats.modelfile import Arrays, ModelFile, write_model
from credalpc.model.layout import Layout
from credalpc.model.nodes import Node, Product, Sum, numbers
from credalpc.quadrature.rules import Domain, Grid, Rule, check_domain, grid
from credalpc.quadrature.skeleton import IntegralUnit, Network, Skeleton
from credalpc.queries.query import position

if TYPE_CHECKING:
    from credalpc.deep.networks import IntegralModule

#: The name under which a model file holds an integral circuit's layout and header, and that starts its arrays'.
ENTRY = "integral"
_COUNTING_BATCH = 256


@dataclass(frozen=True, eq=False, repr=False)
class IntegralCircuit:
    """An integral circuit whose integrands and leaves are given by small networks. `PIC` learns one.

    It can be loaded and inspected without torch; `materialize` and `to_torch` run the networks, and need it.

    Attributes
    ----------
    weights : list of dict
        The arrays of each of the `networks`.
    points, rule, domain
        The quadrature that it was trained with, and the default of `materialize`.
    """

    skeleton: Skeleton
    weights: list[Mapping[str, NDArray[Any]]]
    points: int
    rule: Rule
    domain: Domain

    def __post_init__(self) -> None:
        grid(self.points, self.rule, self.domain)
        for index, (network, arrays) in enumerate(zip(self.networks, self.weights, strict=True)):
            shapes = {name: array.shape for name, array in arrays.items() if np.isfinite(array).all()}
            if shapes != network.shapes:
                raise CircuitError(f"the arrays of network {index} are not finite, or do not fit it")

    def __repr__(self) -> str:
        return (
            f"IntegralCircuit({len(self.variables):,} variables, {self.n_latents:,} latent variables, "
            f"{len(self.units):,} integral units, {self.n_parameters:,} parameters)"
        )

    @property
    def variables(self) -> list[str]:
        """The names of the observed variables."""
        return list(self.skeleton.template.index)

    @property
    def units(self) -> list[IntegralUnit]:
        """Each integral, with its latent variables and the position of its network."""
        return self.skeleton.units

    @property
    def networks(self) -> list[Network]:
        """The shape of each network, and the blocks that it serves."""
        return self.skeleton.networks

    @property
    def n_latents(self) -> int:
        """The number of latent variables."""
        return len({latent for unit in self.units for latent in unit.over})

    @property
    def n_parameters(self) -> int:
        """The number of trainable parameters, which no quadrature changes."""
        return sum(array.size for own in self.weights for name, array in own.items() if name != "frequencies")

    def to_torch(
        self,
        points: int | None = None,
        rule: Rule | None = None,
        domain: Domain | None = None,
        *,
        target: str | None = None,
        device: Any = "cpu",
        dtype: Any = None,
    ) -> "IntegralModule":
        """A quadrature as a ``torch.nn.Module`` whose parameters are the networks'. See `Circuit.to_torch`."""
        from credalpc.deep.networks import IntegralModule

        chosen = grid(
            self.points if points is None else points,
            self.rule if rule is None else rule,
            self.domain if domain is None else domain,
        )
        column = None if target is None else position(self.skeleton.template, target)
        return IntegralModule(self.skeleton, self.weights, chosen, column, device, dtype)

    def updated(self, module: "IntegralModule") -> Self:
        """A copy with the present weights of a module from `to_torch`."""
        return replace(self, weights=module.arrays())

    def materialize(
        self, points: int | None = None, rule: Rule | None = None, domain: Domain | None = None, X: Any = None
    ) -> "Quadrature":
        """The ordinary circuit that a quadrature gives, with a unit for each point.

        Parameters
        ----------
        rule : {"trapezoid", "midpoint", "simpson", "gauss-legendre"}
        domain : (low, high)
            The range of every latent variable. Each conditional density is normalised over it.
        X : table, optional
            Rows from which to take the counts that `ImpreciseDirichlet` needs.
        """
        module = self.to_torch(points, rule, domain, dtype="float64")
        counts = None if X is None else module.counts(module.encode(X).split(_COUNTING_BATCH))
        return Quadrature.of(module.to_layout(counts), self)

    def contents(self) -> tuple[dict[str, Layout], dict[str, Any], Arrays]:
        """Entries for a model file's circuits, header and arrays."""
        skeleton = self.skeleton
        header = {name: getattr(skeleton, name) for name in ("marker", "width", "sharing", "leaf_sharing")}
        arrays = {
            f"{ENTRY}/{i}/{name}": array for i, own in enumerate(self.weights) for name, array in own.items()
        }
        header = {"skeleton": header, "points": self.points, "rule": self.rule, "domain": self.domain}
        return {ENTRY: skeleton.template}, {ENTRY: header}, {**arrays, f"{ENTRY}/scales": skeleton.scales}

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """The inverse of `contents`."""
        header = file.header[ENTRY]
        skeleton = Skeleton(file.layouts[ENTRY], scales=file.arrays[f"{ENTRY}/scales"], **header["skeleton"])
        weights: list[Mapping[str, NDArray[Any]]] = [
            {name: file.arrays[f"{ENTRY}/{index}/{name}"] for name in network.shapes}
            for index, network in enumerate(skeleton.networks)
        ]
        return cls(skeleton, weights, header["points"], header["rule"], header["domain"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `credalpc.load` reads."""
        write_model(path, ENTRY, *self.contents())


class Quadrature(Circuit):
    """An ordinary circuit that remembers, as ``integral``, the integral circuit that it came from."""

    integral: IntegralCircuit

    @classmethod
    def of(cls, layout: Layout, integral: IntegralCircuit) -> Self:
        if layout.variables != integral.skeleton.template.variables:
            raise CircuitError("the integral circuit is not over the variables of its quadrature")
        circuit = cls.from_layout(layout)
        circuit.integral = integral
        return circuit

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file with the circuit and the networks, which `credalpc.load` reads."""
        layouts, header, arrays = self.integral.contents()
        write_model(path, "circuit", {"circuit": self.layout, **layouts}, header, arrays)

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """The circuit of any model file that has networks."""
        return cls.of(file.layouts["circuit"], IntegralCircuit.from_file(file))

    def __reduce__(self) -> Any:
        return self.of, (self.layout, self.integral), {"n_jobs": self.n_jobs}


class Integral:
    """An integral unit written by hand: ``integral of density(z, parent) * product of children(z) dz``.

    Parameters
    ----------
    children : Integrals and functions
        An `Integral` has this one's latent variable as its parent. A function takes an array of values of z and
        returns a node with a unit for each, such as ``lambda z: Gaussian("x", z, 1)``.
    log_density : function
        Of ``z`` at the root, and elsewhere of ``z`` and the parent's variable, as arrays that broadcast. It need
        not be normalised.
    domain : (low, high), optional
        The range of z, in place of the one given to `materialize`.
    """

    def __init__(
        self,
        children: Iterable["Integral | Callable[[Floats], Node]"],
        log_density: Callable[..., ArrayLike],
        domain: Domain | None = None,
    ) -> None:
        self.children, self.log_density = list(children), log_density
        self.domain = None if domain is None else check_domain(domain)
        for part in (log_density, *(child for child in self.children if not isinstance(child, Integral))):
            if not callable(part):
                raise CircuitError(f"an Integral is made of Integrals and functions, not {part!r}")

    def materialize(
        self,
        points: int,
        rule: Rule = "trapezoid",
        domain: Domain = (-1.0, 1.0),
        variables: Sequence[str] | None = None,
    ) -> Circuit:
        """The circuit that a quadrature gives, with this unit as its root. See `IntegralCircuit.materialize`."""
        return Circuit(self._node(lambda own: grid(points, rule, own or domain), ()), variables)

    def _node(self, grid_of: Callable[[Domain | None], Grid], parent: tuple[Floats, ...]) -> Node:
        z, weights = grid_of(self.domain)
        factors = [
            c._node(grid_of, (z[:, None],)) if isinstance(c, Integral) else c(z) for c in self.children
        ]
        logs = numbers(self.log_density(z, *parent), "an Integral's log_density") + np.log(weights)
        logs = np.broadcast_to(logs, (len(parent[0]) if parent else 1, len(z)))
        top = logs.max(axis=1, keepdims=True)
        if not (abs(top) < math.inf).all():
            raise CircuitError(
                "an Integral's log_density is NaN or infinite somewhere, or has no mass on its domain"
            )
        shares = np.exp(logs - top)
        return Sum([Product(factors)], shares / shares.sum(axis=1, keepdims=True))
