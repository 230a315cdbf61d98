"""Reads the pods of a Volcano Job."""

from collections.abc import Iterator
from functools import partial

from gpupool.api.fields import Json
from gpupool.manifests.pod_sets.base import Context, PodSet, count_in


def read_volcano_job(spec: Json, context: Context) -> Iterator[PodSet]:
    inherited = {key: spec[key] for key in ("priorityClassName",) if key in spec}
    shared = list(_volcano_volumes(spec.get("volumes") or []))
    for index, task in enumerate(spec["tasks"]):
        volumes = [*(task["template"]["spec"].get("volumes") or ()), *shared]
        template = {**task["template"], "spec": inherited | task["template"]["spec"] | {"volumes": volumes}}
        name = task_name(task, index)
        yield PodSet(name, template, count_in(task, "replicas", 0), partial(_task_labels, task))


def task_name(task: Json, position: int) -> str:
    """Return a task's name, with the default that Volcano's webhook gives it."""
    return str(task.get("name") or f"default{position}")


def _task_labels(task: Json, index: int) -> dict[str, str]:
    """Return the labels that identify one pod of a task."""
    found = {"volcano.sh/task-index": str(index)}
    if policy := task.get("partitionPolicy"):
        size = count_in(policy, "partitionSize", 0)
        found["volcano.sh/partition-id"] = str(index // size if size else 0)
    return found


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
