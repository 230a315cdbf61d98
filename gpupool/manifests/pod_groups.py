"""Reads the PodGroups in manifests, and makes the objects that a cluster would create for gangs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpupool.api.fields import Json
from gpupool.api.gang import POD_GROUP_KINDS, GangKind
from gpupool.api.pod import DeviceClaimRef, Pod
from gpupool.api.pod_group import PodGroup, stated_minimum
from gpupool.errors import BadInput
from gpupool.manifests.load import Manifest
from gpupool.manifests.pod_sets.base import count_in
from gpupool.manifests.pod_sets.volcano import task_name
from gpupool.scheduling.devices import Devices
from gpupool.scheduling.jobs import JobObjects

_KINDS = {(api_kind.group, api_kind.name): kind for kind, api_kind in POD_GROUP_KINDS.items()}


def read_pod_groups(manifests: Sequence[Manifest]) -> JobObjects:
    """Return the PodGroups in the manifests and those of Volcano's Jobs, as if their queues admitted them."""
    found: dict[GangKind, dict[str, PodGroup]] = {}
    for manifest in manifests:
        if (manifest.group, manifest.kind) == ("batch.volcano.sh", "Job"):
            kind, group = GangKind.VOLCANO, manifest.read(_of_volcano_job)
        elif stated := _KINDS.get((manifest.group, manifest.kind)):
            kind, group = stated, manifest.read(partial(_admitted, stated))
        else:
            continue
        found.setdefault(kind, {})[f"{manifest.namespace}/{manifest.name}"] = group
    return JobObjects(pod_groups=found)


def with_shared_claims(
    pods: Sequence[Pod], objects: JobObjects, devices: Devices
) -> tuple[list[Pod], Devices]:
    """Return the pods and the devices once each PodGroup has got the claims that its pods share."""
    claims = dict(devices.claims)

    def shared(pod: Pod, reference: DeviceClaimRef) -> DeviceClaimRef:
        group = objects.group_of(pod.gang) if pod.gang else None
        if not (pod.gang and group and reference.template in group.shared_templates):
            return reference
        name = f"{pod.gang.name}-{reference.template}"
        if template := devices.templates.get(f"{pod.namespace}/{reference.template}"):
            key = f"{pod.namespace}/{name}"
            claims[key] = template._replace(key=key)
        return reference._replace(claim=name)

    result = [
        replace(pod, device_claims=tuple(shared(pod, reference) for reference in pod.device_claims))
        if pod.device_claims
        else pod
        for pod in pods
    ]
    return result, replace(devices, claims=claims)


def _admitted(kind: GangKind, body: Json) -> PodGroup:
    _check(kind, body.get("spec") or {})
    return PodGroup.from_json(kind, body)._replace(not_admitted=None)


def _check(kind: GangKind, spec: Json) -> None:
    """Raise BadInput for a minimum or a topology key of a type that the API server would refuse."""
    count_in(*stated_minimum(kind, spec), 0)
    for task, count in (spec.get("minTaskMember") or {}).items():
        field = f"minTaskMember.{task}"
        count_in({field: count}, field, 0)
    keys = [rule["key"] for rule in (spec.get("schedulingConstraints") or {}).get("topology") or ()]
    for part in (spec, *(spec.get("subGroups") or ())):
        count_in(part, "minMember", 0)
        keys.append((part.get("topologyConstraint") or {}).get("requiredTopologyLevel") or "")
    if not all(isinstance(key, str) for key in keys):
        raise BadInput("a topology key must be the name of a label")


def _of_volcano_job(body: Json) -> PodGroup:
    """Return the PodGroup that Volcano creates for a Job."""
    job = body["spec"]
    minimums = {task_name(task, position): _task_minimum(task) for position, task in enumerate(job["tasks"])}
    spec = {
        "minMember": count_in(job, "minAvailable", 0) or sum(minimums.values()),
        "minTaskMember": minimums,
        "networkTopology": job.get("networkTopology"),
        "subGroupPolicy": [
            {"minSubGroups": policy.get("minPartitions"), "networkTopology": policy.get("networkTopology")}
            for task in job["tasks"]
            if (policy := task.get("partitionPolicy"))
        ],
    }
    return _admitted(GangKind.VOLCANO, {"spec": spec})


def _task_minimum(task: Json) -> int:
    """Return a task's `minAvailable`, with the default that Volcano's webhook gives it."""
    policy = task.get("partitionPolicy") or {}
    partitioned = count_in(policy, "minPartitions", 0) * count_in(policy, "partitionSize", 0)
    return count_in(task, "minAvailable", partitioned or count_in(task, "replicas", 0))
