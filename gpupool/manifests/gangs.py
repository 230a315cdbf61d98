"""Works out which gang each pod of a workload would be in, as its controller would mark it."""

from collections.abc import Sequence
from dataclasses import replace

from gpupool.api.fields import Json
from gpupool.api.gang import POD_GROUP_KINDS, PROVISIONING_CLASS, Gang, GangKind
from gpupool.api.pod import Pod
from gpupool.manifests.load import Manifest
from gpupool.manifests.pod_sets.base import count_in
from gpupool.scheduling.jobs import JobObjects, in_pool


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


def in_known_gangs(pods: Sequence[Pod], objects: JobObjects) -> list[Pod]:
    """Return the pods with no size stated for their gangs. One whose PodGroup is not known is in no gang."""

    def known(gang: Gang) -> Gang | None:
        missing = gang.kind in POD_GROUP_KINDS and objects.group_of(gang) is None
        return None if missing else gang._replace(size=None)

    return [replace(pod, gang=known(pod.gang)) if pod.gang else pod for pod in pods]
