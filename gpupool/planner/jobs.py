"""Plans for a whole job: room in one zone for all of its pods, inside the limits, or nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from gpupool.api import labels
from gpupool.api.pod import Pod
from gpupool.api.values import dollars
from gpupool.errors import listed
from gpupool.ledger.limits import Limits
from gpupool.planner.nodes import SchedulingNode
from gpupool.planner.offering import RESERVED_RANK
from gpupool.planner.plan import Plan, plan
from gpupool.planner.preferences import PoolOfferings
from gpupool.planner.reasons import Unschedulable, UnschedulableReason, over_quota, reason_of_limit
from gpupool.planner.solve import NewNode, price_of
from gpupool.scheduling.selectors import UNDECIDED, AffinityTerm
from gpupool.scheduling.topology import Surroundings

ANY_ZONE = ""
_EFFORT = 0.2
_MAX_NODES = 1000  # Their orders must fit in the pool's status together.


class JobPlan(NamedTuple):
    """A plan that places every pod of a job in one zone."""

    zone: str
    plan: Plan


@dataclass(frozen=True)
class JobPlanner:
    """Finds the zones in which the pods all fit, on the free room of existing nodes and on new nodes."""

    offerings: PoolOfferings
    pods: Sequence[Pod]
    rooms: Sequence[SchedulingNode]
    limits: Limits
    cluster: Surroundings
    zone: str | None = None  # Set once the job has nodes in a zone.

    def options(self) -> list[JobPlan]:
        """Return a plan for each zone that can take the whole job, by preference and then by price."""
        found = [JobPlan(zone, self._plan(zone, self.limits)) for zone in self._zones]
        # The first preference may use up a limit that cheaper machines would have stayed within.
        whole = [option for option in found if self._is_allowed(option.plan)] or [
            option for option in self.cheapest if self._is_allowed(option.plan)
        ]
        return sorted(whole, key=_merit)

    @cached_property
    def cheapest(self) -> list[JobPlan]:
        """Return each zone's cheapest plan regardless of limits and preferences, the most complete first."""
        found = (JobPlan(zone, self._plan(zone, Limits(), ranked=False)) for zone in self._zones)
        return sorted(found, key=lambda option: (len(option.plan.unplaced), option.plan.usd_per_hour))

    def why_not(self) -> Unschedulable:
        """Return why there is no option."""
        best = self.cheapest[0].plan
        if len(best.nodes) > _MAX_NODES:
            return Unschedulable(UnschedulableReason.UNSUPPORTED, f"it needs more than {_MAX_NODES:,} nodes")
        if not best.unplaced and (exceeded := self._exceeded(best.nodes)):
            return exceeded
        reasons = [why for option in self.cheapest for _, why in option.plan.unplaced[:1]]
        return Unschedulable(
            reasons[0].cause, listed(list(dict.fromkeys(why.message for why in reasons)), "; ")
        )

    @cached_property
    def _zones(self) -> list[str]:
        """Return the zones to try. That is `ANY_ZONE` if the pods rule out a common one, or none is known."""
        if self.zone is not None:
            return [self.zone]
        shapes = {pod.needs for pod in self.pods}
        if any(term.key == labels.ZONE for needs in shapes for term in needs.spread) or self._repels_itself():
            return [ANY_ZONE]
        able = [
            {offering.zone for offering in self.offerings.all if offering.fits(needs)}
            | {room.labels.get(labels.ZONE) for room in self.rooms if room.fits(Pod(name="", needs=needs))}
            for needs in shapes
        ]
        common = set.intersection(*able)
        named = sorted(zone for zone in common if zone and zone != UNDECIDED)
        return named if named and self._sells_in(named) else [*named, ANY_ZONE]

    def _repels_itself(self) -> bool:
        """Return True if the anti-affinity of one of the pods keeps another of them out of its zone."""
        holders: dict[AffinityTerm, list[Pod]] = {}
        for pod in self.pods:
            for term in pod.needs.anti_affinity:
                if term.key == labels.ZONE:
                    holders.setdefault(term, []).append(pod)
        return any(
            (len(pods) > 1 or other is not pods[0]) and term.selector.matches(other.namespace, other.labels)
            for term, pods in holders.items()
            for other in self.pods
        )

    def _sells_in(self, zones: Sequence[str]) -> bool:
        """Return True if more than a reservation, which may be full or closing, is on offer there."""
        return any(offering.zone in zones and not offering.reservation for offering in self.offerings.all)

    def _plan(self, zone: str, limits: Limits, *, ranked: bool = True) -> Plan:
        """Run the planner on one zone's offerings and nodes. A job's size overrides `spec.group`."""
        pool = self.offerings.pool
        offered = tuple(
            offering if ranked else replace(offering, rank=min(offering.rank, 0))
            for offering in self.offerings.all
            if zone in (ANY_ZONE, offering.zone)
        )
        return plan(
            replace(self.offerings, pool=replace(pool, spec=replace(pool.spec, group=None)), all=offered),
            self.pods,
            rooms=[room for room in self.rooms if zone in (ANY_ZONE, room.labels.get(labels.ZONE))],
            limits=limits,
            cluster=self.cluster,
            effort=_EFFORT,
        )

    def _is_allowed(self, found: Plan) -> bool:
        return not (found.unplaced or len(found.nodes) > _MAX_NODES or self._exceeded(found.nodes))

    def _exceeded(self, nodes: Sequence[NewNode]) -> Unschedulable | None:
        """Return the first limit that these nodes would pass together, or None."""
        return next(exceeded_limits(nodes, self.limits), None)


def exceeded_limits(nodes: Sequence[NewNode], limits: Limits) -> Iterator[Unschedulable]:
    """Yield each limit that these nodes would pass together."""
    for requests in zip(*(limits.requests(node.offering) for node in nodes), strict=True):
        total = requests[0]._replace(amount=sum((request.amount for request in requests), Decimal(0)))
        if not total.allows(1):
            yield Unschedulable(reason_of_limit(total), f"{describe_nodes(nodes)} {over_quota(total, 1)}")


def describe_nodes(nodes: Sequence[NewNode]) -> str:
    """Describe planned nodes for a message, such as "2 g6.xlarge spot for $0.80/h"."""
    kinds = Counter(str(new.offering) for new in nodes)
    return f"{listed([f'{count} {kind}' for kind, count in kinds.items()])} for {dollars(price_of(nodes))}/h"


def _merit(option: JobPlan) -> tuple[bool, int, Decimal]:
    """Return a sort key, lowest for the best zone. Reserved nodes are paid for already."""
    paid = [node for node in option.plan.nodes if node.offering.rank != RESERVED_RANK]
    return bool(option.plan.nodes), max((node.offering.rank for node in paid), default=-1), price_of(paid)
