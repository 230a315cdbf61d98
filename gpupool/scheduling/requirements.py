"""Reads what a pod asks of a node from its spec, and sums its requests as kube-scheduler does."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gpupool.api import labels
from gpupool.api.fields import Json
from gpupool.api.values import amounts, parse_quantity
from gpupool.errors import BadInput
from gpupool.scheduling.selectors import (
    AffinityTerm,
    PodSelector,
    ScopedTerm,
    Spread,
    Term,
    Toleration,
    node_terms,
    required,
)

# The labels whose value on a new node is known before it is bought.
_TOPOLOGY_KEYS = (
    labels.HOSTNAME,
    labels.ZONE,
    labels.REGION,
    labels.CAPACITY_TYPE,
    labels.INSTANCE_TYPE,
    labels.GPU_MODEL,
    labels.POOL,
)
_ANY_IP = "0.0.0.0"
_RESIZABLE = ("cpu", "memory")


class PodRequirements(NamedTuple):
    """What a pod asks of a node. The pods of one workload share one instance."""

    requests: tuple[tuple[str, int], ...] = ()  # By name, as `values.amounts` counts; includes one of `pods`.
    node_terms: tuple[Term, ...] = ((),)
    tolerations: tuple[Toleration, ...] = ()
    host_anti_affinity: tuple[PodSelector, ...] = ()  # Pods that may not be on the same node.
    host_ports: tuple[str, ...] = ()
    host_ips: tuple[tuple[str, str], ...] = ()  # By port. A port that is not here takes every address.
    uses_dra: bool = False
    unchecked: tuple[str, ...] = ()  # Constraints that the scheduler enforces and the planner does not see.
    spread: tuple[Spread, ...] = ()
    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()  # Beyond one host. `host_anti_affinity` covers the host.
    unchecked_anti_affinity: tuple[ScopedTerm, ...] = ()  # Once the pod is bound, it keeps others away.
    blocker: str | None = None  # Why no new node can help the pod.
    declared: "PodRequirements | None" = None  # As the pod's spec has them, if anything was added since.

    @classmethod
    def from_json(cls, spec: Json, namespace: str, own_labels: Mapping[str, str]) -> "PodRequirements":
        """Read the scheduling requirements from a pod's spec."""

        def terms(rules: Iterable[Json]) -> tuple[AffinityTerm, ...]:
            return tuple(
                AffinityTerm(rule["topologyKey"], PodSelector.from_json(rule, namespace, own_labels))
                for rule in rules
            )

        together = list(required(spec, "podAffinity"))
        apart = [rule for rule in required(spec, "podAntiAffinity") if rule.get("labelSelector") is not None]
        beyond_host = [rule for rule in apart if rule["topologyKey"] != labels.HOSTNAME]
        spreads = [
            rule
            for rule in spec.get("topologySpreadConstraints") or ()
            if rule.get("whenUnsatisfiable") == "DoNotSchedule"
            # With no selector it counts no pod, but the node must still have the label.
            and (rule.get("labelSelector") is not None or rule["topologyKey"] not in _TOPOLOGY_KEYS)
        ]
        kinds = {"pod affinity": together, "anti-affinity": beyond_host, "topology spread": spreads}
        unchecked = (
            f"{kind} {gap}" for kind, rules in kinds.items() for gap in map(_why_unchecked, rules) if gap
        )
        spread = (Spread.from_json(rule, namespace, own_labels) for rule in filter(_is_checked, spreads))
        ports = _host_ports(spec)
        return _shared(
            cls(
                requests=tuple(sorted(_requests(spec).items())),
                node_terms=node_terms(spec),
                tolerations=tuple(map(Toleration.from_json, spec.get("tolerations") or ())),
                # Whatever must be in different zones must be on different nodes.
                host_anti_affinity=tuple(term.selector for term in terms(apart)),
                host_ports=tuple(sorted({port for port, _ in ports})),
                host_ips=tuple(sorted((port, ip) for port, ip in ports if (port, _ANY_IP) not in ports)),
                uses_dra=bool(spec.get("resourceClaims")),
                unchecked=tuple(dict.fromkeys(unchecked)),
                spread=tuple(rule for rule in spread if rule.selector.term),  # An empty one counts no pod.
                affinity=terms(filter(_is_checked, together)),
                anti_affinity=terms(filter(_is_checked, beyond_host)),
                unchecked_anti_affinity=tuple(
                    ScopedTerm.from_json(rule, namespace, own_labels)
                    for rule in beyond_host
                    if not _is_checked(rule)
                ),
            )
        )

    @property
    def as_declared(self) -> "PodRequirements":
        """Return the requirements in the pod's own spec, without what volumes or planning have added."""
        return self.declared or self

    @property
    def topology(self) -> tuple[Spread | AffinityTerm, ...]:
        """Return the constraints that depend on the pods of other nodes."""
        return self.spread + self.affinity + self.anti_affinity

    @property
    def host_spread(self) -> list[Spread]:
        """Return the constraints that limit how many matching pods share the pod's node."""
        return [spread for spread in self.spread if spread.key == labels.HOSTNAME]

    @property
    def affinity_sets(self) -> list[list[AffinityTerm]]:
        """Return the affinity terms in sets, each of which one pod must match as a whole.

        The pod's own terms are one set. Those of its PodGroup, and of each subgroup, may match other pods.
        """
        sets: dict[PodSelector | None, list[AffinityTerm]] = {}
        for found in self.affinity:
            sets.setdefault(found.selector if found.selector.of_pod_group else None, []).append(found)
        return list(sets.values())

    @property
    def has_host_affinity(self) -> bool:
        """Return True if the pod must share its node with another pod."""
        return any(term.key == labels.HOSTNAME for term in self.affinity)

    @property
    def repels(self) -> bool:
        """Return True if the pod, once it is bound, keeps some pods off other nodes than its own."""
        return bool(self.anti_affinity or self.unchecked_anti_affinity)

    def shares_port_with(self, other: "PodRequirements") -> bool:
        """Return True if both need a host port on the same address."""
        for port in self.host_ports:
            if port in other.host_ports:
                ours, theirs = ({ip for at, ip in needs.host_ips if at == port} for needs in (self, other))
                if not ours or not theirs or ours & theirs:
                    return True
        return False

    def resized(self, spec: Json, status: Json, *, infeasible: bool) -> "PodRequirements":
        """Return the requirements of a bound pod, which during a resize holds the larger of both sizes.

        The spec does not count if the kubelet has found the new size `infeasible`.
        """
        held = [_as_reported(spec, status, actuated=actuated) for actuated in (False, True)]
        if all(found is spec for found in held):
            return self
        most = _requests(held[0]) | _requests(held[1])
        if not infeasible:
            most |= Counter(dict(self.requests))
        return self._changed(requests=tuple(sorted(most.items())))

    def narrowed(self, terms: Sequence[Term]) -> "PodRequirements":
        """Return the requirements with a further one: the node must satisfy one of these terms."""
        both = (
            own + tuple(rule for rule in term if rule not in own) for own in self.node_terms for term in terms
        )
        return self._changed(node_terms=tuple(dict.fromkeys(both)))

    def with_affinity(self, terms: Iterable[AffinityTerm]) -> "PodRequirements":
        return self._changed(affinity=tuple(dict.fromkeys((*self.affinity, *terms))))

    def with_requests(self, more: Mapping[str, int]) -> "PodRequirements":
        return self._changed(requests=tuple(sorted((Counter(dict(self.requests)) + Counter(more)).items())))

    def with_unchecked(self, constraint: str) -> "PodRequirements":
        return self._changed(unchecked=tuple(dict.fromkeys((*self.unchecked, constraint))))

    def with_blocker(self, reason: str) -> "PodRequirements":
        return self._changed(blocker=self.blocker or reason)

    def _changed(self, **fields: Any) -> "PodRequirements":
        """Return a copy with these fields changed, which remembers what the pod declared."""
        unchanged = self._replace(**fields) == self
        return self if unchanged else _shared(self._replace(declared=self.as_declared, **fields))

    def request(self, resource: str) -> int:
        """Return how much of the resource the pod requests, or 0."""
        return next((amount for name, amount in self.requests if name == resource), 0)

    def named(self, label: str) -> list[str]:
        """Return the values of a node label that the pod selects with `In`, in the pod's own order."""
        asked = (found for term in self.node_terms for found in term if found[:2] == (label, "In"))
        return list(dict.fromkeys(value for requirement in asked for value in requirement.values))


