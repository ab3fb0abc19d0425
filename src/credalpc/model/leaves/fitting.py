"""What a leaf family provides so that EM can fit it."""

from typing import ClassVar, NamedTuple

from credalpc.arrays import Floats, Ints

#: Variances come from raw moments in standard units, which resolve this share of a squared mean.
RESOLUTION = 1e-11


class Scales(NamedTuple):
    """For some columns: the standard units ``(x - centre) / scale``, the least variance in them, and the
    number of categories."""

    centre: Floats
    scale: Floats
    floor: Floats
    categories: Ints


class Exponential:
    """Many units of a one-variable family whose log-density is ``coefficients @ features(x)``.

    Their statistics are the sums of the features under each unit's flows. The first feature is always 1.

    Parameters
    ----------
    table : (units, parameters) array
        The parameters before training.
    scales : Scales
        Of each unit's column.
    """

    size: ClassVar[int]

    def __init__(self, table: Floats, scales: Scales) -> None:
        self.initial, self.scales = table, scales

    @staticmethod
    def features(cells: Floats, scales: Scales) -> list[Floats]:
        """All but the first feature of some cells, (n, columns). It is ignored what a missing cell gives."""
        raise NotImplementedError

    def coefficients(self, table: Floats) -> list[Floats]:
        """For each feature, its coefficient in each unit. Minus infinity is allowed."""
        raise NotImplementedError

    def moments(self, table: Floats) -> list[Floats]:
        """The mean of each feature after the first, for as many as `fitted` reads."""
        raise NotImplementedError

    def fitted(self, moments: Floats, share: Floats) -> Floats:
        """The most likely parameters, given each unit's row of means of the features after the first.

        They are smoothed by a prior of this share, which must do little harm if ``initial`` was far off.
        """
        raise NotImplementedError
