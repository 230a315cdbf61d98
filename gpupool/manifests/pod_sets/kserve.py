"""Reads the pods of KServe's InferenceService."""

import json
from collections.abc import Iterator

from gpupool.api.fields import Json
from gpupool.errors import BadInput
from gpupool.manifests.pod_sets.base import Context, NotCounted, PodSet, count_in, overlaid

KSERVE_CONFIG = ("ConfigMap", "inferenceservice-config")  # A cluster has one, in KServe's own namespace.
# What KServe's manifests and its Helm chart put in that ConfigMap.
_KSERVE_RESOURCES = {"cpuRequest": "1", "memoryRequest": "2Gi"}
_NAMED_LISTS = ("containers", "volumes", "resourceClaims")  # KServe merges their items by name.


def read_inference_service(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield each component at its minimum size, with one pod if it scales to zero, and each canary."""
    components = [
        (role, spec[role], max(count_in(spec[role], "minReplicas", 1), 1))
        for role in ("predictor", "transformer", "explainer")
        if spec.get(role)
    ]
    for canary in spec.get("canary") or ():
        stable, own = spec["predictor"], canary["predictor"]
        share = -(-count_in(stable, "minReplicas", 1) * count_in(canary, "trafficPercent", 0) // 100)
        components.append((own["name"], overlaid(stable, own), count_in(own, "minReplicas", share)))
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
    pod = overlaid(runtime, component | {"containers": containers or [{}]}, by_name=_NAMED_LISTS)
    labels, annotations = (
        (runtime.get(key) or {}) | (context.metadata.get(key) or {}) | (component.get(key) or {})
        for key in ("labels", "annotations")
    )
    if accelerator := annotations.get("serving.kserve.io/gke-accelerator"):
        pod = overlaid(pod, {"nodeSelector": {"cloud.google.com/gke-accelerator": accelerator}})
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
    return container | {"resources": overlaid(defaults, container.get("resources") or {})}
