"""Naive Bayes, the simplest class-discriminative circuit."""

import numpy as np

from credalpc.learn.base import Structure
from credalpc.learn.perclass import PerClass
from credalpc.model.nodes import Node
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import product, table_marginals


class NaiveBayes(Structure):
    """Columns that are independent given the class: Gaussian for numbers and categorical for the rest.

    Without a class this is the product of the columns' distributions.
    """

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        if data.target is not None:
            return PerClass(self).build(data, rng)
        whole = table_marginals(data)
        return product(whole.refit(whole.standardise(data.values)).leaves())
