"""Reads the pods of Kubernetes' own workloads, and of ProvisioningRequests."""

from collections.abc import Iterator

from gpupool.api.fields import Json
from gpupool.manifests.pod_labels import COMPLETION_INDEX, of_stateful_pod
from gpupool.manifests.pod_sets.base import Context, NotCounted, PodSet, count_in, numbered


def read_replicated(spec: Json, context: Context) -> Iterator[PodSet]:
    yield PodSet("", spec["template"], count_in(spec, "replicas", 1))


def read_stateful_set(spec: Json, context: Context) -> Iterator[PodSet]:
    start = count_in(spec.get("ordinals") or {}, "start", 0)
    for pods in read_replicated(spec, context):
        yield pods._replace(labels_of=lambda index: of_stateful_pod(context.name, start + index))


def pods_at_once(job_spec: Json) -> int:
    parallelism = count_in(job_spec, "parallelism", 1)
    return min(parallelism, count_in(job_spec, "completions", parallelism))


def read_job(spec: Json, context: Context) -> Iterator[PodSet]:
    indexed = spec.get("completionMode") == "Indexed"
    yield PodSet("", spec["template"], pods_at_once(spec), numbered(COMPLETION_INDEX) if indexed else None)


def read_cron_job(spec: Json, context: Context) -> Iterator[PodSet]:
    return read_job(spec["jobTemplate"]["spec"], context)


def read_provisioning_request(spec: Json, context: Context) -> Iterator[PodSet]:
    for pods in spec["podSets"]:
        name = pods["podTemplateRef"]["name"]
        if (found := context.lookup("PodTemplate", name)) is None:
            raise NotCounted(f'its PodTemplate "{name}" is not in the files')
        yield PodSet(name, found["template"], count_in(pods, "count", 1))
