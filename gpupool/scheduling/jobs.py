"""Finds the jobs: the gangs and ProvisioningRequests whose pods get nodes together or not at all."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

from gpupool.api import labels
from gpupool.api.gang import PART_LABELS, POD_GROUP_KINDS, Gang, GangKind
from gpupool.api.pod import Owner, Pod
from gpupool.api.pod_group import PodGroup
from gpupool.api.provisioning_request import PROVISIONED, ProvisioningRequest
from gpupool.scheduling.equivalence import by_priority
from gpupool.scheduling.selectors import DECIDED, MEMBER_OF, AffinityTerm, PodSelector, Requirement

INVALID_REQUEST, EXPIRED = "InvalidRequest", "Expired"
_NOT_ADMITTED, _INCOMPLETE = "NotAdmitted", "GangIncomplete"
_NEVER = datetime.max.replace(tzinfo=UTC)


class Obstacle(NamedTuple):
    """Why nothing may be bought for a job, whatever a pool has to offer."""

    reason: str
    message: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """A gang or a ProvisioningRequest that has GPU pods without a node."""

    gang: Gang
    pods: Sequence[Pod]  # Those that need a node together. Stand-ins take the place of any not yet created.
    beyond_minimum: Sequence[Pod] = ()  # They wait until the others run.
    bound: Sequence[Pod] = ()  # Its members that have a node.
    awaits_gpuless_pod: bool = False  # A member that requests no GPU has no node either.
    request: ProvisioningRequest | None = None
    obstacle: Obstacle | None = None

    @property
    def key(self) -> str:
        return self.gang.key

    @property
    def uid(self) -> str | None:
        """Return the UID of its request. A gang is known by its name alone."""
        return self.request.uid if self.request else None

    @property
    def turn(self) -> tuple[int, datetime]:
        """Return the sort key that puts jobs in order of priority, and then of age."""
        created = [self.request.created_at] if self.request else [pod.created_at for pod in self.pods]
        return -max((pod.priority for pod in self.pods), default=0), min(
            filter(None, created), default=_NEVER
        )


@dataclass(frozen=True, kw_only=True)
class JobObjects:
    """The cluster's ProvisioningRequests, PodTemplates and PodGroups. What could not be read is absent."""

    requests: Sequence[ProvisioningRequest] | None = None
    templates: Mapping[str, Pod] = field(default_factory=dict)
    pod_groups: Mapping[GangKind, Mapping[str, PodGroup]] = field(default_factory=dict)

    def group_of(self, gang: Gang) -> PodGroup | None:
        """Return the gang's PodGroup, or None if it has none that can be read."""
        return self.pod_groups.get(gang.kind, {}).get(f"{gang.namespace}/{gang.name}")


def with_group_topology(pods: Iterable[Pod], objects: JobObjects) -> list[Pod]:
    """Return the pods in order, with each PodGroup's topology keys as affinity between its members."""

    def tied(pod: Pod, gang: Gang) -> Pod:
        group, part = objects.group_of(gang), _part(gang, pod)
        for level in group.levels if group else ():
            if part and level.subgroup and part not in level.parts:
                continue
            label = f"{MEMBER_OF} {level.subgroup}"  # A pod that names no subgroup may be in any.
            members = PodSelector((Requirement(label, "In", (gang.key,)),), (gang.namespace,))
            known = () if level.key == labels.HOSTNAME else (Requirement(level.key, DECIDED),)
            needs = pod.needs.narrowed([known]).with_affinity([AffinityTerm(level.key, members)])
            pod = replace(pod, labels=pod.labels | {label: gang.key}, needs=needs)
        return pod

    return [tied(pod, pod.gang) if pod.gang else pod for pod in pods]


def find_jobs(
    pods: Iterable[Pod],
    objects: JobObjects,
    booked: Collection[str | None],
    wants_gpu: Callable[[Pod], bool],
    now: datetime,
) -> list[Job]:
    """Return the jobs in their turn. `booked` has the UIDs of the requests for which a pool has a group."""
    members: dict[str, list[Pod]] = {}
    for pod in pods:
        if pod.gang and not (pod.deleting or pod.finished or pod.daemon):
            members.setdefault(pod.gang.key, []).append(pod)
    jobs: list[Job | None] = [
        _request_job(request, objects.templates, members.pop(request.gang.key, []), wants_gpu, now)
        for request in objects.requests or ()
        if not request.ended and (request.uid in booked or not request.since(PROVISIONED))
    ]
    jobs += (_gang_job(alike, objects, wants_gpu) for alike in members.values())
    return sorted(filter(None, jobs), key=lambda job: (job.turn, job.key))


