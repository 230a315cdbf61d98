"""The PodGroups of Kubernetes and of other schedulers, and whether their queues let them run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from gpupool.api.fields import Json
from gpupool.api.gang import GangKind
from gpupool.api.meta import Kind
from gpupool.api.values import amounts

VOLCANO_QUEUE = Kind("scheduling.volcano.sh/v1beta1", "Queue", "queues")

_KAI_REFUSALS = ("NonPreemptibleOverQuota", "OverLimit", "QueueDoesNotExist")
_PENDING, _INQUEUE = "Pending", "Inqueue"


def stated_minimum(kind: GangKind, spec: Json) -> tuple[Json, str]:
    """Return the part of a PodGroup's spec that has its minimum, and the name of that field."""
    if kind == GangKind.KUBERNETES:  # The other policy, `basic`, has no minimum.
        return (spec.get("schedulingPolicy") or {}).get("gang") or {}, "minCount"
    return spec, "minMember"


class Level(NamedTuple):
    """A label on which the nodes of some of a gang's pods must agree."""

    key: str
    subgroup: str = ""  # The subgroup of KAI that requires it, or "" for the whole gang.
    parts: frozenset[str] = frozenset()  # That subgroup and those below it.


class PodGroup(NamedTuple):
    """What gpupool reads of a PodGroup."""

    minimum: int | None  # Less the succeeded members, where they count. None is all of its pods.
    not_admitted: str | None  # Why its queue does not let it run.
    queue: str
    phase: str
    min_resources: Mapping[str, int]
    created: str
    levels: tuple[Level, ...] = ()
    part_minimums: Mapping[str, int] | None = {}  # By task or subgroup. None if they cannot be worked out.
    shared_templates: tuple[str, ...] = ()  # Each ResourceClaimTemplate makes one claim for all of its pods.
    unsupported: str | None = None  # What it requires that no purchase is known to satisfy.

    @classmethod
    def from_json(cls, kind: GangKind, raw: Json) -> Self:
        spec, status = raw.get("spec") or {}, raw.get("status") or {}
        queue, phase = spec.get("queue") or "default", status.get("phase") or _PENDING
        refusal = (
            "its phase is Pending" if kind == GangKind.VOLCANO and phase == _PENDING else _kai_refusal(status)
        )
        holder, field = stated_minimum(kind, spec)
        # The coscheduling plugin sees only what kube-scheduler watches, which leaves out finished pods.
        succeeded = 0 if kind == GangKind.COSCHEDULING else int(status.get("succeeded") or 0)
        minimum = int(holder.get(field) or 0) - succeeded
        return cls(
            minimum=None if spec.get("minSubGroup") else minimum,  # KAI then counts subgroups, not pods.
            not_admitted=refusal and f'queue "{queue}" has not admitted it: {refusal}',
            queue=queue,
            phase=phase,
            min_resources=amounts(spec.get("minResources") or {}),
            created=(raw.get("metadata") or {}).get("creationTimestamp") or "",
            levels=_levels(spec),
            # The status does not say which parts the succeeded members were in.
            part_minimums={} if succeeded else _part_minimums(spec),
            shared_templates=tuple(
                name
                for claim in spec.get("resourceClaims") or ()
                if (name := claim.get("resourceClaimTemplateName"))
            ),
            unsupported=_unsupported(spec),
        )


def _levels(spec: Json) -> tuple[Level, ...]:
    """Return the topology that a PodGroup of Kubernetes or KAI requires."""
    of_kubernetes = (spec.get("schedulingConstraints") or {}).get("topology") or ()
    levels, subgroups = [Level(rule["key"]) for rule in of_kubernetes], spec.get("subGroups") or ()
    for part in (spec, *subgroups):
        if key := (part.get("topologyConstraint") or {}).get("requiredTopologyLevel"):
            name = part.get("name", "")
            levels.append(Level(key, name, _family(name, subgroups)) if name else Level(key))
    return tuple(levels)