def _why_unchecked(rule: Json) -> str | None:
    """Return what the planner cannot evaluate about an affinity term or a spread constraint, or None."""
    if rule["topologyKey"] not in _TOPOLOGY_KEYS:
        return f"by {rule['topologyKey']:.100}"
    if rule.get("labelSelector") is None:
        return "with no labelSelector"
    return "with a namespaceSelector" if any((rule.get("namespaceSelector") or {}).values()) else None


def _is_checked(rule: Json) -> bool:
    return _why_unchecked(rule) is None


@lru_cache(maxsize=4096)
def _shared(needs: PodRequirements) -> PodRequirements:
    """Return an earlier instance that equals `needs`, if there is one, to save memory."""
    return needs


def _requests(spec: Json) -> Counter[str]:
    """Return the pod's requests: the most that it needs at any moment, from its first init container on."""
    running: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running.update(_asked(container))
        else:
            starting |= running + Counter(_asked(container))
    for container in spec.get("containers") or ():
        running.update(_asked(container))
    running |= starting
    if whole_pod := spec.get("resources"):
        stated = whole_pod.get("requests") or {}
        for name, amount in _asked(spec).items():
            if stated.get(name) is not None or name not in running:
                running[name] = amount
    running.update(amounts(spec.get("overhead") or {}), pods=1)
    return +running


