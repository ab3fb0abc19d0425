"""The model file: named arrays in a safetensors container, with a JSON header and a checksum."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from credalpc.data.variables import Kind, Variable
from credalpc.errors import ModelFileError
from credalpc.formats.atomic import atomic_write
from credalpc.formats.values import from_json, to_json
from credalpc.model.checks import restored
from credalpc.model.layout import Layout

VERSION = 1
#: The one metadata entry. The container writes several in no fixed order, and equal models would differ.
ENTRY = "credalpc"

Arrays = dict[str, NDArray[Any]]


class ModelFile(NamedTuple):
    """What a model file holds: the kind of model, its checked circuits, and its own values and arrays."""

    kind: str
    layouts: dict[str, Layout]
    header: dict[str, Any]
    arrays: Arrays


def write_model(
    path: str | os.PathLike[str],
    kind: str,
    layouts: dict[str, Layout],
    header: dict[str, Any],
    arrays: Arrays,
) -> None:
    """Write a model atomically.

    ``arrays`` are numeric or boolean. ``header`` takes nested typed values, arrays of labels included.
    """
    tensors = {f"model/{name}": array for name, array in arrays.items()}
    circuits = []
    for position, (name, layout) in enumerate(layouts.items()):
        tensors |= {f"circuit{position}/{key}": array for key, array in layout.arrays().items()}
        variables = [
            [variable.name, variable.kind, list(variable.categories)] for variable in layout.variables
        ]
        circuits.append({"name": name, "variables": variables, "header": layout.header()})
    write_container(path, to_json({"kind": kind, "circuits": circuits, "header": header}), tensors)


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    """Read a model file and check all of it. A file that cannot be trusted is a `ModelFileError`."""
    contents, tensors = read_container(path)
    with refusing_invalid(path):
        contents = from_json(contents)
        layouts = {
            circuit["name"]: restored(
                _variables(circuit["variables"]), circuit["header"], _under(f"circuit{position}/", tensors)
            )
            for position, circuit in enumerate(contents["circuits"])
        }
        return ModelFile(str(contents["kind"]), layouts, dict(contents["header"]), _under("model/", tensors))


@contextmanager
def refusing_invalid(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report whatever goes wrong in making sense of a file's contents as a `ModelFileError`."""
    try:
        yield
    except ModelFileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ModelFileError(f"{os.fspath(path)} does not hold a valid model: {reason}") from error


def write_container(path: str | os.PathLike[str], contents: Any, tensors: Arrays) -> None:
    """Write JSON contents and arrays under the format's version and their checksum."""
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    for name, array in tensors.items():
        if array.dtype.kind not in "biuf":
            raise ModelFileError(f"a model file cannot hold the array {name!r}, of type {array.dtype}")
    entry = {"version": VERSION, "sha256": _checksum(contents, tensors), "contents": contents}
    try:
        payload = safetensors.numpy.save(tensors, metadata={ENTRY: _dump(entry)})
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"the model does not fit a model file: {error}") from error
    with atomic_write(path) as file:
        file.write(payload)


def read_container(path: str | os.PathLike[str]) -> tuple[Any, Arrays]:
    """Return the JSON contents and arrays of a file that is whole and of this version."""
    name = os.fspath(path)
    # The container's own errors for a missing, forbidden or directory path do not say which it was.
    Path(path).open("rb").close()
    with refusing_invalid(path):
        try:
            with safetensors.safe_open(name, framework="numpy") as file:
                entry = _entry(name, file.metadata())
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ModelFileError(f"{name} is not a credalpc model file, or is cut short ({error})") from error
        if entry["sha256"] != _checksum(entry["contents"], tensors):
            raise ModelFileError(f"{name} is damaged: its contents do not match their checksum")
        return entry["contents"], tensors


def _entry(name: str, metadata: dict[str, str] | None) -> Any:
    if not metadata or ENTRY not in metadata:
        raise ModelFileError(f"{name} is a safetensors file, but not a credalpc model file")
    entry = json.loads(metadata[ENTRY])
    version = entry["version"]
    if version > VERSION:
        raise ModelFileError(
            f"{name} has format version {version}, newer than the {VERSION} read here; upgrade credalpc"
        )
    if version != VERSION:
        raise ModelFileError(f"{name} has the unknown format version {version}")
    return entry


def _dump(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _checksum(contents: Any, tensors: Arrays) -> str:
    names = sorted(tensors)
    index = [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]
    digest = hashlib.sha256(_dump([contents, index]).encode())
    for name in names:
        digest.update(tensors[name].reshape(-1).data)
    return digest.hexdigest()


def _under(prefix: str, tensors: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _variables(entries: list[Any]) -> tuple[Variable, ...]:
    for name, kind, categories in entries:
        if not isinstance(name, str) or kind not in get_args(Kind) or not isinstance(categories, list):
            raise ValueError(f"the variable {name!r} is malformed")
    return tuple(Variable(name, kind, tuple(categories)) for name, kind, categories in entries)
