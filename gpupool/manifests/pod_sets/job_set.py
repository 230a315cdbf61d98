"""Reads the pods of a JobSet, and of a TrainJob, which becomes one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpupool.api.fields import Json
from gpupool.manifests.exclusive import kept_apart, kept_together
from gpupool.manifests.pod_labels import COMPLETION_INDEX, JOB_SET, of_job
from gpupool.manifests.pod_sets.base import Context, NotCounted, PodSet, count_in, overlaid
from gpupool.manifests.pod_sets.kubernetes import pods_at_once

_JOB_SET_EXCLUSIVE = f"alpha.{JOB_SET}exclusive-topology"
_JOB_SET_NODE_SELECTOR = f"alpha.{JOB_SET}node-selector"
_TRAINER_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_SINGLE_JOB_STEPS = ("trainer", "dataset-initializer", "model-initializer")


class _ReplicatedJob(NamedTuple):
    """One entry of a JobSet's `replicatedJobs`, with its pod template and its size."""

    entry: Json
    template: Json
    jobs: int
    pods_per_job: int

    @property
    def indexed(self) -> bool:
        """Return True if its pods have completion indexes, which is JobSet's default."""
        return bool(self.entry["template"]["spec"].get("completionMode") != "NonIndexed")


def read_job_set(spec: Json, context: Context) -> Iterator[PodSet]:
    replicated = (
        _ReplicatedJob(entry, job["template"], count_in(entry, "replicas", 1), pods_at_once(job))
        for entry in spec["replicatedJobs"]
        for job in (entry["template"]["spec"],)
    )
    return _replicated_jobs(replicated, context.metadata.get("annotations") or {}, context)


def _replicated_jobs(
    replicated: Iterable[_ReplicatedJob], annotations: Json, context: Context
) -> Iterator[PodSet]:
    """Yield the pods of each replicated job of a JobSet that has these annotations."""
    inherited = annotations if _JOB_SET_EXCLUSIVE in annotations else {}  # `node-selector` alone is not.
    earlier = Counter[str]()  # The Jobs so far, by their group.
    for job in replicated:
        group = job.entry.get("groupName") or "default"
        starts = {"job-index": 0, "job-global-index": earlier.total(), "job-group-index": earlier[group]}
        earlier[group] += job.jobs
        labels_of = partial(_job_set_labels, job, starts, context)
        pods = PodSet(job.entry["name"], job.template, job.jobs * job.pods_per_job, labels_of)
        yield _exclusive_jobs(pods, inherited | _annotations(job.entry["template"]), indexed=job.indexed)


def _job_set_labels(
    job: _ReplicatedJob, starts: Mapping[str, int], context: Context, index: int
) -> dict[str, str]:
    """Return the labels of one pod of a replicated job. `starts` has each index of the first of its Jobs."""
    job_index, pod_index = divmod(index, job.pods_per_job)
    name = f"{context.name}-{job.entry['name']}-{job_index}"
    key = f"JobSet/{context.namespace}/{name}"
    found = {JOB_SET + label: str(start + job_index) for label, start in starts.items()}
    if job.indexed:
        found[COMPLETION_INDEX] = str(pod_index)
    return found | of_job(name, key) | {f"{JOB_SET}job-key": key}


def _exclusive_jobs(pods: PodSet, annotations: Json, *, indexed: bool) -> PodSet:
    """Return the pods with what gives each Job a domain of its own, if the annotations ask for that."""
    if not (key := annotations.get(_JOB_SET_EXCLUSIVE)):
        return pods
    if _JOB_SET_NODE_SELECTOR in annotations:
        return pods._replace(
            blocker=f"with {_JOB_SET_NODE_SELECTOR}, it runs only on nodes that were labelled for its Job"
        )
    if not indexed:  # JobSet admits a Job's other pods only once the one with index 0 has a node.
        return pods._replace(blocker="JobSet creates no pods for a NonIndexed Job with exclusive topology")
    # A Job keeps out the Jobs of every namespace, but only those of its own priority.
    label, scope = f"{JOB_SET}job-key", {"namespaceSelector": {}, "matchLabelKeys": [f"{JOB_SET}priority"]}
    template = kept_apart(kept_together(pods.template, key, label), key, label, scope)
    return pods._replace(template=template, exclusive=(key,))


def _annotations(template: Json) -> Json:
    return (template.get("metadata") or {}).get("annotations") or {}


def read_train_job(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the pods of a TrainJob's runtime, with the job's own number of nodes and resources."""
    reference, trainer = spec["runtimeRef"], spec.get("trainer") or {}
    kind = reference.get("kind") or "ClusterTrainingRuntime"
    if (runtime := context.lookup(kind, reference["name"])) is None:
        raise NotCounted(f'its {kind} "{reference["name"]}" is not in the files')
    if spec.get("podTemplateOverrides") or spec.get("podSpecOverrides") or spec.get("runtimePatches"):
        raise NotCounted("it overrides the pod templates of its runtime, which plan cannot apply")
    policy, job_set = runtime["spec"].get("mlPolicy"), runtime["spec"]["template"]["spec"]
    mpi = (policy or {}).get("mpi")
    launcher_is_node = bool(mpi and mpi.get("runLauncherAsNode"))
    replicated = []
    for job in job_set["replicatedJobs"]:
        step = ((job["template"].get("metadata") or {}).get("labels") or {}).get(_TRAINER_STEP)
        template = job["template"]["spec"]["template"]
        count = count_in(job["template"]["spec"], "parallelism", 1)
        if step == "trainer" and policy is not None:
            count = count_in(policy, "numNodes", 1)
        # With MPI, the trainer step is the launcher, and the job's numNodes sizes the job named `node`.
        sized = step == "trainer" if mpi is None else job["name"] == "node"
        if sized and trainer.get("numNodes") is not None:
            count = count_in(trainer, "numNodes", 1)
            count = max(count - 1, 1) if launcher_is_node else count
        if step == "trainer" or (launcher_is_node and job["name"] == "node"):
            template = _with_resources(template, trainer.get("resourcesPerNode"))
        jobs = 1 if step in _SINGLE_JOB_STEPS else count_in(job, "replicas", 1)
        replicated.append(_ReplicatedJob(job, template, jobs, count))
    annotations = _annotations(runtime["spec"]["template"]) | (spec.get("annotations") or {})
    yield from _replicated_jobs(replicated, annotations, context)


def _with_resources(template: Json, resources: Json | None) -> Json:
    """Return the pod template with these resources, if any, laid over those of its container named `node`."""
    containers = [
        container | {"resources": overlaid(container.get("resources") or {}, resources, by_name=("claims",))}
        if resources and container["name"] == "node"
        else container
        for container in template["spec"]["containers"]
    ]
    return {**template, "spec": template["spec"] | {"containers": containers}}
