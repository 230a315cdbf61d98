"""Reads the pods of KubeRay's clusters, jobs and services."""

from collections.abc import Iterator
from functools import partial

from gpupool.api.fields import Json
from gpupool.manifests.pod_sets.base import Context, PodSet, count_in, overlaid

# The containers that KubeRay adds to a head.
_RAY_AUTOSCALER = {"requests": {"cpu": "500m", "memory": "512Mi"}}
_RAY_SUBMITTER = {"requests": {"cpu": "500m", "memory": "200Mi"}}


def read_ray_cluster(spec: Json, context: Context, *sidecars: Json) -> Iterator[PodSet]:
    """Yield the head, and each worker group at its first size. `sidecars` are more resources of the head."""
    if spec.get("enableInTreeAutoscaling"):
        sidecars += ((spec.get("autoscalerOptions") or {}).get("resources") or _RAY_AUTOSCALER,)
    head = _template(spec["headGroupSpec"])
    containers = [*head["spec"]["containers"], *({"resources": resources} for resources in sidecars)]
    yield PodSet("head", overlaid(head, {"spec": {"containers": containers}}), 1)
    for group in spec.get("workerGroupSpecs") or ():
        wanted = max(count_in(group, "replicas", 0), count_in(group, "minReplicas", 0))
        replicas = 0 if group.get("suspend") else min(wanted, count_in(group, "maxReplicas", wanted))
        name, hosts = group["groupName"], count_in(group, "numOfHosts", 1)
        labels_of = partial(_worker_labels, f"{context.namespace}/{context.name}/{name}", hosts)
        yield PodSet(name, _template(group), replicas * hosts, labels_of)


def _template(group: Json) -> Json:
    """Return a group's pod template, with the group's own `labels` over those of the template."""
    return overlaid(group["template"], {"metadata": {"labels": group.get("labels") or {}}})


def _worker_labels(group_key: str, hosts: int, index: int) -> dict[str, str]:
    """Return the labels of one pod of a worker group, each of whose replicas has `hosts` pods."""
    replica, host = divmod(index, hosts)
    found = {"ray.io/worker-group-replica-index": str(replica)}
    if hosts > 1:
        found["ray.io/worker-group-replica-name"] = f"{group_key}/{replica}"
        found["ray.io/replica-host-index"] = str(host)
    return found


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