def _asked(container: Json) -> dict[str, int]:
    """Return a container's requests. A limit counts where the request is missing."""
    resources = container.get("resources") or {}
    stated = [*(resources.get("limits") or {}).items(), *(resources.get("requests") or {}).items()]
    asked = {name: value for name, value in stated if value is not None}
    for name, value in asked.items():
        if (amount := parse_quantity(str(value))) < 0:
            raise BadInput(f"the request for {name} is negative")
        if "/" in name and amount != int(amount):
            raise BadInput(f"the request for {name} must be a whole number")
    return amounts(asked)


def _as_reported(spec: Json, status: Json, *, actuated: bool) -> Json:
    """Return the spec with the requests that the kubelet has allocated, or else `actuated`.

    If they are those of the spec, as they nearly always are, the result is the same object.
    """

    def updated(part: Json, reported: Json) -> Json:
        running = actuated and (reported.get("resources") or {}).get("requests")
        held, resources = running or reported.get("allocatedResources") or {}, part.get("resources") or {}
        asked = resources.get("requests") or {}
        changed = {name: held[name] for name in _RESIZABLE if name in held and held[name] != asked.get(name)}
        return part | {"resources": resources | {"requests": asked | changed}} if changed else part

    result = updated(spec, status) if (spec.get("resources") or {}).get("requests") else spec
    for field, statuses in (("containers", "containerStatuses"), ("initContainers", "initContainerStatuses")):
        if by_name := {found.get("name"): found for found in status.get(statuses) or ()}:
            declared = spec.get(field) or []
            containers = [updated(found, by_name.get(found.get("name"), {})) for found in declared]
            result = result if containers == declared else result | {field: containers}
    return result


def _host_ports(spec: Json) -> set[tuple[str, str]]:
    """Return the host ports of the pod's long-running containers, such as `80/TCP`, each with its address."""
    sidecars = [init for init in spec.get("initContainers") or () if init.get("restartPolicy") == "Always"]
    return {
        (f"{number}/{port.get('protocol') or 'TCP'}", str(port.get("hostIP") or _ANY_IP))
        for container in (*(spec.get("containers") or ()), *sidecars)
        for port in container.get("ports") or ()
        if (number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")))
    }
