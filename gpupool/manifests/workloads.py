"""Expands Deployments, Jobs and other workloads into the pods that they would create."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpupool.api.fields import Json
from gpupool.api.gpu_resources import is_gpu, wants_gpu
from gpupool.api.pod import Pod
from gpupool.errors import BadInput
from gpupool.manifests.gangs import in_gangs, in_known_gangs
from gpupool.manifests.load import Manifest
from gpupool.manifests.pod_groups import read_pod_groups
from gpupool.manifests.pod_labels import controller_labels
from gpupool.manifests.pod_sets.base import Context, Lookup, NotCounted, PodSet
from gpupool.manifests.pod_sets.kserve import KSERVE_CONFIG
from gpupool.manifests.pod_sets.readers import READERS
from gpupool.scheduling.jobs import JobObjects
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.selectors import required
from gpupool.scheduling.volumes import PersistentVolumeClaim

MAX_PODS = 100_000
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_VOLCANO_ENDS = ("Completed", "Failed", "Aborted", "Terminated")
_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_KSERVE_STOP = "serving.kserve.io/stop"
# These mention GPU requests, but make no pod that a node would be bought for.
_NOT_WORKLOADS = ("DaemonSet", "ControllerRevision", "NodeClaim", "CustomResourceDefinition")

ClaimTemplates = Mapping[tuple[str, str], PersistentVolumeClaim]  # By what goes around the pod's name.


class Expansion(NamedTuple):
    """The GPU pods of some manifests."""

    pods: list[Pod]
    left_out: list[tuple[str, str]]  # Each object whose GPU pods are not among them, and why.
    volume_claims: dict[str, PersistentVolumeClaim]  # Those that would be made for the pods, by key.
    job_objects: JobObjects
    gpuless_members: list[Pod]  # They request no GPU, but count towards the minimums of their PodGroups.


def expand(manifests: Sequence[Manifest], resources: Collection[str]) -> Expansion:
    """Return the GPU pods that the manifests would create, and the objects whose pods cannot be told.

    Replica `i` of workload `w` is named `w-i`, or `w-role-i`. An object whose owner is also among the
    workloads is skipped, so that no pod is counted twice. `resources` are further names of GPU resources.
    """
    priorities, found = _priorities(manifests), Expansion([], [], {}, read_pod_groups(manifests), [])
    by_name = {_key(manifest.namespace, manifest.kind, manifest.name): manifest for manifest in manifests}
    workloads = {key for key, manifest in by_name.items() if _is_workload(manifest)}
    referenced = set()

    def lookup(namespace: str, kind: str, name: str) -> Json | None:
        referenced.add(key := _key(namespace, kind, name))
        return by_name[key].body if key in by_name else None

    def is_owned(manifest: Manifest) -> bool:
        owners = manifest.read(lambda body: [_key(manifest.namespace, *owner) for owner in _owners(body)])
        return not workloads.isdisjoint(owners)

    for manifest in (manifest for manifest in manifests if _is_workload(manifest) and not is_owned(manifest)):
        try:
            counts = manifest.read(
                partial(_pod_counts, manifest, priorities, partial(lookup, manifest.namespace))
            )
        except NotCounted as error:
            found.left_out.append((_describe(manifest), str(error)))
            continue
        for pod, pod_set, templates in counts:
            if pod.finished or pod.daemon or pod.deleting:
                continue
            if wants_gpu(pod.needs, resources) or pod.needs.uses_dra:
                copies = _replicas(manifest, pod, pod_set, MAX_PODS - len(found.pods))
                for replica in manifest.read(partial(in_gangs, manifest, copies)):
                    found.pods.append(_with_own_claims(replica, pod.name, templates, found.volume_claims))
            else:
                (member,) = manifest.read(partial(in_gangs, manifest, [pod]))
                if member.gang and found.job_objects.group_of(member.gang):
                    if len(found.gpuless_members) + pod_set.replicas > MAX_PODS:
                        raise _too_many(manifest, "pods without GPUs in PodGroups")
                    found.gpuless_members.extend([member] * pod_set.replicas)
    for manifest in manifests:
        used = _key(manifest.namespace, manifest.kind, manifest.name) in referenced
        other = not (used or _is_workload(manifest) or manifest.kind in _NOT_WORKLOADS)
        if other and _requests_gpus(manifest.body, resources) and not is_owned(manifest):
            found.left_out.append((_describe(manifest), "it requests GPUs, but plan cannot tell its pods"))
    return found._replace(pods=in_known_gangs(found.pods, found.job_objects))


def _is_workload(manifest: Manifest) -> bool:
    return (manifest.group, manifest.kind) == ("", "Pod") or (manifest.group, manifest.kind) in READERS


def _key(namespace: str, kind: str, name: str) -> tuple[str, str, str]:
    cluster_wide = kind.startswith("Cluster") or (kind, name) == KSERVE_CONFIG
    return "" if cluster_wide else namespace, kind, name


def _describe(manifest: Manifest) -> str:
    return f"{manifest.kind} {manifest.namespace}/{manifest.name}"


def _priorities(manifests: Sequence[Manifest]) -> dict[str, int]:
    """Return the value of each PriorityClass by its name, and that of the global default under ""."""
    priorities = dict(_SYSTEM_PRIORITIES)
    for manifest in manifests:
        if manifest.kind == "PriorityClass":
            priorities[manifest.name] = manifest.read(lambda body: int(body["value"]))
            if manifest.body.get("globalDefault"):
                priorities[""] = priorities[manifest.name]
    return priorities


def _replicas(manifest: Manifest, pod: Pod, pods: PodSet, room: int) -> list[Pod]:
    """Return the numbered copies of a pod. Raises BadInput if there would be more than `room` of them."""
    if pods.replicas > room:
        raise _too_many(manifest, "GPU pods")
    if manifest.kind == "Pod":
        return [pod]
    if pods.labels_of is None:
        return [replace(pod, name=f"{pod.name}-{index}") for index in range(pods.replicas)]
    return manifest.read(lambda _: list(_labelled_replicas(pod, pods)))


def _too_many(manifest: Manifest, what: str) -> BadInput:
    subject = f'{manifest.source}: {manifest.kind} "{manifest.name}"'
    return BadInput(f"{subject} makes more than {MAX_PODS:,} {what} in all")


def _labelled_replicas(pod: Pod, pods: PodSet) -> Iterator[Pod]:
    """Yield the numbered copies of a pod, each with its own labels.

    Copies share their requirements, and so are planned as one shape, unless they differ in a label that their
    own `matchLabelKeys` or `mismatchLabelKeys` name.
    """
    assert pods.labels_of
    spec = pods.template["spec"]
    keys = [] if pod.needs.blocker else _label_keys(spec)
    by_values = {tuple(map(pod.labels.get, keys)): pod.needs}
    for index in range(pods.replicas):
        own = pod.labels | pods.labels_of(index)
        if (values := tuple(map(own.get, keys))) not in by_values:
            by_values[values] = PodRequirements.from_json(spec, pod.namespace, own)
        yield replace(pod, name=f"{pod.name}-{index}", labels=own, needs=by_values[values])


def _label_keys(spec: Json) -> list[str]:
    """Return the keys of the pod's own labels whose values become part of its selectors."""
    spreads = spec.get("topologySpreadConstraints") or ()
    return [
        key
        for rule in (*required(spec, "podAffinity"), *required(spec, "podAntiAffinity"), *spreads)
        for field in ("matchLabelKeys", "mismatchLabelKeys")
        for key in rule.get(field) or ()
    ]


