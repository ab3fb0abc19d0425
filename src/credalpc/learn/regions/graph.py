"""Region graphs: how a set of columns is split, again and again, before any unit or weight exists."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Region(NamedTuple):
    """A set of columns, modelled as its own ``columns`` times a mixture of its ``partitions``.

    Each partition lists earlier regions that are disjoint and together hold the rest of the set. An input
    region has columns alone, and most others partitions alone. A node of a hidden tree has both.
    """

    columns: tuple[int, ...]
    partitions: tuple[tuple[int, ...], ...]


@dataclass
class RegionGraph:
    """Regions with children before parents and the root last."""

    regions: list[Region] = field(default_factory=list)

    def add(self, columns: Iterable[int] = (), partitions: Iterable[Iterable[int]] = ()) -> int:
        """Append a region and return its number."""
        self.regions.append(Region(tuple(map(int, columns)), tuple(map(tuple, partitions))))
        return len(self.regions) - 1

    def join(self, *partitions: Iterable[int | None]) -> int:
        """The region with these partitions. Absent parts are left out, and a lone part is itself."""
        distinct = list(
            dict.fromkeys(tuple(part for part in parts if part is not None) for parts in partitions)
        )
        if len(distinct) == 1 and len(distinct[0]) == 1:
            return distinct[0][0]
        return self.add(partitions=distinct)

    def under(self, root: int) -> "RegionGraph":
        """The graph of one region and all that lies below it."""
        used = {root}
        for index in range(root, -1, -1):
            if index in used:
                used.update(part for parts in self.regions[index].partitions for part in parts)
        place = {old: new for new, old in enumerate(sorted(used))}
        graph = RegionGraph()
        for columns, partitions in map(self.regions.__getitem__, place):
            graph.add(columns, (map(place.__getitem__, parts) for parts in partitions))
        return graph
