"""Errors in what the user passed. All are ``ValueError``s."""


class CircuitError(ValueError):
    """A node, a weight or a local set does not make a valid circuit."""


class DataError(ValueError):
    """A table, a column or a cell cannot be used."""


class GuaranteeError(ValueError):
    """The held-out rows cannot support the requested guarantee."""


class ImpossibleEvidenceError(ValueError):
    """The evidence has probability zero in every circuit considered."""


class IntractableError(ValueError):
    """A leaf family cannot answer this query."""


class ModelFileError(ValueError):
    """A file is not a model that this version can read, or a model cannot be written to one."""


class UnseenCategoryWarning(UserWarning):
    """A cell holds a category that the model does not know."""
