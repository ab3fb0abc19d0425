"""Reading any saved model back."""

import os
from typing import Any

from credalpc.circuit import Circuit, CredalCircuit
from credalpc.formats.modelfile import ModelFile, read_model, refusing_invalid
from credalpc.integral import ENTRY, IntegralCircuit, Quadrature


def load(path: str | os.PathLike[str]) -> Any:
    """Load a model written by its ``save`` method. No code from the file is run.

    Returns
    -------
    Circuit, CredalCircuit, IntegralCircuit, CredalClassifier or CircuitDensity
        Whichever was saved.

    Raises
    ------
    ModelFileError
        If the file is not a model, is truncated or altered, or comes from a newer format.
    """
    file = read_model(path)
    with refusing_invalid(path):
        return _restore(file)


def _restore(file: ModelFile) -> Any:
    # The estimators import scikit-learn, which a plain circuit does not need.
    if file.kind == "circuit" and ENTRY in file.header:
        return Quadrature.from_file(file)
    if file.kind == "circuit":
        layout = file.layouts["circuit"]
        return CredalCircuit.from_layout(layout) if layout.is_credal else Circuit.from_layout(layout)
    if file.kind == "classifier":
        from credalpc.estimators.classifier import CredalClassifier

        return CredalClassifier.from_file(file)
    if file.kind == "density":
        from credalpc.estimators.density import CircuitDensity

        return CircuitDensity.from_file(file)
    if file.kind == "integral":
        return IntegralCircuit.from_file(file)
    raise ValueError(f"the kind {file.kind!r} is unknown to this version")
