"""Chooses a domain, such as a zone, for each pod that topology constraints involve, before the solver runs.

The solver knows only what fits on one node. So each such pod is pinned by node affinity to the cheapest
domain that its constraints allow, given the pods before it.
Pods that must share a host get their node here.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain

from gpupool.api import labels
from gpupool.api.pod import Pod
from gpupool.ledger.limits import Limits
from gpupool.planner.nodes import SchedulingNode, first_accepting, schedule_existing
from gpupool.planner.offering import Offering
from gpupool.planner.solve import NewNode, affordable, counts_used, limits_after
from gpupool.scheduling.equivalence import by_priority
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.selectors import UNDECIDED, Requirement
from gpupool.scheduling.topology import Location, Surroundings, Topology, spreads_of_others

PodId = tuple[str, str]


def pod_id(pod: Pod) -> PodId:
    """Return what identifies a pod across the copies that planning makes of it."""
    return pod.key, pod.uid


def has_topology(pods: Sequence[Pod], rooms: Sequence[SchedulingNode], cluster: Surroundings) -> bool:
    """Return True if any constraint that spans nodes could apply to these pending pods."""
    placed = chain((pod for pod, _ in cluster.expected), (pod for room in rooms for pod in room.pods))
    others = chain(cluster.pods, placed) if pods else ()
    return any(pod.needs.topology for pod in pods) or any(pod.needs.repels for pod in others)


def build_topology(
    pods: Sequence[Pod], rooms: Sequence[SchedulingNode], cluster: Surroundings, zones: Collection[str] = ()
) -> Topology:
    """Return the counts of all pods in the cluster and on `rooms`, but for the `pods` to be placed.

    Each room whose zone is undecided makes every one of `zones` a domain.
    """
    nodes = {node.name: Location(node.name, node.labels, node.taints) for node in cluster.nodes}
    located = {pod_id(pod): (pod, nodes[pod.node_name]) for pod in cluster.pods if pod.node_name in nodes}
    located |= {pod_id(pod): (pod, location) for pod, location in cluster.expected}
    located |= {pod_id(pod): (pod, room.location) for room in rooms for pod in room.pods}
    for pod in pods:
        located.pop(pod_id(pod), None)
    expected = {location.host: location for _, location in cluster.expected}
    locations = [*nodes.values(), *expected.values(), *(room.location for room in rooms)]
    undecided = (room for room in rooms if zones and room.labels.get(labels.ZONE) == UNDECIDED)
    distinct = {(frozenset(room.labels.items()), room.taints): room for room in undecided}
    locations += [
        room.location._replace(labels={**room.labels, labels.ZONE: zone})
        for room in distinct.values()
        for zone in zones
    ]
    topology = Topology(locations, pods, cluster)
    for pod, location in located.values():
        topology.add(pod, location)
    return topology


@dataclass(slots=True)
class Placement:
    """Where the pods go before the solver runs, and which are left for it."""

    rooms: list[SchedulingNode]  # The existing nodes, with the pods that were added.
    to_solve: list[Pod] = field(default_factory=list)  # By priority.
    nodes: list[NewNode] = field(default_factory=list)  # For pods that must share a host.
    unavailable: list[Pod] = field(default_factory=list)  # Their domain has nothing that can be bought now.
    rejected: list[tuple[Pod, str]] = field(default_factory=list)  # Each with the constraint at fault.
    order: Mapping[PodId, int] = field(default_factory=dict)  # One in which kube-scheduler can bind them.


class DomainPlanner:
    """Places pods with topology constraints on existing nodes, or pins them to domains."""

    def __init__(self, offerings: Sequence[Offering], limits: Limits, *, in_groups: bool) -> None:
        self._limits = limits
        self._in_groups = in_groups
        self._available = {offering for offering in offerings if affordable(offering, limits, Counter())}
        self._offerings = sorted(
            offerings,
            key=lambda offering: (offering not in self._available, offering.rank, offering.usd_per_hour),
        )
        self._holding = cache(self._offerings_holding)
        self._domains = cache(self._best_of_each_domain)

    def place(self, pods: Sequence[Pod], rooms: Sequence[SchedulingNode], cluster: Surroundings) -> Placement:
        """Return the placement of the pods, on copies of the existing `rooms` where they fit."""
        # As long as no node has to be added, pods spread only over the domains that have nodes.
        for future_domains in (False, True):
            result = Placement([room.copy() for room in rooms])
            topology = build_topology(pods, result.rooms, cluster)
            if future_domains:
                self._add_future_domains(pods, topology)
            _, left = schedule_existing(pods, result.rooms, topology)
            if not any(pod.needs.spread for pod in left):
                break
        keys = {id(pod): topology.keys(pod) for pod in left}
        waiting = sorted(
            (pod for pod in left if keys[id(pod)]), key=lambda pod: self._turn(pod, keys[id(pod)])
        )
        result.to_solve = [pod for pod in left if not keys[id(pod)]]
        followers = [pod for pod in waiting if pod.needs.has_host_affinity and not self._in_groups]
        stage = _Stage(result, topology, [room for room in result.rooms if room.free_units], followers)
        while waiting:  # A pod may be allowed only after another has been placed.
            reasons = [(pod, self._assign(pod, keys[id(pod)], stage)) for pod in waiting]
            result.rejected = [(pod, reason) for pod, reason in reasons if reason]
            waiting = [pod for pod, _ in result.rejected] if len(result.rejected) < len(waiting) else []
        result.order = {pod_id(pod): index for index, pod in enumerate(topology.added)}
        in_line = {pod_id(pod): index for index, pod in enumerate(left)}
        result.to_solve = by_priority(sorted(result.to_solve, key=lambda pod: in_line[pod_id(pod)]))
        return result

    def _add_future_domains(self, pods: Iterable[Pod], topology: Topology) -> None:
        """Make the pods spread over every domain in which a node could be bought for them."""
        for needs in {pod.needs for pod in pods if pod.needs.spread}:
            available = self._available.intersection(self._holding(needs))
            for key in {spread.key for spread in needs.spread}:
                values = {offering.labels.get(key, UNDECIDED) for offering in available}
                topology.future_domains[needs, key] = values - {UNDECIDED}

    def _turn(self, pod: Pod, keys: Sequence[str]) -> tuple[int, ...]:
        """Return a pod's sort key: its priority, then counted pods before those that count, then its choice.

        kube-scheduler may bind the counted pods first, so the others have to be planned around them.
        """
        choice = len(self._domains(pod.needs, tuple(keys)))
        return -pod.priority, bool(pod.needs.topology), bool(spreads_of_others(pod)), choice

    def _offerings_holding(self, needs: PodRequirements) -> list[Offering]:
        return [offering for offering in self._offerings if offering.fits(needs)]

    def _best_of_each_domain(self, needs: PodRequirements, keys: tuple[str, ...]) -> list[Offering]:
        """Return the best offering that holds the pod in each combination of domains, the best first."""
        best: dict[tuple[str | None, ...], Offering] = {}
        for offering in _decided(self._holding(needs), keys):
            best.setdefault(tuple(map(offering.labels.get, keys)), offering)
        return list(best.values())

    def _assign(self, pod: Pod, keys: Sequence[str], stage: "_Stage") -> str | None:
        """Put the pod on a node or pin it to a domain. Return the constraint that prevents both, if any."""
        result, topology = stage.result, stage.topology
        if id(pod) in stage.done or stage.put_on_existing(pod):
            return None
        reasons = []
        for offering in self._domains(pod.needs, tuple(keys)):
            location = Location(object(), offering.labels, offering.taints)
            if reason := topology.rejection(pod, location):
                reasons.append(reason)
                continue
            pinned = _pinned(pod, keys, location, topology)
            if offering not in self._available:
                result.unavailable.append(pinned)
            elif followers := stage.followers_of(pod):
                self._share_host(pod, followers, keys, stage)
            else:
                topology.add(pod, location)
                result.to_solve.append(pinned)
            stage.done.add(id(pod))
            return None
        if not reasons:
            result.unavailable.append(pod)
        return reasons[0] if reasons else None

    def _share_host(self, pod: Pod, followers: Sequence[Pod], keys: Sequence[str], stage: "_Stage") -> None:
        """Buy the cheapest node that holds the pod and the most of the pods whose affinity selects it."""
        limits, used = limits_after(self._limits, stage.result.nodes), counts_used(stage.result.nodes)
        follower_keys = {key for follower in followers for key in stage.topology.keys(follower)}
        best, most = None, 0
        for offering in _decided(self._holding(pod.needs), {*keys, *follower_keys}):
            room = SchedulingNode.launching("", offering)
            if affordable(offering, limits, used) and not stage.topology.rejection(pod, room.location):
                for member in (pod, *followers):
                    if room.fits(member) and not stage.topology.exclusion(member, room.location):
                        room.add(member)
                if len(room.pods) > most:
                    best, most = offering, len(room.pods)
        if best is None:
            stage.result.unavailable.append(pod)
            return
        stage.result.nodes.append(node := NewNode.of(best))
        stage.topology.add(node.room.add(pod), node.room.location)
        for rooms in (stage.rooms, *stage.suitable.values()):
            rooms.append(node.room)
        for follower in followers:
            stage.put_on_existing(follower)


@dataclass(slots=True)
class _Stage:
    """The state of one run of `DomainPlanner.place`."""

    result: Placement
    topology: Topology
    rooms: list[SchedulingNode]  # Those that have free GPUs.
    followers: Sequence[Pod]  # The pods that need a matching pod on their own host.
    done: set[int] = field(default_factory=set)  # The `id` of each pod that has been dealt with.
    suitable: dict[PodRequirements, list[SchedulingNode]] = field(default_factory=dict)  # Among `rooms`.

    def put_on_existing(self, pod: Pod) -> bool:
        """Add the pod to the first node that allows it, and return True if there is one."""
        if pod.needs not in self.suitable:
            self.suitable[pod.needs] = [
                room for room in self.rooms if room.fits(Pod(name="", namespace="", needs=pod.needs))
            ]
        room = first_accepting(
            pod, (room for room in self.suitable[pod.needs] if room.free_units), self.topology
        )
        if room:
            self.topology.add(room.add(pod), room.location)
            self.done.add(id(pod))
        return room is not None

    def followers_of(self, pod: Pod) -> list[Pod]:
        """Return the waiting pods whose affinity by host this pod would satisfy."""
        return [
            other
            for other in self.followers
            if other is not pod
            and id(other) not in self.done
            and all(
                term.selector.matches(pod.namespace, pod.labels)
                for terms in other.needs.affinity_sets
                if any(term.key == labels.HOSTNAME for term in terms)
                for term in terms
            )
        ]


def _decided(offerings: Sequence[Offering], keys: Iterable[str]) -> Sequence[Offering]:
    """Return the offerings whose value for each key is decided, unless none has a decided value for it."""
    for key in sorted(keys):
        offerings = [found for found in offerings if found.labels.get(key) != UNDECIDED] or offerings
    return offerings


def _pinned(pod: Pod, keys: Iterable[str], location: Location, topology: Topology) -> Pod:
    """Return a copy of the pod that selects the location's domains, and notes what remains a guess."""
    values = {key: location.labels.get(key) for key in keys if key != labels.HOSTNAME}
    pins = (Requirement(key, "In", (value,)) for key, value in values.items() if value and value != UNDECIDED)
    needs = pod.needs.narrowed([tuple(pins)])
    if any(values.get(term.key) == UNDECIDED for term in needs.topology):
        needs = needs.with_unchecked("topology across zones that the GPUVendor does not list")
    elif topology.may_repel(pod, location):
        needs = needs.with_unchecked("another pod's anti-affinity")
    if needs.affinity and topology.daemon_set_satisfies(pod, location):
        needs = needs.with_unchecked("affinity to a DaemonSet's pod")
    return replace(pod, needs=needs)