def _request_job(
    request: ProvisioningRequest,
    templates: Mapping[str, Pod],
    members: Sequence[Pod],
    wants_gpu: Callable[[Pod], bool],
    now: datetime,
) -> Job:
    """Return a request's job. `members` are the pods that consume the request."""
    job = Job(gang=request.gang, pods=(), request=request)
    if request.problem:
        return replace(job, obstacle=Obstacle(INVALID_REQUEST, request.problem))
    if (until := request.valid_until) and now >= until and not request.since(PROVISIONED):
        return replace(job, obstacle=Obstacle(EXPIRED, "it was not provisioned within ValidUntilSeconds"))
    for name, _ in request.pod_sets:
        if f"{request.namespace}/{name}" not in templates:
            return replace(job, obstacle=Obstacle("PodTemplateNotFound", f'there is no PodTemplate "{name}"'))
    if not (stand_ins := list(filter(wants_gpu, _stand_ins(request, templates)))):
        hint = "none of its pods requests a GPU; in Kueue, list the GPU resources in managedResources"
        return replace(job, obstacle=Obstacle(INVALID_REQUEST, hint))
    return replace(
        job,
        pods=_still_waiting(stand_ins, list(filter(wants_gpu, members))),
        bound=[pod for pod in members if pod.node_name and wants_gpu(pod)],
        awaits_gpuless_pod=any(pod.waiting and not wants_gpu(pod) for pod in members),
    )


def _still_waiting(stand_ins: Sequence[Pod], consumers: Sequence[Pod]) -> list[Pod]:
    """Return a request's pods that have no node. Each consumer takes the place of a similar stand-in.

    A consumer keeps the requirements of the template, by which the nodes were planned.
    """
    by_devices: dict[object, deque[Pod]] = {}
    for pod in stand_ins:
        by_devices.setdefault(_devices(pod), deque()).append(pod)
    waiting = []
    for pod in sorted(consumers, key=lambda pod: (not pod.node_name, pod.name)):
        if alike := by_devices.get(_devices(pod)) or next(filter(None, by_devices.values()), None):
            real = replace(alike.popleft(), name=pod.name, uid=pod.uid, owner=pod.owner, stand_in=pod.gated)
            waiting += [] if pod.node_name else [real]
    return [*waiting, *(pod for alike in by_devices.values() for pod in alike)]


def _devices(pod: Pod) -> tuple[tuple[str, int], ...]:
    return tuple(request for request in pod.needs.requests if "/" in request[0])


def _stand_ins(request: ProvisioningRequest, templates: Mapping[str, Pod]) -> Iterator[Pod]:
    """Yield a pending pod for each pod that the request asks for."""
    for position, (name, count) in enumerate(request.pod_sets):
        template = replace(
            in_pool(templates[f"{request.namespace}/{name}"], request.pool),
            owner=Owner(request.KIND.name, request.name, request.uid),
            created_at=request.created_at,
            gang=request.gang,
            stand_in=True,
            unschedulable=True,
        )
        for index in range(count):
            suffix = f"[{position}:{index}]"
            yield replace(template, name=request.name + suffix, uid=request.uid + suffix)


def in_pool(pod: Pod, pool: str | None) -> Pod:
    """Return the pod as if it selected the pool, if there is one."""
    return (
        replace(pod, needs=pod.needs.narrowed([(Requirement(labels.POOL, "In", (pool,)),)])) if pool else pod
    )