def _requests_gpus(body: Json, resources: Collection[str]) -> bool:
    """Return True if any `resources` field of an object, however deep, has a GPU request or limit."""
    stack: list[tuple[str, object]] = [("", body.get("spec")), ("", body.get("template"))]
    while stack:
        field, value = stack.pop()
        if isinstance(value, list):
            stack += ((field, item) for item in value)
        elif isinstance(value, dict):
            parts = map(value.get, ("requests", "limits")) if field.lower().startswith("resource") else ()
            amounts = (item for part in parts if isinstance(part, dict) for item in part.items())
            if any(
                (is_gpu(str(name)) or name in resources) and str(amount) != "0" for name, amount in amounts
            ):
                return True
            stack += ((str(key), item) for key, item in value.items())
    return False


def _owners(body: Json) -> Iterator[tuple[str, str]]:
    """Yield the kind and name of each owner of an object, and of the Deployment behind a ReplicaSet."""
    for owner in body["metadata"].get("ownerReferences") or ():
        yield str(owner["kind"]), str(owner["name"])
        if owner["kind"] == "ReplicaSet":
            yield "Deployment", owner["name"].rpartition("-")[0]


def _pod_counts(
    manifest: Manifest, priorities: Mapping[str, int], lookup: Lookup, body: Json
) -> list[tuple[Pod, PodSet, ClaimTemplates]]:
    """Return each of a workload's pods, the set of it that runs at once, and the claims that each gets."""
    if not manifest.name:
        raise BadInput("metadata.name is missing")
    if manifest.kind == "Pod":
        alone = PodSet("", body, 1)
        return [(_pod(manifest, priorities, alone), alone, _claim_templates(body, {}))]
    context = Context(manifest.namespace, manifest.name, body["metadata"], lookup)
    pod_sets = READERS[manifest.group, manifest.kind](body["spec"], context)
    runs = not _is_stopped(body)
    return [
        (
            _pod(manifest, priorities, pods),
            pods._replace(replicas=pods.replicas * runs),
            _claim_templates(pods.template, body["spec"]),
        )
        for pods in pod_sets
    ]


