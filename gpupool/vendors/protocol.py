"""The interface of a vendor's adapter.

The docstrings are the contract, and one test suite checks each adapter.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Protocol

from gpupool.api.claim import CapacityType
from gpupool.api.node_settings import NodeSettings
from gpupool.api.template import Taint
from gpupool.vendors.account import Account
from gpupool.vendors.errors import LaunchFailure

CLUSTER_TAG, CLAIM_TAG, ATTEMPT_TAG = "gpupool-cluster", "gpupool-claim", "gpupool-attempt"


@dataclass(frozen=True, kw_only=True, slots=True)
class ClaimRef:
    """Identifies one launch attempt of one claim, and so at most one machine."""

    uid: str
    attempt: int = 1
    zone: str | None = None  # The zone that the attempt asked for.
    released: bool = False  # gpupool is removing the machine, so a look-up need not find out why it is gone.
    # Until the launch is acknowledged, the claim's resourceVersion. Changes before it have been seen.
    unseen_since: int | None = field(default=None, compare=False)
    accepted_at: datetime | None = None  # This field and those below are known only after the launch.
    handle: str | None = None
    instance_id: str | None = None

    @property
    def name(self) -> str:
        """Return the machine's name, which is valid on every cloud and differs for each attempt."""
        return f"gpupool-{self._digest[:16]}"

    @property
    def short_name(self) -> str:
        """Return a name for an AKS agent pool, which may have only twelve letters and digits."""
        return f"g{self._digest[:11]}"

    @property
    def _digest(self) -> str:
        return hashlib.sha256(f"{self.uid}/{self.attempt}".encode()).hexdigest()

    def tags(self, cluster_id: str) -> dict[str, str]:
        """Return the cloud tags that mark a resource as belonging to this cluster, claim and attempt."""
        return {CLUSTER_TAG: cluster_id, CLAIM_TAG: self.uid, ATTEMPT_TAG: str(self.attempt)}

    @classmethod
    def from_tags(cls, tags: Mapping[str, str], cluster_id: str) -> "ClaimRef | None":
        """Return the attempt that a resource's tags name, or None if they are not this cluster's."""
        attempt = tags.get(ATTEMPT_TAG, "")
        if tags.get(CLUSTER_TAG) != cluster_id or not tags.get(CLAIM_TAG) or not attempt.isdecimal():
            return None
        return cls(uid=tags[CLAIM_TAG], attempt=int(attempt))


@dataclass(frozen=True, kw_only=True, slots=True)
class LaunchRequest:
    """Describes the machine to launch, and the labels and taints of its Node.

    The zone is `ref.zone`. The GPU model and count come from the catalogue, and are None for a type that it
    lacks.
    """

    ref: ClaimRef
    claim_name: str
    instance_type: str
    capacity_type: CapacityType = CapacityType.ON_DEMAND  # After the vendor's own mapping.
    reservation_id: str | None = None
    gpu_model: str | None = None
    gpu_count: Decimal | None = None
    gpu_resource: str = "nvidia.com/gpu"
    gpus_overlaid: bool = False  # `gpu_resource` comes from an overlay, so the bare machine does not have it.
    extra_resources: Mapping[str, int] = field(default_factory=dict)  # Devices to attach.
    labels: Mapping[str, str] = field(default_factory=dict)  # Includes those that identify the Node.
    annotations: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    termination_grace_period: timedelta | None = None


class State(StrEnum):
    """The state of a machine, reduced to what all clouds have in common."""

    REQUESTED = "requested"  # Accepted, but it can still be refused. Nothing is billed yet.
    RUNNING = "running"  # Booting or up. Also any state that the adapter does not know.
    STOPPING = "stopping"  # Shutting down, whether gpupool, the cloud or a person asked for that.
    STOPPED = "stopped"  # Powered off, failed, or a leftover NIC or disk. It exists until it is terminated.


@dataclass(frozen=True, kw_only=True, slots=True)
class Machine:
    """The cloud resource that a vendor holds for one launch attempt. `terminate(machine.ref)` removes it."""

    ref: ClaimRef
    state: State
    kind: str = "machine"  # Or "nic", "disk", "pool" or "nodeclaim".
    provider_id: str | None = None
    instance_type: str | None = None
    capacity_type: CapacityType | None = None
    region: str | None = None
    zone: str | None = None  # As a value of topology.kubernetes.io/zone.
    created_at: datetime | None = None
    private_ip: str | None = None
    public_ip: str | None = None
    cause: LaunchFailure | None = (
        None  # Why it stopped; or, while requested, what the launch is failing with.
    )
    note: str = ""  # What the machine is waiting for, to be shown in the claim's status.
    launch_timeout: timedelta | None = None  # How long it may stay requested, if less than the claim allows.
    settings: object = None  # Whatever `update` needs of a listing, such as the tags.

    @property
    def is_alive(self) -> bool:
        """Return True if the machine is running or still on its way."""
        return self.state in (State.REQUESTED, State.RUNNING)

    @property
    def is_leftover(self) -> bool:
        """Return True for a leftover NIC or disk, which costs little and which a launch may yet adopt."""
        return self.kind in ("nic", "disk")


@dataclass(frozen=True, slots=True)
class Gone:
    """The result of a direct look-up that found neither a machine nor a leftover NIC or disk."""

    cause: LaunchFailure | None = None
    last: Machine | None = field(default=None, compare=False)  # The machine as it was, if the vendor knows.


class Vendor(Protocol):
    """Launches, finds and terminates machines on one back end.

    Any call may raise VendorError. Calls are repeated after a crash, so each must be safe to repeat.
    """

    @property
    def manages_nodes(self) -> bool:
        """Return True if the back end registers, drains and deletes its Nodes, and needs no polling."""

    @property
    def consistency_window(self) -> timedelta:
        """Return how long after a launch call a look-up may still miss the machine."""

    @property
    def account(self) -> Account:
        """Return the reader of the account's quotas and reservations."""

    async def check(self) -> NodeSettings | None:
        """Test the connection and the configuration, and return the nodes' settings. Launches nothing."""

    async def zones(self, instance_type: str) -> Sequence[str]:
        """Return the zones to try in turn for a claim that names none, or nothing if the back end chooses."""

    async def launch(self, request: LaunchRequest) -> Machine:
        """Start a machine without waiting for it to boot, or adopt the one that this attempt has.

        Raises Refused only when the refusal is definite. The reply's `ref.handle` is stored.
        """

    async def find(self, ref: ClaimRef) -> Machine | Gone:
        """Look up one attempt directly. A stopped machine still exists. A failed call raises."""

    async def terminate(self, ref: ClaimRef) -> None:
        """Begin or go on removing the machine, its disks and its NIC. Called until `find` says Gone.

        Succeeds if they are gone already. Never touches what lacks this cluster's and this claim's tags.
        """

    async def list_owned(self) -> Sequence[Machine]:
        """Return everything that is tagged for this cluster, from all pages. A partial listing raises."""

    async def update(self, machine: Machine) -> None:
        """Give a listed machine the tags in the vendor's spec.

        Makes no call if the machine has them already.
        """
