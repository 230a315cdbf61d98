"""Launches, finds and deletes Compute Engine instances."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from gpupool.api.claim import Reason
from gpupool.api.fields import Json
from gpupool.api.gce import GCEConfig
from gpupool.api.vendor import GPUVendorSpec
from gpupool.vendors.bootstrap import Bootstrap
from gpupool.vendors.context import VendorContext
from gpupool.vendors.errors import FailureScope, LaunchFailure, Misconfigured, OutOfStock, VendorError
from gpupool.vendors.gce import api
from gpupool.vendors.gce.account import GCPAccount
from gpupool.vendors.gce.errors import NOT_READY, UNKNOWN_ZONE, failure_of, late_cause
from gpupool.vendors.gce.instances import (
    METADATA_VALUE_BYTES,
    Labelled,
    as_machine,
    last_part,
    new_instance,
    owner_of,
    region_of,
    split_type,
    subnetwork_path,
)
from gpupool.vendors.protocol import CLUSTER_TAG, ClaimRef, Gone, LaunchRequest, Machine, State
from gpupool.vendors.replies import reads_replies
from gpupool.vendors.tags import merged_tags

_PREEMPTED = "compute.instances.preempted"
_ENDINGS = ("delete", "stop", "suspend", "compute.instances.guestTerminate", "compute.instances.hostError")


class GCEVendor:
    """Implements the Vendor protocol with one Compute Engine instance for each claim."""

    manages_nodes = False
    consistency_window = timedelta(minutes=2)

    def __init__(self, spec: GPUVendorSpec, config: GCEConfig, context: VendorContext) -> None:
        self._spec = spec
        self._config = config
        self._cluster_id = context.cluster_id
        self._compute = api.Compute(context.access, config.project)
        self.account = GCPAccount(spec, self._compute)
        self._bootstrap = Bootstrap(config.bootstrap, context)
        self._offered: dict[str, list[str]] = {}  # Zones by type. Attempts count through them.
        self._ours = f'labels.{CLUSTER_TAG} = "{context.cluster_id}"'

    async def check(self) -> None:
        """Test the credentials, bootstrap data, zones and subnetwork without launching."""
        call, region = self._compute.call, self._spec.region
        await call(api.LIST, filter=self._ours, max_results=1)
        await self._bootstrap.load()
        zones = [last_part(url) for url in (await call(api.GET_REGION, region=region)).get("zones", ())]
        if unknown := [zone for zone in self._spec.zones if zone not in zones]:
            raise Misconfigured(f"zones: {region} has no {', '.join(unknown)}. It has {', '.join(zones)}.")
        for zone in (self._spec.zones or zones)[:1]:
            await self.find(ClaimRef(uid="connection-test", zone=zone))

        _, project, _, place, _, name = subnetwork_path(self._config, region).split("/")
        if place != region:
            raise Misconfigured(f"gce.subnetwork is in {place}, but the vendor's region is {region}.")
        subnetwork = await call(api.GET_SUBNETWORK, project=project, region=region, subnetwork=name)
        ranges = [secondary["rangeName"] for secondary in subnetwork.get("secondaryIpRanges", ())]
        if (pods := self._config.pod_range) and pods.name not in ranges:
            raise Misconfigured(f"gce.podRange: the subnetwork {name} has no secondary range {pods.name}.")

        _, project, _, _, *family, name = self._config.image.split("/")
        if family:
            image = await call(api.GET_FAMILY, project=project, family=name)
        else:
            image = await call(api.GET_IMAGE, project=project, image=name)
        if (needed := int(image.get("diskSizeGb", 0))) > self._config.disk.size_gib:
            raise Misconfigured(f"gce.disk.sizeGiB must be at least {needed}, the size of the image.")

    async def zones(self, instance_type: str) -> Sequence[str]:
        if known := self._spec.zones or self._offered.get(instance_type):
            return known
        machine_type, gpu, _ = split_type(instance_type)
        method, key = (api.LIST_GPUS, "acceleratorTypes") if gpu else (api.LIST_TYPES, "machineTypes")
        offered = await self._compute.in_region(
            method, key, self._spec.region, filter=f'name = "{gpu or machine_type}"'
        )
        if not offered:
            absent = f"no zone of {self._spec.region} offers {instance_type}."
            raise OutOfStock(absent, scope=FailureScope.TYPE, backoff=timedelta(hours=1))
        return self._offered.setdefault(instance_type, sorted({last_part(item["zone"]) for item in offered}))

    async def launch(self, request: LaunchRequest) -> Machine:
        """Insert the attempt's instance, unless it exists or an earlier insert has already failed."""
        ref = request.ref
        if not self._in_a_zone(ref):  # No listing would ever show it.
            raise Misconfigured(f"{ref.zone} is not a zone of {self._spec.region}.", scope=FailureScope.ZONE)
        earlier = await self.find(ref)
        if isinstance(earlier, Machine):
            return earlier
        if earlier.cause:
            return Machine(ref=ref, state=State.STOPPED, cause=earlier.cause)
        secret = await self._bootstrap.load()
        script = secret.render(request, max_bytes=METADATA_VALUE_BYTES)
        operation = await self._compute.call(
            api.INSERT,
            secret=secret,
            zone=ref.zone,
            request_id=str(uuid.uuid5(uuid.NAMESPACE_OID, ref.name)),
            instance_resource=new_instance(
                self._spec, self._config, request, cluster_id=self._cluster_id, script=script
            ),
        )
        return _pending_machine(ref, operation)

    @reads_replies
    async def find(self, ref: ClaimRef) -> Machine | Gone:
        """Look up the attempt's instance and, unless it is running, the operations that explain its state."""
        if not self._in_a_zone(ref):
            return Gone()  # `launch` refuses these.
        found = await self._get(ref)
        if isinstance(found, Gone) or (found and found.is_alive):
            return found
        operations = await self._operations(ref)
        inserts = [operation for operation in operations if operation.get("operationType") == "insert"]
        # An insert that is failing stops its instance before it says why.
        if pending := [insert for insert in inserts if insert.get("status") != "DONE"]:
            return _pending_machine(ref, pending[0])
        if not found and any("error" not in insert for insert in inserts):
            found = await self._get(ref)  # It may have finished since the first look.
        cause = None if ref.released else await self._cause(ref, operations, inserts)
        return replace(found, cause=cause) if isinstance(found, Machine) else found or Gone(cause)

    async def terminate(self, ref: ClaimRef) -> None:
        """Delete the attempt's instance, unless it is gone or a delete is already under way."""
        if not (self._in_a_zone(ref) and isinstance(await self._get(ref), Machine)):
            return
        deletes = []
        with suppress(VendorError):  # This only spares the rate limit, and must not keep a machine alive.
            deletes = [
                operation
                for operation in await self._operations(ref)
                if operation.get("operationType") == "delete"
            ]
        if any(delete.get("status") != "DONE" for delete in deletes):
            return
        try:
            await self._compute.unless_missing(api.DELETE, zone=ref.zone, instance=ref.name)
        except VendorError as error:
            if error.code != NOT_READY:
                raise
        if deletes and all("error" in delete for delete in deletes):
            code, message = failure_of(deletes[-1])
            raise VendorError(
                f"deleting {ref.name} failed, and is tried again ({code}: {message})", code=code
            )

    @reads_replies
    async def list_owned(self) -> Sequence[Machine]:
        return [
            as_machine(instance, ref, self._config.project)
            for instance in await self._compute.in_region(
                api.LIST, "instances", self._spec.region, filter=self._ours
            )
            if (ref := owner_of(instance, self._cluster_id))
        ]

    async def update(self, machine: Machine) -> None:
        listed = machine.settings
        if not isinstance(listed, Labelled):
            return
        if (wanted := merged_tags(listed.labels, self._config.labels)) != listed.labels:
            change = {"labels": wanted, "label_fingerprint": listed.fingerprint}
            await self._compute.call(
                api.SET_LABELS,
                zone=machine.zone,
                instance=machine.ref.name,
                instances_set_labels_request_resource=change,
            )

    def _in_a_zone(self, ref: ClaimRef) -> bool:
        """Return True if the claim names a zone of the vendor's region."""
        return region_of(ref.zone or "") == self._spec.region

    async def _get(self, ref: ClaimRef) -> Machine | Gone | None:
        """Return the claim's machine, None if its name is free, or Gone if a foreign instance has it."""
        instance = await self._compute.unless_missing(api.GET, zone=ref.zone, instance=ref.name)
        if instance is None:
            return None
        if not owner_of(instance, self._cluster_id):
            disowned = f"{ref.name} lacks gpupool's labels, so it is left alone. It may still be billed."
            return Gone(LaunchFailure(Reason.MACHINE_LOST, disowned))
        return as_machine(instance, ref, self._config.project)

    async def _operations(self, ref: ClaimRef) -> list[Json]:
        """Return the operations on the claim's instance.

        They are listed by target, so that those whose reply was lost are found too.
        """
        target = f'targetLink eq ".*/instances/{ref.name}"'
        try:
            pages = await self._compute.pages(api.LIST_OPERATIONS, zone=ref.zone, filter=target)
        except Misconfigured as error:
            if error.code == UNKNOWN_ZONE:
                return []
            raise
        operations = [operation for page in pages for operation in page.get("items", ())]
        if ref.handle and all(operation["name"] != ref.handle for operation in operations):
            insert = await self._compute.unless_missing(
                api.GET_OPERATION, zone=ref.zone, operation=ref.handle
            )
            operations += [insert] if insert else []
        return operations

    async def _cause(
        self, ref: ClaimRef, operations: list[Json], inserts: list[Json]
    ) -> LaunchFailure | None:
        """Return why the instance ended or was never created, if its operations say."""
        if any(operation.get("operationType") == _PREEMPTED for operation in operations):
            taken = f"Compute Engine preempted {ref.name}."
            return LaunchFailure(
                Reason.RECLAIMED, taken, _PREEMPTED, FailureScope.OFFER_IN_ZONE, OutOfStock.BACKOFF
            )
        if inserts and all("error" in insert for insert in inserts):
            code, message = failure_of(inserts[0])
            return late_cause(code, message, await self._bootstrap.scrub(message))
        for operation in operations:
            if operation.get("operationType") in _ENDINGS and "error" not in operation:
                return LaunchFailure(
                    Reason.MACHINE_LOST, f"{ref.name} was ended by {operation['operationType']}."
                )
        return None


def _pending_machine(ref: ClaimRef, operation: Json) -> Machine:
    """Return a Machine that stands for an insert operation which is still running."""
    if not (name := operation.get("name")):
        raise VendorError("compute.instances.create was answered with neither an operation nor an error.")
    return Machine(ref=replace(ref, handle=name), state=State.REQUESTED, note=f"waiting for {name}")
