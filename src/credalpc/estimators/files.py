"""An estimator's parameters and columns as plain values for the model file."""

import math
import os
from dataclasses import astuple
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator

import credalpc
from credalpc.circuit import Circuit
from credalpc.data.grids import Grids
from credalpc.data.schema import ColumnInfo, Schema
from credalpc.errors import ModelFileError
from credalpc.estimators.base import CircuitEstimator
from credalpc.formats.modelfile import Arrays, ModelFile, write_model
from credalpc.formats.values import to_json
from credalpc.integral import ENTRY, Quadrature
from credalpc.model.layout import Layout
from credalpc.model.sets import LocalSet, is_built_in, set_from_json, set_to_json
from credalpc.recipes import Recipe

Estimator = TypeVar("Estimator", bound=CircuitEstimator)


def _describe_parameters(estimator: BaseEstimator | Recipe) -> dict[str, Any]:
    """Each parameter as a tagged value, from which `_restore_parameters` rebuilds it."""
    return {name: _describe(value) for name, value in estimator.get_params(deep=False).items()}


def _restore_parameters(described: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments from `_describe_parameters`."""
    return {name: _restore(value) for name, value in described.items()}


def _describe(value: Any) -> list[Any]:
    name = type(value).__name__
    if (
        isinstance(value, BaseEstimator | Recipe)
        and name in dir(credalpc)
        and getattr(credalpc, name) is type(value)
    ):
        return [name, _describe_parameters(value)]
    if isinstance(value, LocalSet) and is_built_in(value):
        return ["set", set_to_json(value)]
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return ["value", None]
    if isinstance(value, set | frozenset | range) or hasattr(value, "to_list"):
        value = list(value)
    try:
        to_json(value)
    except ModelFileError:
        # Only refitting needs such a parameter, and loading may run no code: keep its description.
        return ["value", f"<{name}, not kept in the model file>"]
    return ["value", value]


def _restore(described: list[Any]) -> Any:
    """One parameter. Only the package's own parameter objects can be made."""
    name, content = described
    if name == "value":
        return content
    if name == "set":
        return set_from_json(content)
    kind = getattr(credalpc, name) if name in dir(credalpc) else None
    if not isinstance(kind, type) or not issubclass(kind, BaseEstimator | Recipe):
        raise ValueError(f"{name!r} is not a structure, a trainer or a guarantee")
    return kind(**_restore_parameters(content))


def describe_common(estimator: CircuitEstimator) -> dict[str, Any]:
    """The header entries that every estimator has."""
    return {
        "parameters": _describe_parameters(estimator),
        "structure": _describe(estimator.structure_),
        "description": estimator.description_,
        "columns": [astuple(column) for column in estimator.columns_],
        "named": hasattr(estimator, "feature_names_in_"),
        "image": estimator._fitted_schema().image,
    }


def write_estimator(
    path: str | os.PathLike[str],
    kind: str,
    estimator: CircuitEstimator,
    header: dict[str, Any],
    layouts: dict[str, Layout],
    arrays: Arrays,
) -> None:
    """Write an estimator's circuit, with the networks behind it if it has any, beside its own entries."""
    arrays = arrays | {"grids": np.array(estimator._grids)}
    if hasattr(estimator, "integral_"):
        more = estimator.integral_.contents()
        layouts, header, arrays = layouts | more[0], header | more[1], arrays | more[2]
    write_model(path, kind, {"circuit": estimator.circuit_.layout, **layouts}, header, arrays)


def restore_common(kind: type[Estimator], file: ModelFile) -> tuple[Estimator, Schema]:
    """An estimator with its circuit, and its columns, which the caller checks against that circuit."""
    header = file.header
    schema = Schema(
        tuple(ColumnInfo(*column) for column in header["columns"]), bool(header["named"]), header["image"]
    )
    if schema.image is not None and (
        not all(type(side) is int and side > 0 for side in schema.image)
        or math.prod(schema.image) != len(schema.columns)
    ):
        raise ValueError("the shape of the images is malformed")
    if not all(isinstance(name, str) for name in schema.names) or len(set(schema.names)) < len(schema.names):
        raise ValueError("the column names are malformed")
    model = kind(**_restore_parameters(header["parameters"]))
    if file.layouts["circuit"].is_credal:
        raise ValueError("an estimator's circuit must be precise")
    model.circuit_ = Circuit.from_layout(file.layouts["circuit"])
    if ENTRY in header:
        model.circuit_ = Quadrature.from_file(file)
    model.structure_, model.description_ = _restore(header["structure"]), str(header["description"])
    model._grids = Grids.restore(file.arrays["grids"], schema.variables)
    return model, schema
