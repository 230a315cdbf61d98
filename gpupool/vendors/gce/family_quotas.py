"""Reads the quotas of the H100 and newer GPUs, which Cloud Quotas reports and Compute Engine does not."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from gpupool.api.claim import CapacityType
from gpupool.api.discovery import CloudQuota, QuotaUnit
from gpupool.api.fields import Json
from gpupool.vendors.errors import VendorError
from gpupool.vendors.gce import api
from gpupool.vendors.gce.instances import last_part

_TYPES_BY_FAMILY = {
    "NVIDIA_H100": ("a3-highgpu-*", "a3-edgegpu-*"),
    "NVIDIA_H100_MEGA": ("a3-megagpu-*",),
    "NVIDIA_H200": ("a3-ultragpu-*",),
    "NVIDIA_B200": ("a4-highgpu-*",),
    "NVIDIA_GB200": ("a4x-highgpu-*",),
    "NVIDIA_GB300": ("a4x-maxgpu-*",),
    # The smaller G4 types have a part of a GPU, and what that takes of the quota is not known.
    "NVIDIA_RTX_PRO_6000": tuple(f"g4-standard-{vcpus}" for vcpus in (48, 96, 192, 384)),
}
_STANDARD = "GPUS_PER_GPU_FAMILY"
_HOLDING_GPUS = ("PROVISIONING", "STAGING", "RUNNING")


async def family_quotas(compute: api.Compute, region: str, reservations: Sequence[Json]) -> list[CloudQuota]:
    """Return each family's standard and preemptible quota. Cloud Quotas gives no use, so it is counted."""
    found, standard = [], await _limits(compute, _STANDARD, region)
    for family, globs in _TYPES_BY_FAMILY.items():
        if 0 <= (limit := standard.get(family, -1)) < 2**31:
            found.append(_unused(f"{_STANDARD}:{family}", limit, globs, CapacityType.ON_DEMAND))
        metric = f"PREEMPTIBLE_{family}_GPUS"
        # Where none has been granted, spot VMs may use the standard quota, so 0 is no limit.
        if 0 < (limit := (await _limits(compute, metric, region)).get(None, 0)) < 2**31:
            found.append(_unused(metric, limit, globs, CapacityType.SPOT))
    instances = await compute.in_region(api.LIST, "instances", region) if found else []
    return [replace(quota, used=_used(quota, instances, reservations)) for quota in found]


async def _limits(compute: api.Compute, metric: str, region: str) -> dict[str | None, int]:
    """Return a metric's limits in the region by GPU family. None stands for those that are not named."""
    info = await compute.unless_missing(
        api.GET_QUOTA, quota_id=f"{metric.replace('_', '-')}-per-project-region"
    )
    if info and "quotaId" not in info:
        raise VendorError(f"{api.GET_QUOTA.permission} was answered with something other than a quota.")
    limits: dict[str | None, int] = {}
    for entry in (info or {}).get("dimensionsInfos", ()):  # The most specific comes first.
        if region in entry.get("applicableLocations", ()):
            family = entry.get("dimensions", {}).get("gpu_family")
            limits.setdefault(family, int(entry.get("details", {}).get("value", 0)))
    return limits


def _unused(name: str, limit: int, globs: tuple[str, ...], bought_as: CapacityType) -> CloudQuota:
    return CloudQuota(
        name=name, unit=QuotaUnit.GPUS, limit=limit, used=0, instance_types=globs, capacity_types=(bought_as,)
    )


def _used(quota: CloudQuota, instances: Sequence[Json], reservations: Sequence[Json]) -> int:
    """Count the quota's GPUs in the project's instances, and in the unused machines of its reservations.

    Dense reservations are left out, since too low a use costs only a refused launch.
    """

    def gpus(machine: Json) -> int:
        covered = any(fnmatchcase(last_part(machine["machineType"]), glob) for glob in quota.instance_types)
        return sum(gpu["acceleratorCount"] for gpu in machine.get("guestAccelerators", ())) if covered else 0

    spot = CapacityType.SPOT in quota.capacity_types
    model = "SPOT" if spot else "STANDARD"  # Machines of the other models take other quotas, or none.
    running = sum(
        gpus(instance)
        for instance in instances
        if instance["status"] in _HOLDING_GPUS
        and instance.get("scheduling", {}).get("provisioningModel", "STANDARD") == model
    )
    held = [found["specificReservation"] for found in reservations if found.get("deploymentType") != "DENSE"]
    return running + sum(
        gpus(machines["instanceProperties"]) * (int(machines["count"]) - int(machines.get("inUseCount", 0)))
        for machines in (() if spot else held)
    )