def _family(name: str, subgroups: Sequence[Json]) -> frozenset[str]:
    """Return the names of a subgroup and of all that are below it."""
    found = {name}
    while children := {part["name"] for part in subgroups if part.get("parent") in found} - found:
        found |= children
    return frozenset(found)


def _part_minimums(spec: Json) -> dict[str, int] | None:
    """Return the minimums of Volcano's tasks or KAI's subgroups, or None if whole subgroups are counted."""
    subgroups, policies = spec.get("subGroups") or (), spec.get("subGroupPolicy") or ()
    if any(part.get("minSubGroup") or part.get("minSubGroups") for part in (spec, *subgroups, *policies)):
        return None
    if tasks := spec.get("minTaskMember"):
        # Volcano ignores the tasks' minimums if they add up to more than the gang's.
        return dict(tasks) if sum(tasks.values()) <= (spec.get("minMember") or 0) else {}
    parents = {part.get("parent") for part in subgroups}
    return {part["name"]: part.get("minMember") or 0 for part in subgroups if part["name"] not in parents}


def _unsupported(spec: Json) -> str | None:
    """Return the requirement of a PodGroup that depends on objects which gpupool does not read, or None."""
    if parent := spec.get("parentCompositePodGroupName"):
        return f'it is part of CompositePodGroup "{parent}", whose minimum and topology gpupool does not read'
    for part in (spec, *(spec.get("subGroupPolicy") or ())):
        network = part.get("networkTopology") or {}
        limited = network.get("highestTierAllowed") is not None or network.get("highestTierName")
        if limited and network.get("mode") != "soft":
            return (
                "its networkTopology is hard, and gpupool cannot choose the HyperNode of a new node. "
                "Set the mode to soft to have nodes bought"
            )
    return None


def _kai_refusal(status: Json) -> str | None:
    """Return the limit of its queue that KAI's latest attempt met, which is the last of these conditions."""
    last = (status.get("schedulingConditions") or [{}])[-1]
    reasons = (why.get("reason") for why in last.get("reasons") or () if last.get("status") == "True")
    return next((reason for reason in reasons if reason in _KAI_REFUSALS), None)


class Queue(NamedTuple):
    """A queue of Volcano."""

    is_open: bool
    capability: Mapping[str, int]
    allocated: Mapping[str, int]

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        spec, status = raw.get("spec") or {}, raw.get("status") or {}
        capability, allocated = (
            amounts(part or {}) for part in (spec.get("capability"), status.get("allocated"))
        )
        return cls(status.get("state") == "Open", capability, allocated)


def with_queue_limits(groups: Mapping[str, PodGroup], queues: Mapping[str, Queue]) -> dict[str, PodGroup]:
    """Return Volcano's PodGroups, counting as admitted each Pending one that its queue has room for.

    Volcano also keeps a PodGroup Pending while the cluster is too small for it, which only new nodes change.
    The oldest get a queue's room first.
    """
    used = {name: Counter(queue.allocated) for name, queue in queues.items()}
    for group in groups.values():
        if group.phase == _INQUEUE and group.queue in used:
            used[group.queue].update(group.min_resources)
    result = dict(groups)
    for key, group in sorted(groups.items(), key=lambda item: (item[1].created, item[0])):
        if group.phase == _PENDING and (queue := queues.get(group.queue)):
            total = used[group.queue] + Counter(group.min_resources)
            over = [
                name
                for name, most in queue.capability.items()
                if group.min_resources.get(name) and total[name] > most
            ]
            if not queue.is_open:
                result[key] = group._replace(not_admitted=f'queue "{group.queue}" is not open')
            elif over:
                result[key] = group._replace(
                    not_admitted=f'it would pass the capability of queue "{group.queue}" for {over[0]}'
                )
            else:
                result[key], used[group.queue] = group._replace(not_admitted=None), total
    return result
