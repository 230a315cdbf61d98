"""Computes what a simulated machine's Node looks like at each stage of its boot."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from gpupool.api.fields import Json
from gpupool.api.labels import ARCH, HOSTNAME, INSTANCE_TYPE, OS, REGION, ZONE
from gpupool.api.values import format_time
from gpupool.sandbox.cloud import DISK_GIB, Machine, MachineType
from gpupool.sandbox.hardware import add_on_labels

UNREGISTERED = "karpenter.sh/unregistered"
UNREACHABLE = "node.kubernetes.io/unreachable"
_DEVICE_PLUGIN_TOLERATES = {
    "nvidia.com/gpu",
    "amd.com/gpu",
    "CriticalAddonsOnly",
    "node.kubernetes.io/unschedulable",
}


def condition(resource: Mapping[str, Any], kind: str) -> Json:
    """Return an object's condition of the type `kind`, or an empty dict if it has none."""
    conditions = resource.get("status", {}).get("conditions", ())
    return next((entry for entry in conditions if entry["type"] == kind), {})


def holds(resource: Mapping[str, Any], kind: str) -> bool:
    """Return True if the object's condition of the type `kind` is True."""
    return condition(resource, kind).get("status") == "True"


def taints(node: Mapping[str, Any]) -> list[Json]:
    return list(node["spec"].get("taints") or ())


def machine_labels(machine_type: MachineType, zone: str) -> dict[str, str]:
    return {
        INSTANCE_TYPE: machine_type.name,
        REGION: machine_type.region,
        ZONE: zone,
        ARCH: machine_type.arch,
        OS: "linux",
    }


def allocatable(machine_type: MachineType, disk_gib: int = DISK_GIB) -> dict[str, str]:
    """Return the resources for pods, without devices. The system keeps a little of each, as on real nodes."""
    memory_mib = machine_type.memory_gib * 1024
    return {
        "cpu": f"{machine_type.vcpus * 1000 - 70 - machine_type.vcpus * 5 // 2}m",
        "memory": f"{int(memory_mib * 0.96) - 1000}Mi",
        "ephemeral-storage": f"{disk_gib * 9 // 10 - 1}Gi",
        "pods": "110",
    }


def new_node(machine: Machine, name: str, version: str, now: datetime) -> Json:
    """Return a Node as its kubelet first registers it, not Ready and with no GPUs."""
    capacity = {"cpu": str(machine.type.vcpus), "memory": f"{int(machine.type.memory_gib * 1024 * 0.96)}Mi"}
    labels = {HOSTNAME: name, **machine_labels(machine.type, machine.zone)}
    labels |= {**add_on_labels(machine.type, machine.zone), **machine.labels}
    resources = {**allocatable(machine.type, machine.disk_gib), **machine.devices}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": machine.provider_id, "taints": [*machine.taints, *machine.startup_taints]},
        "status": {
            "capacity": resources | capacity | {"ephemeral-storage": f"{machine.disk_gib}Gi"},
            "allocatable": resources | dict(machine.boot.allocatable),
            "addresses": [
                {"type": "InternalIP", "address": machine.private_ip},
                {"type": "ExternalIP", "address": machine.public_ip},
            ],
            "nodeInfo": {"architecture": machine.type.arch, "kubeletVersion": f"{version}-simulated"},
            "conditions": [_ready("False", now)],
        },
    }


def status_change(machine: Machine, node: Json, now: datetime, plugin_started: bool = True) -> Json:
    """Return the strategic merge patch that brings the Node's status up to date. It may be empty."""
    boot = machine.boot
    change: Json = {}
    registered = all(taint["key"] != UNREGISTERED for taint in taints(node))
    ready = registered and reached(machine, boot.ready, now)
    wanted = str(ready) if machine.running else "Unknown"
    if condition(node, "Ready").get("status") != wanted:
        change["conditions"] = [_ready(wanted, now)]
    resource = boot.gpu_resource or machine.type.gpu_resource
    shown = node["status"].get("allocatable", {}).get(resource)
    admitted = boot.plugin_tolerates_everything or _admit_plugin(taints(node))
    plugin_runs = shown is not None or (plugin_started and admitted)
    if machine.running and ready and plugin_runs:
        gpus = machine.type.gpus if boot.gpus is None else boot.gpus
        units = gpus * boot.units_per_gpu if reached(machine, boot.gpus_appear, now) else 0
        if str(units) != (shown or "0"):
            return change | {"capacity": {resource: str(units)}, "allocatable": {resource: str(units)}}
    return change


def wanted_taints(machine: Machine, node: Json, now: datetime) -> list[Json]:
    """Return the taints that the Node should have now.

    Startup taints are lifted once the Node is Ready. A dead machine's Node is tainted, or pods would still
    land on it.
    """
    lifted = holds(node, "Ready") and reached(machine, machine.boot.startup_taints_lifted, now)
    gone = {taint["key"] for taint in machine.startup_taints} if lifted else set()
    kept = [taint for taint in taints(node) if taint["key"] not in gone]
    if not machine.running and all(taint["key"] != UNREACHABLE for taint in kept):
        kept.append({"key": UNREACHABLE, "effect": "NoSchedule"})
    return kept


def reached(machine: Machine, age: timedelta | None, now: datetime) -> bool:
    """Return True if the machine is at least `age` old. An age of None is never reached."""
    return age is not None and now >= machine.started + age


def next_step(machine: Machine, now: datetime) -> timedelta | None:
    """Return how long it is until the next stage of the machine's boot, or None if no stage is to come."""
    boot, age = machine.boot, now - machine.started
    steps = (boot.joins, boot.ready, boot.startup_taints_lifted, boot.gpus_appear)
    return min((step - age for step in steps if step is not None and step > age), default=None)


def _admit_plugin(node_taints: Iterable[Json]) -> bool:
    """Return True if the stock device plugin tolerates all these taints."""
    return all(
        taint["key"] in _DEVICE_PLUGIN_TOLERATES or taint["effect"] == "PreferNoSchedule"
        for taint in node_taints
    )


def _ready(status: str, now: datetime) -> Json:
    reason = {"True": "KubeletReady", "False": "KubeletNotReady", "Unknown": "NodeStatusUnknown"}[status]
    return {"type": "Ready", "status": status, "reason": reason, "lastTransitionTime": format_time(now)}