def unbindable(
    pods: Sequence[Pod],
    rooms: Sequence[SchedulingNode],
    cluster: Surroundings,
    order: Mapping[PodId, int],
    zones: Collection[str],
) -> list[tuple[Pod, str]]:
    """Return the planned pods on `rooms` that kube-scheduler might never bind there, each with the reason.

    That happens when a limit has left out a pod that others depend on, when a new node adds a domain, or when
    the pods that a spread counts are bound first. A node that has no zone yet may land in any of `zones`.
    """
    topology, planned = build_topology(pods, rooms, cluster, zones), set(map(pod_id, pods))
    placed = [(pod, room.location) for room in rooms for pod in room.pods if pod_id(pod) in planned]
    waiting = sorted(placed, key=lambda entry: order.get(pod_id(entry[0]), -1))
    stuck: dict[PodId, tuple[Pod, str]] = {}

    def bind(pod: Pod, location: Location) -> bool:
        if reason := topology.rejection(pod, location):
            stuck[pod_id(pod)] = pod, reason
        else:
            stuck.pop(pod_id(pod), None)
            topology.add(pod, location)
        return reason is None

    while len(left := [entry for entry in waiting if not bind(*entry)]) < len(waiting):
        waiting = left
    if stuck:
        return list(stuck.values())
    last = ((pod, topology.skew_of_others(pod, location)) for pod, location in placed)
    return [(pod, reason) for pod, reason in last if reason]
