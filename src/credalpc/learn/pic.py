"""Learning integral circuits over a region graph."""

from copy import deepcopy
from typing import Any, Literal

import numpy as np

from credalpc.circuit import Circuit
from credalpc.integral import IntegralCircuit, Quadrature
from credalpc.learn.base import Structure
from credalpc.learn.perclass import PerClass
from credalpc.learn.regions.base import RegionStructure
from credalpc.model.layout import LEAF
from credalpc.model.leaves.categorical import Categorical
from credalpc.quadrature import start
from credalpc.quadrature.rules import Domain, Rule, check_domain
from credalpc.quadrature.skeleton import Sharing, Skeleton
from credalpc.recipes import check_range, check_whole
from credalpc.train.adam import Adam, Pace
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals, table_marginals

# On tables the faster pace gave sharper networks, which need more points to settle, and were no more accurate.
_TABLE_PACE, _IMAGE_PACE = Pace(rate=0.005, memory=0.999, warm_up=0), Pace(rate=0.01, memory=0.99, warm_up=50)
# From this many levels on, a pixel's latent variable starts as its brightness.
_MANY_LEVELS = 8


class PIC(Structure):
    """A probabilistic integral circuit (Gala et al. 2024), which needs torch to be learned.

    Each region of the structure has a continuous latent variable in place of its units, and each sum becomes
    an integral whose conditional density is a small network. `Adam` trains the networks through a quadrature.
    The fitted estimator's ``circuit_`` is that quadrature, and ``integral_`` the `IntegralCircuit`.

    Parameters
    ----------
    structure : Structure
        One that is laid out on regions, such as `QuadGraph`, `HCLT` or `RatSPN`, or `PerClass` of one. Its
        ``layer`` and ``leaves`` apply.
    points : int, optional
        The points of the quadrature in training. By default the structure's ``units``.
    rule : {"trapezoid", "midpoint", "simpson", "gauss-legendre"}
    domain : (low, high)
        The range of every latent variable.
    width : int, optional
        Fourier features, and units in each layer of a network. By default 256 for images and otherwise 64.
    sharing : {"composite", "full", "none"}
        Within a layer, the integrands have one trunk and a head each (C-sharing), are one function (F-sharing),
        or are separate networks.
    leaf_sharing : {"auto", "composite", "full", "none"}
        The same for leaves of one family and size. "auto" is "full" for pixels and otherwise "composite".
    frequency : float
        The deviation of the random frequencies, in cycles over half of the domain.
    """

    def __init__(
        self,
        structure: Structure,
        points: int | None = None,
        rule: Rule = "trapezoid",
        domain: Domain = (-1.0, 1.0),
        width: int | None = None,
        sharing: Sharing = "composite",
        leaf_sharing: Sharing | Literal["auto"] = "auto",
        frequency: float = 1.0,
    ) -> None:
        self.structure = structure
        self.points = points
        self.rule = rule
        self.domain = domain
        self.width = width
        self.sharing = sharing
        self.leaf_sharing = leaf_sharing
        self.frequency = frequency

    @property
    def pixels(self) -> Literal["auto", "levels", "numbers"] | None:
        return getattr(self.structure, "pixels", None)

    def prepare(self, data: TrainingSet) -> TrainingSet:
        return _regions_of(self.structure).prepare(data)

    def default_training(self) -> Adam:
        return Adam()

    def for_each_class(self) -> "PIC":
        """``PerClass(PIC(s))`` is ``PIC(PerClass(s))``: the networks of all classes are trained together."""
        return deepcopy(self).set_params(structure=PerClass(self.structure))

    def initial(self, data: TrainingSet, rng: np.random.Generator) -> IntegralCircuit:
        """The integral circuit with untrained networks."""
        points = _regions_of(self.structure).units if self.points is None else self.points
        low, high = domain = check_domain(self.domain)
        deviation = check_range("frequency", self.frequency, 0, 1e6, above=True) * 2 / (high - low)
        data = self.prepare(data)
        skeleton = self._skeleton(data, rng)
        weights: list[Any] = [start.random_weights(network, deviation, rng) for network in skeleton.networks]
        if self.pixels is not None:
            weights = _aligned(skeleton, weights, domain, table_marginals(data))
        return IntegralCircuit(skeleton, weights, points, self.rule, domain)

    def learn(self, data: TrainingSet, rng: np.random.Generator, trainer: Any) -> Quadrature:
        """Train new networks, and return their quadrature with the counts of the rows."""
        if trainer is not None and not isinstance(trainer, Adam):
            raise ValueError(f"the networks of a PIC are trained by Adam, not by {trainer!r}")
        adam = Adam(epochs=0) if trainer is None else trainer
        adam.check(data)
        integral = self.initial(data, rng)
        target = None if data.target is None else data.variables[data.target].name
        module = integral.to_torch(target=target, device=adam.device)
        layout = adam.run(module, data, rng, _TABLE_PACE if self.pixels is None else _IMAGE_PACE, repr(self))
        return Quadrature.of(layout, integral.updated(module))

    def _skeleton(self, data: TrainingSet, rng: np.random.Generator) -> Skeleton:
        if data.target is None and isinstance(self.structure, PerClass):
            raise ValueError("PerClass needs a class column; for a density give PIC the structure inside it")
        # Lay the structure out with a number of units that tells latent variables from the classes.
        classes = 1 if data.target is None else len(data.variables[data.target].categories)
        marker = 3 if classes in (2, 4) else 2
        structure = deepcopy(self.structure)
        regions = _regions_of(structure)
        regions.set_params(**{name: marker for name in ("units", "leaf_units") if hasattr(regions, name)})
        template = Circuit(structure.build(data, rng), data.variables).layout
        whole, images = table_marginals(data), self.pixels is not None
        leaf_sharing = (
            ("full" if images else "composite") if self.leaf_sharing == "auto" else self.leaf_sharing
        )
        width = (256 if images else 64) if self.width is None else check_whole("width", self.width, least=2)
        scales = np.array([whole.centre, whole.scale, 0.8 * whole.floor])
        return Skeleton(template, marker, scales, width, self.sharing, leaf_sharing)


def _regions_of(structure: object) -> RegionStructure:
    inner = structure.structure if isinstance(structure, PerClass) else structure
    if not isinstance(inner, RegionStructure):
        raise ValueError(
            f"PIC needs a structure on regions, such as HCLT() or QuadGraph(), not {structure!r}"
        )
    return inner


def _aligned(skeleton: Skeleton, weights: list[Any], domain: Domain, whole: Marginals) -> list[Any]:
    """If pixels have many levels, networks under which each latent variable is the brightness of its region."""
    template, networks, aligned = skeleton.template, skeleton.networks, {}
    for index, network in enumerate(networks):
        block = network.blocks[0]
        levels = template.kind_list[block] >= LEAF and template.family(block) is Categorical
        if levels and network.outputs >= _MANY_LEVELS:
            shares = np.mean([whole.shares_of(template.children[own][0]) for own in network.blocks], axis=0)
            aligned[index] = start.brightness(network, weights[index], domain, shares)
    for index, network in enumerate(networks if aligned else ()):
        if network.inputs == 2 and skeleton.ranks[network.blocks[0]]:
            aligned[index] = start.persistence(network, weights[index], domain)
    return [aligned.get(index, own) for index, own in enumerate(weights)]