def _claim_templates(template: Json, workload: Json) -> ClaimTemplates:
    """Return the templates of a pod's generic ephemeral volumes and of its StatefulSet's volumes."""
    found = {
        ("", f"-{volume['name']}"): volume["ephemeral"]["volumeClaimTemplate"]
        for volume in template["spec"].get("volumes") or ()
        if "ephemeral" in volume
    }
    found |= {(f"{raw['metadata']['name']}-", ""): raw for raw in workload.get("volumeClaimTemplates") or ()}
    return {
        affixes: PersistentVolumeClaim.from_json({"metadata": {"name": ""}, "spec": raw["spec"]})
        for affixes, raw in found.items()
    }


def _with_own_claims(
    pod: Pod, template_name: str, templates: ClaimTemplates, made: dict[str, PersistentVolumeClaim]
) -> Pod:
    """Return the replica with a claim of its own for each template, and add those claims to `made`."""
    names = list(pod.volume_claims)
    for (prefix, suffix), claim in templates.items():
        names = [name for name in names if name != prefix + template_name + suffix]
        names.append(prefix + pod.name + suffix)
        key = f"{pod.namespace}/{names[-1]}"
        made[key] = claim._replace(key=key)
    return replace(pod, volume_claims=tuple(names)) if templates else pod


def _is_stopped(body: Json) -> bool:
    """Return True if a workload has ended or is suspended. One that Kueue has suspended waits to run."""
    spec, status = body["spec"], body.get("status") or {}
    state = status.get("state")  # Volcano's Job has a phase in place of conditions.
    ended = (isinstance(state, dict) and state.get("phase") in _VOLCANO_ENDS) or any(
        condition.get("type") in ("Complete", "Completed", "Succeeded", "Failed")
        and condition["status"] == "True"
        for condition in status.get("conditions") or ()
    )
    # A RayJob has no conditions, and its cluster outlives it unless it is told otherwise.
    if spec.get("shutdownAfterJobFinishes") and status.get("jobDeploymentStatus") in ("Complete", "Failed"):
        return True
    stopped = str((body["metadata"].get("annotations") or {}).get(_KSERVE_STOP)).lower() == "true"
    suspended = spec.get("suspend") or (spec.get("runPolicy") or {}).get("suspend")
    queued = _KUEUE_QUEUE in (body["metadata"].get("labels") or {})
    return ended or stopped or bool(suspended and not queued)


def _pod(manifest: Manifest, priorities: Mapping[str, int], pods: PodSet) -> Pod:
    spec, name = pods.template["spec"], "-".join(filter(None, (manifest.name, pods.role)))
    if not spec["containers"]:
        raise KeyError("containers")
    metadata = {**(pods.template.get("metadata") or {}), "name": name, "namespace": manifest.namespace}
    priority = int(spec.get("priority") or 0) or priorities.get(spec.get("priorityClassName") or "", 0)
    metadata["labels"] = controller_labels(manifest, pods.role, priority) | (metadata.get("labels") or {})
    pod = Pod.from_json({**pods.template, "metadata": metadata})
    blocker = pods.blocker or _why_not_exclusive(pods.exclusive, pod.needs)
    return replace(pod, priority=priority, needs=pod.needs.with_blocker(blocker) if blocker else pod.needs)


def _why_not_exclusive(keys: Sequence[str], needs: PodRequirements) -> str | None:
    """Return why the planner cannot give pods a domain of their own by these topology keys, or None."""
    checked = {term.key for term in needs.affinity}
    if key := next((key for key in keys if key not in checked), None):
        return f"its exclusive topology is by {key:.100}, and gpupool cannot choose that label of a new node"
    return None
