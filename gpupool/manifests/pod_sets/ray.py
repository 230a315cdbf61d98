"""Reads the pods of KubeRay's clusters, jobs and services."""

from collections.abc import Iterator

from gpupool.api.fields import Json
from gpupool.manifests.pod_sets.base import Context, PodSet, count_in, overlaid

# The containers that KubeRay adds to a head.
_RAY_AUTOSCALER = {"requests": {"cpu": "500m", "memory": "512Mi"}}
_RAY_SUBMITTER = {"requests": {"cpu": "500m", "memory": "200Mi"}}


def read_ray_cluster(spec: Json, context: Context, *sidecars: Json) -> Iterator[PodSet]:
    """Yield the head, and each worker group at its first size. `sidecars` are more resources of the head."""
    if spec.get("enableInTreeAutoscaling"):
        sidecars += ((spec.get("autoscalerOptions") or {}).get("resources") or _RAY_AUTOSCALER,)
    head = spec["headGroupSpec"]["template"]
    containers = [*head["spec"]["containers"], *({"resources": resources} for resources in sidecars)]
    yield PodSet("head", overlaid(head, {"spec": {"containers": containers}}), 1)
    for group in spec.get("workerGroupSpecs") or ():
        wanted = max(count_in(group, "replicas", 0), count_in(group, "minReplicas", 0))
        replicas = 0 if group.get("suspend") else min(wanted, count_in(group, "maxReplicas", wanted))
        yield PodSet(group["groupName"], group["template"], replicas * count_in(group, "numOfHosts", 1))


def read_ray_job(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the pods of the job's own cluster, unless it selects an existing one, and its submitter."""
    mode = spec.get("submissionMode") or "K8sJobMode"
    if not spec.get("clusterSelector"):
        sidecars = [_RAY_SUBMITTER] if mode == "SidecarMode" else []
        yield from read_ray_cluster(spec["rayClusterSpec"], context, *sidecars)
    if mode == "K8sJobMode" and (submitter := spec.get("submitterPodTemplate")):
        yield PodSet("submitter", submitter, 1)


def read_ray_cron_job(spec: Json, context: Context) -> Iterator[PodSet]:
    return read_ray_job(spec["jobTemplate"], context)


def read_ray_service(spec: Json, context: Context) -> Iterator[PodSet]:
    return read_ray_cluster(spec["rayClusterConfig"], context)
