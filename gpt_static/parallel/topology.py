"""Which workers form which rings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from paddle.distributed import fleet

from gpt_static.backend.collectives import Ring
from gpt_static.config.layout import Layout

_LINK_ENDS = {"previous": ("link", 1), "next": ("link", 0), "to_previous": ("back", 1), "from_next": ("back", 0)}
_LANES = {"data": "replicas", "sharding": "replicas", "next": "activations", "to_previous": "gradients"}


@dataclass(frozen=True)
class Rings:
    """One worker's rings."""

    world: Ring
    data: Ring
    sharding: Ring
    model: Ring
    tied: Ring
    """The first and last stage, which both hold the word embeddings."""
    previous: Ring
    next: Ring
    """The links that carry activations, or this worker alone. With interleaving, the first stage follows the last."""
    to_previous: Ring
    from_next: Ring
    """Those that carry gradients. They are rings of their own, so that a receive never queues behind a send."""
    stage: int

    @property
    def replica(self) -> int:
        """Which share of each global batch this worker reads."""
        return self.data.rank * self.sharding.size + self.sharding.rank

    @property
    def replica_lane(self) -> str | None:
        return self.data.lane or self.sharding.lane

    def shared(self) -> list[Ring]:
        """The rings with other workers in them, in the one order in which all workers open them."""
        rings = (ring for ring in vars(self).values() if isinstance(ring, Ring))
        return sorted((ring for ring in rings if ring.size > 1), key=lambda ring: ring.id)


@dataclass(frozen=True)
class Topology:
    layout: Layout
    overlap: bool = False

    def rings(self, rank: int) -> Rings:
        def ring(name: str, kind: str | None = None, place: int | None = None) -> Ring:
            for ring_id, ranks in self._memberships.get((kind or name, rank), []):
                if place is None or ranks.index(rank) == place:
                    return Ring(
                        name,
                        ring_id,
                        ranks,
                        ranks.index(rank),
                        _LANES.get(name) if self.overlap and len(ranks) > 1 else None,
                    )
            return Ring(name, -1, (rank,), 0)

        axes = {name: ring(name) for name in ("world", "data", "sharding", "model", "tied")}
        links = {name: ring(name, *end) for name, end in _LINK_ENDS.items()}
        return Rings(**axes, **links, stage=ring("pipe").rank)

    @cached_property
    def _memberships(self) -> dict[tuple[str, int], list[tuple[int, tuple[int, ...]]]]:
        """(kind of ring, rank) -> [(ring id, its ranks)]"""
        layout = self.layout
        # The last axis varies fastest, so the rings with the most traffic stay inside a machine.
        grid = fleet.CommunicateTopology(
            ["data", "pipe", "sharding", "model"], [layout.dp, layout.pp, layout.sharding, layout.mp]
        )
        groups: dict[str, list[Sequence[int]]] = {"world": [range(layout.workers)]}
        groups |= {axis: grid.get_comm_list(axis) for axis in ("data", "pipe", "sharding", "model")}
        groups["tied"] = [(pipe[0], pipe[-1]) for pipe in groups["pipe"] if len(pipe) > 1]
        groups["link"] = [pipe[stage : stage + 2] for pipe in groups["pipe"] for stage in range(len(pipe) - 1)]
        groups["link"] += [(pipe[-1], pipe[0]) for pipe in groups["pipe"] if layout.chunks > 1]
        groups["back"] = groups["link"]
        memberships: dict[tuple[str, int], list[tuple[int, tuple[int, ...]]]] = {}
        numbered = enumerate((kind, tuple(map(int, ranks))) for kind in groups for ranks in groups[kind])
        for ring_id, (kind, ranks) in numbered:
            for rank in ranks:
                memberships.setdefault((kind, rank), []).append((ring_id, ranks))
        return memberships
