"""The vertices of a set of weights that is known only by minimising over it."""

from collections.abc import Callable

import numpy as np

from credalpc.arrays import Floats

_MOST_VERTICES = 512
_MOST_DIMENSIONS = 6
_FLAT = 1e-12


def _distinct(points: Floats) -> Floats:
    return np.asarray(points[np.sort(np.unique(points.round(13), axis=0, return_index=True)[1])])


def _outward_normals(points: Floats) -> Floats | None:
    """Directions in which the points' hull is bounded: across its affine span, and across each facet."""
    centred = points - points.mean(axis=0)
    _, lengths, axes = np.linalg.svd(centred)
    rank = int((lengths > 100 * _FLAT).sum())
    within, across = axes[:rank], axes[rank:]
    if rank > _MOST_DIMENSIONS:
        return None
    if rank < 2:
        return np.vstack([axes, -axes])
    from scipy.spatial import ConvexHull, QhullError

    try:
        facets = ConvexHull(centred @ within.T / lengths[:rank]).equations[:, :-1] / lengths[:rank] @ within
    except QhullError:
        return None
    return np.vstack([across, -across, _distinct(facets / np.linalg.norm(facets, axis=1, keepdims=True))])


def vertices_of(minimize: Callable[[Floats], Floats], size: int) -> Floats | None:
    """Grow a hull until nothing lies beyond any of its facets. None if that takes too many points."""
    points = _distinct(minimize(np.vstack([np.eye(size), -np.eye(size)])))
    while len(points) <= _MOST_VERTICES:
        normals = _outward_normals(points)
        if normals is None:
            return None
        found = minimize(-normals)
        beyond = (found * normals).sum(axis=1) > (normals @ points.T).max(axis=1) + _FLAT
        if not beyond.any():
            return points
        points = _distinct(np.vstack([points, found[beyond]]))
    return None
