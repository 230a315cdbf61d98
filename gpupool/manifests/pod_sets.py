"""Knows, for each kind of workload, where its pod templates are and how many pods of each run at once."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpupool.api.fields import Json
from gpupool.errors import BadInput
from gpupool.manifests.exclusive import kept_apart, kept_together, places_itself
from gpupool.manifests.pod_labels import COMPLETION_INDEX, JOB_SET, LWS, of_job, of_stateful_pod

KSERVE_CONFIG = ("ConfigMap", "inferenceservice-config")  # A cluster has one, in KServe's own namespace.
# What KServe's manifests and its Helm chart put in that ConfigMap.
_KSERVE_RESOURCES = {"cpuRequest": "1", "memoryRequest": "2Gi"}
_JOB_SET_EXCLUSIVE = f"alpha.{JOB_SET}exclusive-topology"
_JOB_SET_NODE_SELECTOR = f"alpha.{JOB_SET}node-selector"
_TRAINER_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_NAMED_LISTS = ("containers", "volumes", "resourceClaims")  # KServe merges their items by name.
# The containers that KubeRay adds to a head.
_RAY_AUTOSCALER = {"requests": {"cpu": "500m", "memory": "512Mi"}}
_RAY_SUBMITTER = {"requests": {"cpu": "500m", "memory": "200Mi"}}


class PodSet(NamedTuple):
    """The pods that a workload makes from one template."""

    role: str  # Such as "worker". It is empty for a kind that has only one template.
    template: Json
    replicas: int
    labels_of: Callable[[int], dict[str, str]] | None = None  # Gives the labels of one replica, by its index.
    exclusive: tuple[str, ...] = ()  # The topology keys by which groups of the pods get domains of their own.
    blocker: str | None = None  # Why no new node can run the pods.


class NotCounted(Exception):
    """The object's pods cannot be worked out from the files. The message says why."""


Lookup = Callable[[str, str], Json | None]  # Finds another object in the files by its kind and name.


class Context(NamedTuple):
    """What a workload's pods depend on besides its spec."""

    namespace: str
    name: str
    metadata: Json
    lookup: Lookup


Reader = Callable[[Json, Context], Iterator[PodSet]]  # Takes the object's spec.


def _replicated(spec: Json, context: Context) -> Iterator[PodSet]:
    yield PodSet("", spec["template"], count_in(spec, "replicas", 1))


def _stateful_set(spec: Json, context: Context) -> Iterator[PodSet]:
    start = count_in(spec.get("ordinals") or {}, "start", 0)
    for pods in _replicated(spec, context):
        yield pods._replace(labels_of=lambda index: of_stateful_pod(context.name, start + index))


def _numbered(label: str, start: int = 0) -> Callable[[int], dict[str, str]]:
    """Return a function that gives each replica its number as this label."""
    return lambda index: {label: str(start + index)}


def _parallelism(job_spec: Json) -> int:
    parallelism = count_in(job_spec, "parallelism", 1)
    return min(parallelism, count_in(job_spec, "completions", parallelism))


def _job(spec: Json, context: Context) -> Iterator[PodSet]:
    indexed = spec.get("completionMode") == "Indexed"
    yield PodSet("", spec["template"], _parallelism(spec), _numbered(COMPLETION_INDEX) if indexed else None)


def _cron_job(spec: Json, context: Context) -> Iterator[PodSet]:
    return _job(spec["jobTemplate"]["spec"], context)


class _ReplicatedJob(NamedTuple):
    """One entry of a JobSet's `replicatedJobs`, with its pod template and its size."""

    entry: Json
    template: Json
    jobs: int
    pods_per_job: int


def _job_set(spec: Json, context: Context) -> Iterator[PodSet]:
    replicated = (
        _ReplicatedJob(entry, job["template"], count_in(entry, "replicas", 1), _parallelism(job))
        for entry in spec["replicatedJobs"]
        for job in (entry["template"]["spec"],)
    )
    return _replicated_jobs(replicated, context.metadata.get("annotations") or {}, context)


