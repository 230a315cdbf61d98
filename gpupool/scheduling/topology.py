"""Checks the constraints that span nodes: topology spread, pod affinity, and anti-affinity beyond one host.

It follows kube-scheduler's PodTopologySpread and InterPodAffinity plugins. A domain is the set of nodes that
share one value of a topology key, such as one zone.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from gpupool.api import labels
from gpupool.api.node import Node
from gpupool.api.pod import DaemonSet, Pod
from gpupool.api.template import Taint
from gpupool.scheduling.predicates import matches_node
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.selectors import UNDECIDED, AffinityTerm, PodSelector, ScopedTerm, Spread


class Location(NamedTuple):
    """A node as topology sees it. `host` is a Node's name, or any other unique value for a future node."""

    host: Hashable
    labels: Mapping[str, str]
    taints: Sequence[Taint] = ()

    def domain(self, key: str) -> Hashable:
        """Return the node's value for the topology key, or None if it has none."""
        return self.host if key == labels.HOSTNAME else self.labels.get(key)


class Surroundings(NamedTuple):
    """All nodes of a cluster, the pods that are bound to them, the DaemonSets and the namespaces."""

    nodes: Sequence[Node] = ()
    pods: Sequence[Pod] = ()
    daemon_sets: Sequence[DaemonSet] = ()
    namespaces: Mapping[str, Mapping[str, str]] = {}  # The labels of each.
    expected: Sequence[tuple[Pod, Location]] = ()  # Pending pods that have been given a place already.


class _Query(NamedTuple):
    """Asks for the number of pods that match all the selectors, in each domain of a key."""

    key: str
    selectors: tuple[PodSelector, ...]
    nodes: PodRequirements | None = None  # For a spread, which nodes count. Terminating pods then do not.
    honor_taints: bool = False
    required_keys: tuple[str, ...] = ()

    def covers(self, location: Location) -> bool:
        """Return True if the pods on this node count."""
        if any(location.domain(key) in (None, UNDECIDED) for key in (self.key, *self.required_keys)):
            return False
        taints = location.taints if self.honor_taints else ()
        return self.nodes is None or matches_node(self.nodes, location.labels, taints)

    def selects(self, pod: Pod) -> bool:
        matches = all(selector.matches(pod.namespace, pod.labels) for selector in self.selectors)
        return matches and not (self.nodes and pod.deleting)