def _gang_job(members: Sequence[Pod], objects: JobObjects, wants_gpu: Callable[[Pod], bool]) -> Job | None:
    """Return a gang's job, or None if its pods are served one by one, as when its minimum already runs.

    Once the scheduler has found one member unschedulable, all that have no node count. Volcano marks those
    that would fit as Schedulable, and the coscheduling plugin keeps them waiting with no condition at all.
    """
    gang = members[0].gang
    assert gang
    unbound = by_priority(sorted((pod for pod in members if not pod.node_name), key=lambda pod: pod.name))
    pods = [replace(pod, unschedulable=True) for pod in unbound if wants_gpu(pod)]
    if not pods or not any(pod.waiting for pod in unbound):
        return None
    minimum, obstacle = _minimum(gang, members, objects)
    if not obstacle and (group := objects.group_of(gang)):
        short = _short_parts(gang, group, members, minimum)
        obstacle = _group_obstacle(gang, group, members, short)
        first = pods if short is None else _filling(gang, pods, short)
        uids = {pod.uid for pod in first}
        pods = [*first, *(pod for pod in pods if pod.uid not in uids)]
        minimum = max(minimum, len(members) - len(pods) + len(first)) if first else minimum
    job = Job(gang=gang, pods=pods, bound=[pod for pod in members if pod.node_name], obstacle=obstacle)
    needed = minimum - (len(members) - len(pods))
    selections = {(*pod.needs.named(labels.POOL), *pod.needs.named(labels.NODE_POOL)) for pod in pods}
    if obstacle:
        return job
    if minimum < 2 or needed < 1 or len(selections) > 1:
        return None
    # A LeaderWorkerSet may create its workers only once the leader has a node. They are taken to be like it.
    last = replace(pods[-1], stand_in=True)
    padding = (
        replace(last, name=f"{last.name}[{index}]", uid=f"{last.uid}[{index}]", volume_claims=())
        for index in range(needed - len(pods))
    )
    return replace(job, pods=[*pods[:needed], *padding], beyond_minimum=pods[needed:])


def _part(gang: Gang, pod: Pod) -> str:
    """Return the name of the pod's task or subgroup, or "" if it has none."""
    return pod.labels.get(PART_LABELS.get(gang.kind, ""), "")


def _short_parts(gang: Gang, group: PodGroup, members: Sequence[Pod], minimum: int) -> Counter[str] | None:
    """Return how many more pods each task or subgroup must bind for the gang to start, or None if unknown."""
    bound = Counter(_part(gang, pod) for pod in members if pod.node_name)
    if group.part_minimums == {} or bound.total() >= max(minimum, 1):
        return Counter()
    if group.part_minimums is None or not all(_part(gang, pod) for pod in members):
        return None
    return Counter(group.part_minimums) - bound


def _filling(gang: Gang, pods: Sequence[Pod], short: Counter[str]) -> list[Pod]:
    """Return the first pods of each task or subgroup, as many as it is short of."""
    taken, first = Counter[str](), []
    for pod in pods:
        if taken[part := _part(gang, pod)] < short[part]:
            taken[part] += 1
            first.append(pod)
    return first


def _group_obstacle(
    gang: Gang, group: PodGroup, members: Sequence[Pod], short: Counter[str] | None
) -> Obstacle | None:
    """Return what, other than its queue and its size, keeps a PodGroup from using new nodes, or None."""
    if group.unsupported:
        return Obstacle("Unsupported", group.unsupported)
    unbound = [pod for pod in members if not pod.node_name]
    for part, count in ((short or Counter()) - Counter(_part(gang, pod) for pod in unbound)).items():
        return Obstacle(_INCOMPLETE, f'"{part}" lacks {count} of its minimum of pods')
    # Until a pod's status names the shared claim, the pod looks as if it would get devices of its own.
    for reference in (reference for pod in unbound for reference in pod.device_claims):
        if reference.template in group.shared_templates and not reference.claim:
            message = f'its pods do not have their shared ResourceClaim from "{reference.template}" yet'
            return Obstacle(_INCOMPLETE, message)
    return None


def _minimum(gang: Gang, members: Sequence[Pod], objects: JobObjects) -> tuple[int, Obstacle | None]:
    """Return how many of the gang's pods must run together, and why the gang cannot start, if it cannot."""
    minimum, gated = gang.size or len(members), sum(pod.gated for pod in members)
    # Only a cluster that schedules gangs keeps `schedulingGroup`. If its PodGroups cannot be read, all count.
    unreadable = gang.kind == GangKind.KUBERNETES and gang.kind not in objects.pod_groups
    if gang.kind in POD_GROUP_KINDS and gang.size is None and not unreadable:
        if gang.kind not in objects.pod_groups:  # The cluster has no such kind, so nothing ties the pods.
            return 0, None
        if (group := objects.group_of(gang)) is None:
            return 0, Obstacle("PodGroupNotFound", "the PodGroup does not exist")
        if group.not_admitted:
            return 0, Obstacle(_NOT_ADMITTED, group.not_admitted)
        minimum = len(members) if group.minimum is None else group.minimum
    if gang.kind in POD_GROUP_KINDS and len(members) < minimum:
        return 0, Obstacle(_INCOMPLETE, f"only {len(members)} of its minimum of {minimum} pods exist")
    if gated and len(members) - gated < minimum:
        return 0, Obstacle(_NOT_ADMITTED, f"a scheduling gate holds {gated} of its pods")
    return minimum, None