def _replicated_jobs(
    replicated: Iterable[_ReplicatedJob], annotations: Json, context: Context
) -> Iterator[PodSet]:
    """Yield the pods of each replicated job of a JobSet that has these annotations."""
    earlier = Counter[str]()  # The Jobs so far, by their group.
    for job in replicated:
        group = job.entry.get("groupName") or "default"
        starts = {"job-index": 0, "job-global-index": earlier.total(), "job-group-index": earlier[group]}
        earlier[group] += job.jobs
        labels_of = partial(_job_set_labels, job, starts, context)
        pods = PodSet(job.entry["name"], job.template, job.jobs * job.pods_per_job, labels_of)
        yield _exclusive_jobs(pods, annotations | _annotations(job.entry["template"]))


def _job_set_labels(
    job: _ReplicatedJob, starts: Mapping[str, int], context: Context, index: int
) -> dict[str, str]:
    """Return the labels of one pod of a replicated job. `starts` has each index of the first of its Jobs."""
    job_index, pod_index = divmod(index, job.pods_per_job)
    name = f"{context.name}-{job.entry['name']}-{job_index}"
    key = f"JobSet/{context.namespace}/{name}"
    found = {JOB_SET + label: str(start + job_index) for label, start in starts.items()}
    if job.entry["template"]["spec"].get("completionMode") != "NonIndexed":  # JobSet's default is Indexed.
        found[COMPLETION_INDEX] = str(pod_index)
    return found | of_job(name, key) | {f"{JOB_SET}job-key": key}


def _exclusive_jobs(pods: PodSet, annotations: Json) -> PodSet:
    """Return the pods with what gives each Job a domain of its own, if the annotations ask for that."""
    if not (key := annotations.get(_JOB_SET_EXCLUSIVE)):
        return pods
    if _JOB_SET_NODE_SELECTOR in annotations:
        return pods._replace(
            blocker=f"with {_JOB_SET_NODE_SELECTOR}, it runs only on nodes that were labelled for its Job"
        )
    # A Job keeps out the Jobs of every namespace, but only those of its own priority.
    label, scope = f"{JOB_SET}job-key", {"namespaceSelector": {}, "matchLabelKeys": [f"{JOB_SET}priority"]}
    template = kept_apart(kept_together(pods.template, key, label), key, label, scope)
    return pods._replace(template=template, exclusive=(key,))


def _annotations(template: Json) -> Json:
    return (template.get("metadata") or {}).get("annotations") or {}