class Topology:
    """Counts pods by domain as they are placed, and says where one more pod would break a constraint."""

    def __init__(self, locations: Iterable[Location], pending: Iterable[Pod], cluster: Surroundings) -> None:
        self.added: list[Pod] = []  # In order.
        self.future_domains: dict[tuple[PodRequirements, str], set[str]] = {}
        """For a pod's requirements and a topology key, more domains to spread over than have nodes now."""
        self._locations = list(locations)
        self._daemon_sets = cluster.daemon_sets
        self._scoped = cache(partial(ScopedTerm.among, namespaces=cluster.namespaces))
        self._by_namespace: defaultdict[str, list[tuple[Pod, Location]]] = defaultdict(list)
        self._counts: dict[_Query, Counter[Hashable]] = {}
        self._repelled: defaultdict[AffinityTerm, set[Hashable]] = defaultdict(set)
        self._pending_terms = {term for needs in {pod.needs for pod in pending} for term in needs.topology}

    def add(self, pod: Pod, location: Location) -> None:
        """Count the pod as running at this location."""
        self.added.append(pod)
        self._by_namespace[pod.namespace].append((pod, location))
        for term in pod.needs.anti_affinity:
            self._repelled[term].add(location.domain(term.key))
        for scoped in map(self._scoped, pod.needs.unchecked_anti_affinity if pod.node_name else ()):
            if scoped and (domain := location.domain(scoped.key)) is not None:
                self._repelled[scoped].add(domain)
        for query, counts in self._counts.items():
            if query.selects(pod) and query.covers(location):
                counts[location.domain(query.key)] += 1

    def keys(self, pod: Pod) -> list[str]:
        """Return the topology keys that matter to the pod's own constraints or to those that select it."""
        others = (*self._pending_terms, *self._repelled)
        selecting = (term for term in others if term.selector.matches(pod.namespace, pod.labels))
        return sorted({term.key for term in (*pod.needs.topology, *selecting)})

    def rejection(self, pod: Pod, location: Location) -> str | None:
        """Return the constraint that keeps the pod from this location. An undecided domain breaks none."""
        for terms in pod.needs.affinity_sets:
            if reason := self._affinity(pod, location, terms):
                return reason
        return self.exclusion(pod, location)

    def exclusion(self, pod: Pod, location: Location) -> str | None:
        """Return the spread or anti-affinity that keeps the pod from this location, whatever its affinity."""
        return self._spread(pod, location, pod.needs.spread) or self._anti_affinity(pod, location)

    def may_repel(self, pod: Pod, location: Location) -> bool:
        """Return True if a future node could get a label by which a bound pod keeps this one away."""
        return any(
            location.domain(term.key) in (None, UNDECIDED)
            and not domains <= {None, UNDECIDED}
            and term.selector.matches(pod.namespace, pod.labels)
            for term, domains in self._repelled.items()
        )

    def skew_of_others(self, pod: Pod, location: Location) -> str | None:
        """Return the spread that keeps the pod from this location, among those that count only other pods."""
        return self._spread(pod, location, spreads_of_others(pod))

    def daemon_set_satisfies(self, pod: Pod, location: Location) -> bool:
        """Return True if a DaemonSet will give a future node a pod that satisfies the pod's affinity."""
        return any(self._daemon_set_matches(terms, location) for terms in pod.needs.affinity_sets)

    def _daemon_set_matches(self, terms: Sequence[AffinityTerm], location: Location) -> bool:
        return not isinstance(location.host, str) and any(
            all(term.selector.matches(daemons.namespace, daemons.labels) for term in terms)
            and matches_node(daemons.needs, location.labels, location.taints)
            for daemons in self._daemon_sets
        )

    def _spread(self, pod: Pod, location: Location, spreads: Iterable[Spread]) -> str | None:
        for spread in spreads:
            if (domain := location.domain(spread.key)) is None:
                return f"it spreads over the label {spread.key}, which the node lacks"
            if spread.key == labels.HOSTNAME or domain == UNDECIDED:
                continue  # The predicates limit the pods on one host.
            counts = self._count(_spread_query(pod.needs, spread))
            domains = {domain, *counts, *self.future_domains.get((pod.needs, spread.key), ())}
            least = min(counts[name] for name in domains) if len(domains) >= spread.min_domains else 0
            if counts[domain] + spread.selector.matches(pod.namespace, pod.labels) - least > spread.max_skew:
                return f"its topology spread over {spread.key} would exceed maxSkew {spread.max_skew}"
        return None

    def _affinity(self, pod: Pod, location: Location, terms: Sequence[AffinityTerm]) -> str | None:
        """Require, in the domain of each term, a pod that matches all of the terms."""
        selectors = tuple(term.selector for term in terms)
        counts = {term.key: self._count(_Query(term.key, selectors)) for term in terms}
        # The first of a set of pods that select each other may go anywhere.
        first = not any(counts.values()) and _Query("", selectors).selects(pod)
        for key, found in counts.items():
            domain = location.domain(key)
            satisfied = first or domain in found or domain == UNDECIDED
            if domain is None or not (satisfied or self._daemon_set_matches(terms, location)):
                return f"its pod affinity needs a matching pod with the same {key}"
        return None

    def _anti_affinity(self, pod: Pod, location: Location) -> str | None:
        for term in pod.needs.anti_affinity:
            if location.domain(term.key) in self._count(_Query(term.key, (term.selector,))):
                return f"its anti-affinity needs a {term.key} that has no matching pod"
        for term, domains in self._repelled.items():
            domain = location.domain(term.key)
            taken = domain in domains and domain not in (None, UNDECIDED)
            if taken and term.selector.matches(pod.namespace, pod.labels):
                return f"another pod's anti-affinity keeps it out of that pod's {term.key}"
        return None

    def _count(self, query: _Query) -> Counter[Hashable]:
        """Return the matching pods by domain. For a spread, an eligible domain that has none counts 0."""
        if (counts := self._counts.get(query)) is None:
            eligible = filter(query.covers, self._locations if query.nodes else ())
            counts = self._counts[query] = Counter({location.domain(query.key): 0 for location in eligible})
            for namespace in set(query.selectors[0].namespaces or self._by_namespace):
                for pod, location in self._by_namespace.get(namespace, ()):
                    if query.selects(pod) and query.covers(location):
                        counts[location.domain(query.key)] += 1
        return counts


def spreads_of_others(pod: Pod) -> list[Spread]:
    """Return the pod's spread constraints whose selector does not match the pod itself."""
    return [spread for spread in pod.needs.spread if not spread.selector.matches(pod.namespace, pod.labels)]


def _spread_query(needs: PodRequirements, spread: Spread) -> _Query:
    """Return the query for a spread. Only the pod's own node affinity narrows it, not that of its volumes."""
    nodes = PodRequirements(
        node_terms=needs.as_declared.node_terms if spread.honor_affinity else ((),),
        tolerations=needs.tolerations,
    )
    keys = tuple(other.key for other in needs.spread)
    return _Query(spread.key, (spread.selector,), nodes, spread.honor_taints, keys)
