"""Turns manifests into the vendors, pools and pods that `gpupool plan` plans for."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import TypeVar

from gpupool.analysis.plan import Outcome
from gpupool.api import labels
from gpupool.api.fields import Json
from gpupool.api.gpu_resources import DRA_PREFIX, DRA_RESOURCES
from gpupool.api.meta import GROUP, Kind, ObjectMeta
from gpupool.api.pod import DaemonSet, Pod
from gpupool.api.pool import GPUPool, Pods, Preference
from gpupool.api.resource_slice import DeviceTaintRule
from gpupool.api.validation import validate
from gpupool.api.vendor import GPUVendor, GPUVendorSpec, GPUVendorStatus
from gpupool.errors import BadInput, did_you_mean
from gpupool.kube.kinds import (
    DAEMON_SET,
    DEVICE_CLASS,
    DEVICE_TAINT_RULE,
    RESOURCE_CLAIM,
    RESOURCE_CLAIM_TEMPLATE,
    STORAGE_CLASS,
    VOLUME,
    VOLUME_CLAIM,
)
from gpupool.manifests.load import Manifest
from gpupool.manifests.pod_groups import with_shared_claims
from gpupool.manifests.workloads import Expansion, expand
from gpupool.planner.default_pool import default_pool, default_vendor
from gpupool.pools.state.snapshot import Snapshot
from gpupool.pricing.catalog import Catalog
from gpupool.pricing.gpus import check_known
from gpupool.scheduling.devices import DeviceClass, Devices, ResourceClaim
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.resolve import resolve_claims
from gpupool.scheduling.volumes import PersistentVolume, PersistentVolumeClaim, Storage, StorageClass
from gpupool.vendors.profiles.node_classes import read_node_class

T = TypeVar("T")


def plan_manifests(
    manifests: Sequence[Manifest],
    catalog: Catalog,
    now: datetime,
    location: tuple[str, str] | None,
    warn: Callable[[str], None],
    *,
    overhead: bool,
) -> Outcome:
    """Plan nodes for the manifests' GPU pods, and call `warn` about whatever is not counted.

    With a `location`, which is a cloud and a region, unlimited pools there replace those in the manifests.
    """
    ours = [
        manifest
        for manifest in manifests
        if manifest.group == GROUP or manifest.kind in ("GPUVendor", "GPUPool")
    ]
    vendors = {
        manifest.name: _with_node_class(manifest.read(partial(validate, GPUVendor)), manifests)
        for manifest in ours
        if manifest.kind == "GPUVendor"
    }
    expansion = expand(manifests, {vendor.spec.gpu_resource_name or "" for vendor in vendors.values()})
    daemon_sets = tuple(_read_all(manifests, DAEMON_SET, DaemonSet.from_json).values())
    pods = _pending(expansion.pods, daemon_sets)
    pods, devices = with_shared_claims(pods, expansion.job_objects, _devices(manifests))
    storage = _storage(manifests, expansion)
    if location:
        if any(manifest.kind in ("GPUVendor", "GPUPool") for manifest in ours):
            warn("--cloud and --region take the place of the GPUVendors and GPUPools in the files")
        vendors, pools = _default_pools(*location, resolve_claims(pods, storage, devices), catalog)
    else:
        pools = [
            manifest.read(partial(_read_pool, vendors, catalog))
            for manifest in ours
            if manifest.kind == "GPUPool"
        ]
        if not pools:
            raise BadInput(
                "there is no GPUPool in the files: add one and its GPUVendor, or pass --cloud and --region"
            )
    snapshot = Snapshot(
        now=now,
        catalog=catalog,
        vendors=vendors,
        pools=pools,
        pods=[*pods, *_only_counted(expansion.gpuless_members)],
        job_objects=expansion.job_objects,
        storage=storage,
        devices=devices,
        daemon_sets=daemon_sets,
        overhead=overhead,
    )
    for warning in (*catalog.warnings, *_not_counted(manifests, pods)):
        warn(warning)

    outcome = Outcome()
    outcome.unplaced += expansion.left_out
    outcome.plan_all(snapshot)
    for warning in (*_unchecked(outcome), *_unknown_resources(outcome)):
        warn(warning)
    return outcome


def _read_all(manifests: Sequence[Manifest], kind: Kind, decode: Callable[[Json], T]) -> dict[str, T]:
    """Decode the manifests of one kind, by the key that a cache would give them."""
    namespaced = kind not in (VOLUME, STORAGE_CLASS, DEVICE_CLASS)
    return {
        f"{manifest.namespace}/{manifest.name}" if namespaced else manifest.name: manifest.read(decode)
        for manifest in manifests
        if (manifest.group, manifest.kind) == (kind.api_version.rpartition("/")[0], kind.name)
    }


def _storage(manifests: Sequence[Manifest], expansion: Expansion) -> Storage:
    return Storage(
        expansion.volume_claims | _read_all(manifests, VOLUME_CLAIM, PersistentVolumeClaim.from_json),
        _read_all(manifests, VOLUME, PersistentVolume.from_json),
        _read_all(manifests, STORAGE_CLASS, StorageClass.from_json),
    )


def _devices(manifests: Sequence[Manifest]) -> Devices:
    """Return the device claims as an empty cluster would have them, with none allocated."""
    claims = _read_all(manifests, RESOURCE_CLAIM, ResourceClaim.from_json)
    return Devices(
        {key: claim._replace(allocated=None) for key, claim in claims.items()},
        _read_all(manifests, RESOURCE_CLAIM_TEMPLATE, ResourceClaim.from_json),
        _read_all(manifests, DEVICE_CLASS, DeviceClass.from_json),
        list(filter(None, _read_all(manifests, DEVICE_TAINT_RULE, DeviceTaintRule.from_json).values())),
    )


def _pending(pods: Sequence[Pod], daemon_sets: Sequence[DaemonSet]) -> list[Pod]:
    """Return the pods as pending ones. Affinity to a pod that is not planned here is left unchecked."""
    planned: list[Pod | DaemonSet] = [*{id(pod.labels): pod for pod in pods}.values(), *daemon_sets]
    by_label = defaultdict[tuple[str, str], list[Pod | DaemonSet]](list)
    for member in planned if any(pod.needs.affinity for pod in pods) else ():
        for label in member.labels.items():
            by_label[label].append(member)

    @cache
    def checkable(needs: PodRequirements) -> PodRequirements:
        selectors = [term.selector for term in needs.affinity]
        # Each group may have its own affinity, so only the pods with its rarest label are tried.
        exact = (rule for found in selectors for rule in found.term if rule.operator == "In")
        having = (by_label[rule.key, rule.values[0]] for rule in exact if len(rule.values) == 1)
        candidates = min(having, key=len, default=planned)
        if any(all(found.matches(pod.namespace, pod.labels) for found in selectors) for pod in candidates):
            return needs
        return needs._replace(affinity=()).with_unchecked(
            "pod affinity to pods that have no GPU in the files"
        )

    return [
        replace(
            pod, uid=str(index), node_name=None, unschedulable=True, gated=False, needs=checkable(pod.needs)
        )
        for index, pod in enumerate(pods)
    ]


def _only_counted(pods: Sequence[Pod]) -> Iterator[Pod]:
    """Yield the pods as ones that count as members of their gangs, but for which no node is planned."""
    for index, pod in enumerate(pods):
        yield replace(pod, uid=f"gpuless-{index}", node_name=None, unschedulable=False, gated=False)


def _unchecked(outcome: Outcome) -> Iterator[str]:
    """Yield a warning for each workload that has constraints which the plan could not check."""
    pods = sorted((pod for _, node in outcome.nodes for pod in node.pods), key=lambda pod: -int(pod.uid))
    first = {(pod.needs.as_declared, pod.needs.unchecked): pod for pod in pods if pod.needs.unchecked}
    # Replicas that select by their own labels differ in their requirements, but not in their names' stem.
    in_order = sorted(first.values(), key=lambda pod: -int(pod.uid))
    for pod in {(pod.key.rstrip("0123456789"), pod.needs.unchecked): pod for pod in in_order}.values():
        yield f"{pod.key}: {' and '.join(pod.needs.unchecked)} is not planned for, so it may need other nodes"


def _with_node_class(vendor: GPUVendor, manifests: Sequence[Manifest]) -> GPUVendor:
    """Return the vendor with the settings of its NodeClass, if that is among the manifests."""
    ref = vendor.spec.karpenter and vendor.spec.karpenter.node_class_ref
    for manifest in manifests:
        if ref and (manifest.group, manifest.kind, manifest.name) == (ref.group, ref.kind, ref.name):
            return replace(vendor, status=GPUVendorStatus(node_settings=manifest.read(read_node_class)))
    return vendor


def _unknown_resources(outcome: Outcome) -> Iterator[str]:
    """Yield a warning for each resource that a pod requests and that its planned node may not have."""
    first_pod = {
        name: pod
        for _, node in reversed(outcome.nodes)
        for pod in reversed(node.pods)
        for name, _ in pod.needs.requests
        if name not in node.offering.allocatable
    }
    for name, pod in sorted(first_pod.items()):
        source = "a NodeClass with a disk" if name == "ephemeral-storage" else "an overlay of the GPUVendor"
        yield f"{pod.key}: new nodes are assumed to have enough {name}. To check, add {source} to the files"


def _read_pool(vendors: Mapping[str, GPUVendor], catalog: Catalog, body: Json) -> GPUPool:
    """Validate a GPUPool, and check that the vendors and GPU models that it names exist."""
    pool = validate(GPUPool, body)
    for index, preference in enumerate(pool.spec.preferences):
        field = f"spec.preferences[{index}]"
        if (name := preference.vendor) not in vendors:
            raise BadInput(
                f'{field}.vendor: there is no GPUVendor "{name}" in the files.{did_you_mean(name, vendors)}'
            )
        for position, model in enumerate(preference.gpus):
            try:
                check_known(model, catalog.gpu_models)
            except BadInput as error:
                raise BadInput(f"{field}.gpus[{position}]: {error}") from error
    return pool


def _default_pools(
    cloud: str, region: str, pods: Sequence[Pod], catalog: Catalog
) -> tuple[dict[str, GPUVendor], list[GPUPool]]:
    """Build the vendor and the unlimited pools that `--cloud` and `--region` stand for.

    The pool `default` serves all pods, and a pod that selects a pool gets a pool of that name.
    """
    if not catalog.offers(cloud, region):
        regions = [name for owner, name in catalog.regions() if owner == cloud]
        hint = did_you_mean(region, regions) if regions else did_you_mean(cloud, dict(catalog.regions()))
        raise BadInput(
            f"there are no prices for {cloud:.63} {region:.63}.{hint} See `gpupool prices status`."
        )
    named = {name for needs in {pod.needs for pod in pods} for name in needs.named(labels.POOL)[:1]}
    vendors = {cloud: default_vendor(GPUVendorSpec(cloud=cloud, region=region))}
    for resource in DRA_RESOURCES:  # A node's GPUs come from a device plugin or from a DRA driver, not both.
        if any(pod.needs.request(resource) for pod in pods):
            name = f"{cloud}-{resource.removeprefix(DRA_PREFIX)}"
            spec = replace(vendors[cloud].spec, gpu_resource_name=resource)
            vendors[name] = GPUVendor(metadata=ObjectMeta(name=name), spec=spec)
    preferences = tuple(Preference(vendor=name) for name in vendors)
    pools = (
        default_pool(name, preferences[0], Pods.ALL if name == "default" else Pods.SELECTING)
        for name in named | {"default"}
    )
    return vendors, [replace(pool, spec=replace(pool.spec, preferences=preferences)) for pool in pools]


def _not_counted(manifests: Sequence[Manifest], pods: Sequence[Pod]) -> Iterator[str]:
    """Yield a warning for each object or scheduling constraint that the plan leaves out."""
    for manifest in manifests:
        if manifest.kind == "GPUNodeClaim":
            yield f'GPUNodeClaim "{manifest.name}" is not counted: only pools are planned'
    if not pods:
        yield "no workload in the files requests a GPU"