def _leader_worker_set(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the leaders and the workers. A group's size includes its leader."""
    groups, group = count_in(spec, "replicas", 1), spec["leaderWorkerTemplate"]
    workers, policy = max(count_in(group, "size", 1) - 1, 0), group.get("subGroupPolicy") or {}
    subgroup_size, annotations = (
        count_in(policy, "subGroupSize", 0),
        context.metadata.get("annotations") or {},
    )
    leader = group.get("leaderTemplate") or group["workerTemplate"]
    leader_in_subgroup = policy.get("type") != "LeaderExcluded"

    def labels_of(group_index: int, worker_index: int) -> dict[str, str]:
        name = f"{context.name}-{group_index}"
        found = of_stateful_pod(*((name, worker_index) if worker_index else (context.name, group_index)))
        found[f"{LWS}group-index"], found[f"{LWS}worker-index"] = str(group_index), str(worker_index)
        found[f"{LWS}group-key"] = f"{context.namespace}/{name}"
        if subgroup_size and (worker_index or leader_in_subgroup):
            # If the workers alone fill the subgroups, the leader is an extra member of the first.
            extra = subgroup_size > 1 and workers % subgroup_size == 0
            subgroup = max(worker_index - extra, 0) // subgroup_size
            found[f"{LWS}subgroup-index"] = str(subgroup)
            found[f"{LWS}subgroup-key"] = f"{context.namespace}/{name}/{subgroup}"
        return found

    def exclusive(pods: PodSet, *, in_subgroups: bool) -> PodSet:
        """Add the affinities of the annotations. LeaderWorkerSet adds none to a pod that has its own."""
        template, keys = pods.template, []
        if key := annotations.get(f"{LWS}exclusive-topology"):
            template = kept_together(template, key, f"{LWS}group-key")
            if not places_itself(leader, key):
                template = kept_apart(template, key, f"{LWS}group-key")
            keys.append(key)
        key = annotations.get(f"{LWS}subgroup-exclusive-topology")
        if key and subgroup_size and in_subgroups and not places_itself(pods.template, key):
            template = kept_apart(
                kept_together(template, key, f"{LWS}subgroup-key"), key, f"{LWS}subgroup-key"
            )
            keys.append(key)
        return pods._replace(template=template, exclusive=tuple(keys))

    def of_worker(index: int) -> dict[str, str]:
        return labels_of(index // workers, index % workers + 1)

    leaders = PodSet("leader", leader, groups, partial(labels_of, worker_index=0))
    yield exclusive(leaders, in_subgroups=leader_in_subgroup)
    yield exclusive(PodSet("worker", group["workerTemplate"], groups * workers, of_worker), in_subgroups=True)


def _ray_cluster(spec: Json, context: Context, *sidecars: Json) -> Iterator[PodSet]:
    """Yield the head, and each worker group at its first size. `sidecars` are more resources of the head."""
    if spec.get("enableInTreeAutoscaling"):
        sidecars += ((spec.get("autoscalerOptions") or {}).get("resources") or _RAY_AUTOSCALER,)
    head = spec["headGroupSpec"]["template"]
    containers = [*head["spec"]["containers"], *({"resources": resources} for resources in sidecars)]
    yield PodSet("head", _overlaid(head, {"spec": {"containers": containers}}), 1)
    for group in spec.get("workerGroupSpecs") or ():
        wanted = max(count_in(group, "replicas", 0), count_in(group, "minReplicas", 0))
        replicas = 0 if group.get("suspend") else min(wanted, count_in(group, "maxReplicas", wanted))
        yield PodSet(group["groupName"], group["template"], replicas * count_in(group, "numOfHosts", 1))


def _ray_job(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the pods of the job's own cluster, unless it selects an existing one, and its submitter."""
    mode = spec.get("submissionMode") or "K8sJobMode"
    if not spec.get("clusterSelector"):
        sidecars = [_RAY_SUBMITTER] if mode == "SidecarMode" else []
        yield from _ray_cluster(spec["rayClusterSpec"], context, *sidecars)
    if mode == "K8sJobMode" and (submitter := spec.get("submitterPodTemplate")):
        yield PodSet("submitter", submitter, 1)


def _ray_cron_job(spec: Json, context: Context) -> Iterator[PodSet]:
    return _ray_job(spec["jobTemplate"], context)


def _ray_service(spec: Json, context: Context) -> Iterator[PodSet]:
    return _ray_cluster(spec["rayClusterConfig"], context)


def _volcano_job(spec: Json, context: Context) -> Iterator[PodSet]:
    inherited = {key: spec[key] for key in ("priorityClassName",) if key in spec}
    shared = list(_volcano_volumes(spec.get("volumes") or []))
    for index, task in enumerate(spec["tasks"]):
        volumes = [*(task["template"]["spec"].get("volumes") or ()), *shared]
        template = {**task["template"], "spec": inherited | task["template"]["spec"] | {"volumes": volumes}}
        name = task.get("name") or f"default{index}"
        yield PodSet(name, template, count_in(task, "replicas", 0), _numbered("volcano.sh/task-index"))


def _volcano_volumes(volumes: list[Json]) -> Iterator[Json]:
    """Yield a Volcano Job's volumes as those of a pod.

    Volcano creates one claim from a `volumeClaim` for the whole job. A claim for each pod allows the same
    zones, and a job is planned in one zone.
    """
    for index, volume in enumerate(volumes):
        if name := volume.get("volumeClaimName"):
            yield {"persistentVolumeClaim": {"claimName": name}}
        elif claim := volume.get("volumeClaim"):
            yield {"name": f"volcano-{index}", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}


def _kubeflow_job(field: str, default_workers: int = 1) -> Reader:
    """Return a reader for a job of Kubeflow's Training Operator, which lists its roles in this field."""

    def read(spec: Json, context: Context) -> Iterator[PodSet]:
        for role, replica in spec[field].items():
            worker = role.lower() == "worker"
            replicas = count_in(replica, "replicas", default_workers if worker else 1)
            # An MPIJob's launcher has an index only if it is also a worker, and then it has the first.
            launcher_works = bool(spec.get("runLauncherAsWorker"))
            numbered = _numbered("training.kubeflow.org/replica-index", int(worker and launcher_works))
            has_index = role.lower() != "launcher" or launcher_works
            yield PodSet(role.lower(), replica["template"], replicas, numbered if has_index else None)

    return read


def _train_job(spec: Json, context: Context) -> Iterator[PodSet]:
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
        jobs = 1 if step == "trainer" else count_in(job, "replicas", 1)
        replicated.append(_ReplicatedJob(job, template, jobs, count))
    annotations = _annotations(runtime["spec"]["template"]) | (spec.get("annotations") or {})
    yield from _replicated_jobs(replicated, annotations, context)


def _with_resources(template: Json, resources: Json | None) -> Json:
    """Return the pod template with these resources, if any, on its container named `node`."""
    containers = [
        container | {"resources": resources} if resources and container["name"] == "node" else container
        for container in template["spec"]["containers"]
    ]
    return {**template, "spec": template["spec"] | {"containers": containers}}


def _inference_service(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield each component at its minimum size, with one pod if it scales to zero, and each canary."""
    components = [
        (role, spec[role], max(count_in(spec[role], "minReplicas", 1), 1))
        for role in ("predictor", "transformer", "explainer")
        if spec.get(role)
    ]
    for canary in spec.get("canary") or ():
        stable, own = spec["predictor"], canary["predictor"]
        share = -(-count_in(stable, "minReplicas", 1) * count_in(canary, "trafficPercent", 0) // 100)
        components.append((own["name"], _overlaid(stable, own), count_in(own, "minReplicas", share)))
    for role, component, replicas in components:
        if component.get("workerSpec"):
            raise NotCounted("its workerSpec makes pods whose size depends on the serving runtime")
        yield PodSet(role, _serving_template(component, context), replicas)


def _serving_template(component: Json, context: Context) -> Json:
    """Return the pod template of an InferenceService's component, laid over that of its ServingRuntime.

    A component holds the fields of a pod's spec itself. Its model is a container under a key of its own.
    """
    model = component.get("model") or next(
        (value for value in component.values() if isinstance(value, dict) and "resources" in value), None
    )
    name = (model or {}).get("runtime") or ""
    found = context.lookup("ServingRuntime", name) or context.lookup("ClusterServingRuntime", name)
    runtime = found["spec"] if found else {}
    containers = list(component.get("containers") or ())
    # KServe's default resources go only to a container that no ServingRuntime describes.
    if model:
        own = _with_default_resources(model, context) if component.get("art") else model
        containers.append(own | {"name": "kserve-container"})
    elif containers:
        containers[0] = _with_default_resources(containers[0], context)
    pod = _overlaid(runtime, component | {"containers": containers or [{}]}, by_name=_NAMED_LISTS)
    labels, annotations = (
        (runtime.get(key) or {}) | (context.metadata.get(key) or {}) | (component.get(key) or {})
        for key in ("labels", "annotations")
    )
    if accelerator := annotations.get("serving.kserve.io/gke-accelerator"):
        pod = _overlaid(pod, {"nodeSelector": {"cloud.google.com/gke-accelerator": accelerator}})
    labels["serving.kserve.io/inferenceservice"] = context.metadata.get("name", "")
    return {"metadata": {"labels": labels}, "spec": pod}


def _with_default_resources(container: Json, context: Context) -> Json:
    """Return the container with KServe's default for each CPU or memory request or limit that it lacks."""
    stated: Json = _KSERVE_RESOURCES
    if (config := context.lookup(*KSERVE_CONFIG)) is not None:
        try:
            stated = dict(
                json.loads((config.get("data") or {}).get("inferenceService", "{}")).get("resource") or {}
            )
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise BadInput(
                f'data.inferenceService of the ConfigMap "{KSERVE_CONFIG[1]}" must be a JSON object'
            ) from error
    defaults = {
        part: {name: amount for name in ("cpu", "memory") if (amount := stated.get(name + suffix))}
        for part, suffix in (("requests", "Request"), ("limits", "Limit"))
    }
    return container | {"resources": _overlaid(defaults, container.get("resources") or {})}


def _overlaid(base: Json, over: Json, by_name: Collection[str] = ()) -> Json:
    """Return `base` with the fields of `over`. Maps are merged, and so are the lists in `by_name`."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _overlaid(base[key], value)
        elif key in by_name and value is not None and base.get(key):
            old, new = (
                {item.get("name") or f"{side}[{index}]": item for index, item in enumerate(items)}
                for side, items in (("base", base[key]), ("over", value))
            )
            result[key] = list(_overlaid(old, new).values())
        elif value is not None:
            result[key] = value
    return result


def _provisioning_request(spec: Json, context: Context) -> Iterator[PodSet]:
    for pods in spec["podSets"]:
        name = pods["podTemplateRef"]["name"]
        if (found := context.lookup("PodTemplate", name)) is None:
            raise NotCounted(f'its PodTemplate "{name}" is not in the files')
        yield PodSet(name, found["template"], count_in(pods, "count", 1))


def count_in(spec: Json, field: str, default: int) -> int:
    """Return a spec's count field, or the default if it is unset. Raises BadInput unless it is 0 or more."""
    if (count := spec.get(field)) is None:
        return default
    if type(count) is not int or count < 0:
        raise BadInput(f"{field} must be a whole number, 0 or more, without quotes")
    return count


READERS: Mapping[tuple[str, str], Reader] = {  # By API group and kind.
    ("", "ReplicationController"): _replicated,
    ("apps", "Deployment"): _replicated,
    ("apps", "ReplicaSet"): _replicated,
    ("apps", "StatefulSet"): _stateful_set,
    ("batch", "Job"): _job,
    ("batch", "CronJob"): _cron_job,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("ray.io", "RayCluster"): _ray_cluster,
    ("ray.io", "RayJob"): _ray_job,
    ("ray.io", "RayCronJob"): _ray_cron_job,
    ("ray.io", "RayService"): _ray_service,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("kubeflow.org", "PyTorchJob"): _kubeflow_job("pytorchReplicaSpecs"),
    ("kubeflow.org", "TFJob"): _kubeflow_job("tfReplicaSpecs"),
    ("kubeflow.org", "MPIJob"): _kubeflow_job("mpiReplicaSpecs", default_workers=0),
    ("kubeflow.org", "XGBoostJob"): _kubeflow_job("xgbReplicaSpecs"),
    ("kubeflow.org", "PaddleJob"): _kubeflow_job("paddleReplicaSpecs"),
    ("kubeflow.org", "JAXJob"): _kubeflow_job("jaxReplicaSpecs"),
    ("trainer.kubeflow.org", "TrainJob"): _train_job,
    ("serving.kserve.io", "InferenceService"): _inference_service,
    ("autoscaling.x-k8s.io", "ProvisioningRequest"): _provisioning_request,
}
