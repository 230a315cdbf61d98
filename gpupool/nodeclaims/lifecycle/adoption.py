"""Gives a claim a machine that it did not launch: its own from before a restore, or one of Karpenter's.

Machines are tagged with the UID of the claim that launched them, and a restored claim has a new UID. No
tag is rewritten. Instead the claim records the original UID in an annotation, which backups keep, and uses
it in every call to the vendor. A claim that lacks the annotation learns the UID from its Node's labels.
`gpupool adopt` puts the same labels on a NodePool's Node and NodeClaim, so they take the same path.
"""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from gpupool.api import labels
from gpupool.api.claim import INITIALIZED, LAUNCHED, Attempt, GPUNodeClaim, Reason
from gpupool.api.node import Node
from gpupool.health import busy_reason
from gpupool.nodeclaims.lifecycle.status import (
    failed,
    failure,
    node_status,
    set_conditions,
    with_vendor_error,
)
from gpupool.nodeclaims.lifecycle.steps import Action, Observed, Step
from gpupool.nodeclaims.resolve import gpus_of
from gpupool.vendors.errors import LaunchFailure
from gpupool.vendors.protocol import Machine, State

ADOPTING = "Adopting"

_POLL = timedelta(seconds=15)
_HANDOVER_TAKES = timedelta(minutes=1)


def launched_by(node: Node | None, claim: GPUNodeClaim) -> str | None:
    """Return the UID that the Node's machine is tagged with, if a claim of this name launched it."""
    if node is None or node.labels.get(labels.CLAIM) != claim.name:
        return None
    return node.labels.get(labels.CLAIM_UID)


def former_node(claim: GPUNodeClaim, nodes: Iterable[Node]) -> Node | None:
    """Return the Node that a claim with this name, vendor and instance type has left in the cluster."""
    wanted = claim.spec.instance_type.casefold()
    matching = [
        node
        for node in nodes
        if launched_by(node, claim)
        and not node.deleting
        and node.labels.get(labels.VENDOR) == claim.spec.vendor
        and node.labels.get(labels.INSTANCE_TYPE, wanted).casefold() == wanted
    ]
    return max(matching, key=lambda node: (node.ready, node.name), default=None)


def may_adopt(claim: GPUNodeClaim, former_node: Node | None = None) -> bool:
    """Return True while the claim can still take over a machine.

    A deleted claim can only if its annotation or its former Node shows that it had a machine before.
    """
    status = claim.status
    settled = status.launched_at or status.failure or status.ended_at
    return not settled and (claim.restored or former_node is not None or not claim.deleting)


def recover(claim: GPUNodeClaim, observed: Observed, now: datetime) -> Step | None:
    """Return the next step of a claim that may have a machine which its status does not record.

    Return None for any other claim, which then goes through the ordinary life cycle. A deleted claim adopts
    its machine too, or it would end and leave that machine running.
    """
    status = claim.status
    if observed.vendor is None or status.failure:
        return None
    if observed.adoptable:
        return _adopt(claim, observed.adoptable, observed, now)
    live_node = observed.former_node if observed.former_node and observed.former_node.ready else None
    if status.attempt or not (claim.restored or live_node):
        return None
    if observed.vendor_error:
        return Step(with_vendor_error(status, observed.vendor_error, now), requeue_at=now + _POLL)
    if claim.deleting:
        return None
    if live_node:
        reason, message = _why_not_listed(claim, live_node, now)
        return Step(set_conditions(status, None, reason, message, now), requeue_at=now + _POLL)
    if labels.SPEND_FINALIZER in claim.metadata.finalizers:
        return Step(status, Action.DELETE_CLAIM)  # A failure would make its pool back off.
    message = (
        "the claim was restored from a backup, and has no machine any more. To launch a new one, create "
        f"the claim again without the annotation {labels.LAUNCHED_AS}."
    )
    return Step(
        failed(status, failure(claim, LaunchFailure(Reason.MACHINE_LOST, message), None, None, now), now)
    )


def _why_not_listed(claim: GPUNodeClaim, node: Node, now: datetime) -> tuple[str, str]:
    """Return the reason and message of a claim whose Node is Ready and whose machine the vendor omits.

    That is normal for a moment during `gpupool adopt`, which labels a NodeClaim only once its claim exists.
    """
    check = "the account and the cluster's ID: see docs/guides/back-up-and-restore.md."
    if not claim.machine_uid.startswith(labels.ADOPTED_PREFIX):
        origin, advice = "was launched for a claim of this name", f"Check {check}"
    elif now < (claim.metadata.creation_timestamp or now) + _HANDOVER_TAKES:
        return ADOPTING, f"waiting for `gpupool adopt` to hand over the NodeClaim of Node {node.name}"
    else:
        origin = "comes from a NodePool"
        advice = f"If `gpupool adopt` was interrupted, run it again. After a restore, check {check}"
    return (
        "MachineNotListed",
        f"Node {node.name} {origin}, but the vendor does not list its machine. {advice}",
    )


def hand_back(claim: GPUNodeClaim, now: datetime) -> Step:
    """Return the step of a claim whose machine is going back to its NodePool, and so must be left running.

    The claim ends only once it is deleted. Until then it keeps the machine from counting as an orphan.
    """
    if not claim.deleting:
        return Step(claim.status)
    status = set_conditions(
        claim.status, None, "HandedBack", "the machine has been handed back to its NodePool", now
    )
    return Step(replace(status, ended_at=now))


def _adopt(claim: GPUNodeClaim, machine: Machine, observed: Observed, now: datetime) -> Step:
    """Rebuild the status from the machine. Billing and `ttl` count from the machine's creation."""
    assert observed.vendor
    vendor, node = observed.vendor.spec, observed.former_node
    created_at = min(machine.created_at or (node and node.created_at) or now, now).replace(microsecond=0)
    gpus = gpus_of(claim, vendor, observed.hardware)
    billing = machine.state != State.REQUESTED and not machine.is_leftover
    status = replace(
        claim.status,
        attempt=Attempt(
            number=machine.ref.attempt,
            zone=machine.ref.zone,
            place=vendor.place,
            at=created_at,
            accepted_at=created_at,
            handle=machine.ref.handle,
        ),
        admitted_at=now,
        launched_at=created_at if billing else None,
        node=node_status(None, machine, node) if billing else None,
        gpus=gpus,
        capacity_type=machine.capacity_type or vendor.bought_as(claim.spec.capacity_type),
        price=observed.price,
        vendor_generation=None,
    )
    # A node that runs work must have been Ready once, and is protected even if it is unhealthy now.
    busy = node and busy_reason(node, observed.pods or (), gpus.resource, outage=True)
    stage = INITIALIZED if busy else LAUNCHED if billing else None
    return Step(
        set_conditions(status, stage, "Adopted", "the claim has adopted its running machine", now),
        requeue_at=now,
    )
