"""Reads the pods of a Volcano Job."""

from collections.abc import Iterator

from gpupool.api.fields import Json
from gpupool.manifests.pod_sets.base import Context, PodSet, count_in, numbered


def read_volcano_job(spec: Json, context: Context) -> Iterator[PodSet]:
    inherited = {key: spec[key] for key in ("priorityClassName",) if key in spec}
    shared = list(_volcano_volumes(spec.get("volumes") or []))
    for index, task in enumerate(spec["tasks"]):
        volumes = [*(task["template"]["spec"].get("volumes") or ()), *shared]
        template = {**task["template"], "spec": inherited | task["template"]["spec"] | {"volumes": volumes}}
        name = task.get("name") or f"default{index}"
        yield PodSet(name, template, count_in(task, "replicas", 0), numbered("volcano.sh/task-index"))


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
