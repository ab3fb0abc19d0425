"""What the classifier and the density share: reading tables, seeding, and further training."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from credalpc.circuit import Circuit
from credalpc.data.grids import Grid, Grids
from credalpc.data.pixels import pixel_schema
from credalpc.data.schema import ColumnInfo, Schema, infer_schema
from credalpc.data.tables import Table
from credalpc.integral import IntegralCircuit, Quadrature
from credalpc.learn.auto import Learned
from credalpc.learn.base import Structure
from credalpc.recipes import is_auto
from credalpc.train.adam import Adam


def generator(random_state: Any) -> np.random.Generator:
    """A generator from None, a seed, a ``RandomState`` or a ``Generator``, by scikit-learn's conventions."""
    if isinstance(random_state, np.random.Generator):
        return random_state
    return np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))


class CircuitEstimator(BaseEstimator):
    """An estimator whose model is one circuit over the columns of a table."""

    structure: Any
    training: Any
    circuit_: Circuit
    structure_: Any
    description_: str
    _schema: Schema
    _grids: Grids

    @property
    def columns_(self) -> tuple[ColumnInfo, ...]:
        """How each training column was read, and whether it was set aside."""
        return self._fitted_schema().columns

    @property
    def ranges_(self) -> dict[str, Grid]:
        """For each number or date in use, its ``step``, ``least`` and ``most`` in training; dates in seconds."""
        pairs = zip(self._fitted_schema().variables, self._grids.each(), strict=True)
        return {variable.name: grid for variable, grid in pairs if grid != Grid()}

    @property
    def n_features_in_(self) -> int:
        """The number of training columns, those set aside included."""
        return len(self.columns_)

    @property
    def feature_names_in_(self) -> Any:
        """The names of the training columns, if they had names."""
        if not self._fitted_schema().named:
            raise AttributeError("feature_names_in_ exists only after fitting on a table with column names")
        return np.array(self._schema.names, dtype=object)

    @property
    def integral_(self) -> IntegralCircuit:
        """After fitting a `PIC`, the integral circuit of which ``circuit_`` is a quadrature."""
        if not isinstance(circuit := getattr(self, "circuit_", None), Quadrature):
            raise AttributeError("integral_ exists only after fitting a PIC")
        return circuit.integral

    def __sklearn_is_fitted__(self) -> bool:
        return "_schema" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fitted_schema(self) -> Schema:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self._schema

    def _start_fit(self) -> None:
        """Check the shared parameters, and forget the old model, so that a failed fit leaves none."""
        self.__dict__.pop("_schema", None)
        if not is_auto(self.structure) and not isinstance(self.structure, Structure):
            raise ValueError(
                f"structure must be 'auto' or an object such as LearnSPN(), not {self.structure!r}"
            )
        trainer = hasattr(self.training, "train") and not isinstance(self.training, type)
        if not (is_auto(self.training) or self.training is None or trainer):
            raise ValueError(f"training must be 'auto', None or a trainer object, not {self.training!r}")
        if is_auto(self.structure) and isinstance(self.training, Adam):
            raise ValueError(
                "structure='auto' may choose forests or kernels, which Adam cannot train: "
                "name a structure, such as RatSPN() or HCLT(), or leave training='auto'"
            )

    def _infer_schema(self, table: Table, for_classes: bool = False) -> Schema:
        if pixels := getattr(self.structure, "pixels", None):
            return pixel_schema(table, pixels)
        return infer_schema(table, self.categorical_features, for_classes=for_classes)

    def _adopt(self, learned: Learned) -> None:
        self.circuit_, self.structure_, self.description_ = (
            learned.circuit,
            learned.structure,
            learned.description,
        )
        self.circuit_.n_jobs = self.n_jobs
