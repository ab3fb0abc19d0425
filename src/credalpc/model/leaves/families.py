"""The families that a model file can hold, by the name under which it holds them."""

from credalpc.model.leaves.base import Leaf
from credalpc.model.leaves.binomial import Binomial
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.forest.trees import Trees
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.leaves.histogram import Histogram
from credalpc.model.leaves.kernel import KernelDensity
from credalpc.model.leaves.multivariate.leaf import MultivariateGaussian
from credalpc.model.leaves.poisson import Poisson

FAMILIES: dict[str, type[Leaf]] = {
    family.__name__: family
    for family in (
        Categorical,
        Indicator,
        Gaussian,
        Poisson,
        Histogram,
        Binomial,
        MultivariateGaussian,
        Trees,
        KernelDensity,
    )
}
