"""How schedulers and queues mark the pods that must start together."""

from collections.abc import Mapping
from enum import StrEnum
from sys import intern
from typing import NamedTuple

from gpupool.api.fields import Json
from gpupool.api.meta import Kind
from gpupool.api.values import whole_number

PROVISIONING_CLASS = "atomic-scale-up.gpupool.io"
MAX_JOB_PODS = 16_384

_LWS = "leaderworkerset.sigs.k8s.io/"
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"


class GangKind(StrEnum):
    """What ties a gang's pods together. The values are stored in a pool's status."""

    REQUEST = "ProvisioningRequest"
    VOLCANO = "Volcano PodGroup"
    KAI = "KAI PodGroup"
    COSCHEDULING = "PodGroup"
    KUBERNETES = "Kubernetes PodGroup"
    WORKLOAD = "Workload pod group"  # What Kubernetes 1.35 has in place of a PodGroup.
    KUEUE = "Kueue pod group"
    LEADER_WORKER_SET = "LeaderWorkerSet group"


POD_GROUP_KINDS = {
    GangKind.VOLCANO: Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups"),
    GangKind.KAI: Kind("scheduling.run.ai/v2alpha2", "PodGroup", "podgroups"),
    GangKind.COSCHEDULING: Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups"),
    GangKind.KUBERNETES: Kind("scheduling.k8s.io/v1beta1", "PodGroup", "podgroups", ("v1alpha3", "v1alpha2")),
}
# The label by which a pod names its task or subgroup.
PART_LABELS = {GangKind.VOLCANO: "volcano.sh/task-spec", GangKind.KAI: "kai.scheduler/subgroup-name"}


class Gang(NamedTuple):
    """The gang that a pod says it belongs to."""

    kind: GangKind
    namespace: str
    name: str
    size: int | None = None  # Its minimum, where the pod itself states that.

    @property
    def key(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


def gang_of(namespace: str, meta: Json, spec: Json) -> Gang | None:
    """Return the gang that a pod names. Of several, that which decides its start wins."""
    labels, annotations = meta.get("labels") or {}, meta.get("annotations") or {}
    ours = annotations.get("autoscaling.x-k8s.io/provisioning-class-name") in (None, PROVISIONING_CLASS)
    # kube-scheduler ignores the marks of other schedulers.
    own_scheduler = spec.get("schedulerName") not in (None, "", "default-scheduler")
    for kind, name in (
        (GangKind.REQUEST, ours and annotations.get("autoscaling.x-k8s.io/consume-provisioning-request")),
        (GangKind.KAI, own_scheduler and annotations.get("pod-group-name")),
        (GangKind.VOLCANO, own_scheduler and annotations.get("scheduling.k8s.io/group-name")),
        (GangKind.KUBERNETES, (spec.get("schedulingGroup") or {}).get("podGroupName")),
        (GangKind.WORKLOAD, "workloadRef" in spec and _workload_group(spec["workloadRef"] or {})),
        (GangKind.COSCHEDULING, labels.get("scheduling.x-k8s.io/pod-group")),
    ):
        if name:
            return Gang(kind, namespace, intern(str(name)[:253]))
    if group := _leader_worker_group(namespace, labels, annotations):
        return group
    name = labels.get(_KUEUE_GROUP) or annotations.get(_KUEUE_GROUP)
    return Gang(GangKind.KUEUE, namespace, intern(str(name)[:253])) if name else None


def _workload_group(reference: Json) -> str:
    """Return a name for the replica of a Workload's pod group that a pod's `workloadRef` points to."""
    return ".".join(filter(None, map(reference.get, ("name", "podGroup", "podGroupReplicaKey"))))


def _leader_worker_group(
    namespace: str, labels: Mapping[str, str], annotations: Mapping[str, str]
) -> Gang | None:
    """Return the pod's group in a LeaderWorkerSet, unless it is in none or is its only member."""
    name, index = labels.get(f"{_LWS}name"), labels.get(f"{_LWS}group-index")
    size = whole_number(annotations.get(f"{_LWS}size"))
    if name and index and size and 1 < size <= MAX_JOB_PODS:
        return Gang(GangKind.LEADER_WORKER_SET, namespace, intern(f"{name}-{index}"), size)
    return None
