"""Works out which gang each pod of a workload would be in, as its controller would mark it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpupool.api.fields import Json
from gpupool.api.gang import POD_GROUP_KINDS, PROVISIONING_CLASS, Gang, GangKind
from gpupool.api.pod import Pod
from gpupool.api.pod_group import stated_minimum
from gpupool.manifests.load import Manifest
from gpupool.manifests.pod_sets.base import count_in
from gpupool.scheduling.jobs import in_pool


def in_gangs(manifest: Manifest, replicas: Sequence[Pod], body: Json) -> list[Pod]:
    """Return the replicas of one of a workload's templates, each with its gang if it has one."""
    spec, namespace, name = body.get("spec") or {}, manifest.namespace, manifest.name
    if manifest.kind == "LeaderWorkerSet":
        each = max(len(replicas) // max(count_in(spec, "replicas", 1), 1), 1)
        gangs = (
            Gang(GangKind.LEADER_WORKER_SET, namespace, f"{name}-{index // each}")
            for index in range(len(replicas))
        )
        return [replace(pod, gang=gang) for pod, gang in zip(replicas, gangs, strict=True)]
    if (manifest.group, manifest.kind) == ("batch.volcano.sh", "Job"):
        return [replace(pod, gang=Gang(GangKind.VOLCANO, namespace, name)) for pod in replicas]
    if manifest.kind == "ProvisioningRequest" and spec.get("provisioningClassName") == PROVISIONING_CLASS:
        pool, gang = (spec.get("parameters") or {}).get("pool"), Gang(GangKind.REQUEST, namespace, name)
        return [replace(in_pool(pod, pool and str(pool)), gang=gang) for pod in replicas]
    return list(replicas)


def with_minimums(
    pods: Sequence[Pod], gpuless: Mapping[str, int], manifests: Sequence[Manifest]
) -> list[Pod]:
    """Return the GPU pods with the size of each one's gang set to how many of them must start together.

    `gpuless` counts each gang's other pods. A pod whose PodGroup is not in the files is in no gang.
    """
    minimums = dict(filter(None, map(_stated_minimum, manifests)))

    def sized(gang: Gang) -> Gang | None:
        if gang.kind not in POD_GROUP_KINDS:
            return gang._replace(size=None)  # All of its pods.
        minimum = minimums.get(gang.key, 0) - gpuless.get(gang.key, 0)
        return gang._replace(size=minimum) if minimum > 1 else None

    return [replace(pod, gang=sized(pod.gang)) if pod.gang else pod for pod in pods]


def _stated_minimum(manifest: Manifest) -> tuple[str, int] | None:
    """Return the key and the minimum of the gang that a PodGroup or a Volcano Job describes."""
    if (manifest.group, manifest.kind) == ("batch.volcano.sh", "Job"):
        return Gang(GangKind.VOLCANO, manifest.namespace, manifest.name).key, manifest.read(_min_available)
    for kind, api_kind in POD_GROUP_KINDS.items():
        if (manifest.group, manifest.kind) == (api_kind.group, api_kind.name):
            minimum = manifest.read(partial(_pod_group_minimum, kind))
            return Gang(kind, manifest.namespace, manifest.name).key, minimum
    return None


def _pod_group_minimum(kind: GangKind, body: Json) -> int:
    return count_in(*stated_minimum(kind, body.get("spec") or {}), 0)


def _min_available(body: Json) -> int:
    of_tasks = sum(map(_task_minimum, body["spec"]["tasks"]))
    return count_in(body["spec"], "minAvailable", 0) or of_tasks


def _task_minimum(task: Json) -> int:
    """Return a task's `minAvailable`, with the default that Volcano's webhook gives it."""
    policy = task.get("partitionPolicy") or {}
    partitioned = count_in(policy, "minPartitions", 0) * count_in(policy, "partitionSize", 0)
    return count_in(task, "minAvailable", partitioned or count_in(task, "replicas", 0))
