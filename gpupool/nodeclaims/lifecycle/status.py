"""Builds a claim's status: conditions, the phase that sums them up, and failures with their scope."""

import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from gpupool.api import labels
from gpupool.api.claim import (
    INITIALIZED,
    LAUNCHED,
    READY,
    REGISTERED,
    Attempt,
    Failure,
    GPUNodeClaim,
    GPUNodeClaimStatus,
    GPUNodeStatus,
    Phase,
    Reason,
    Scope,
)
from gpupool.api.meta import MESSAGE_LIMIT, find_condition, with_condition
from gpupool.api.node import Node
from gpupool.pricing.offer import Hardware
from gpupool.vendors.errors import FailureScope, LaunchFailure, VendorError
from gpupool.vendors.protocol import Gone, Machine

STAGES = (LAUNCHED, REGISTERED, INITIALIZED, READY)
_AFTER_RUNNING = (Reason.RECLAIMED, Reason.MACHINE_LOST, Reason.JOIN_TIMEOUT)  # Other failures bill nothing.
VENDOR_ERROR = "VendorError"


def set_conditions(
    status: GPUNodeClaimStatus, stage: str | None, reason: str, message: str, now: datetime
) -> GPUNodeClaimStatus:
    """Return the status with the conditions up to `stage` true, and the later ones false for `reason`.

    Only Ready can go back from true to false, and only Ready carries `message`.
    """
    conditions, passed = status.conditions, STAGES[: STAGES.index(stage) + 1] if stage else ()
    for condition_type in STAGES:
        old = find_condition(conditions, condition_type)
        latched = condition_type != READY and old is not None and old.is_true
        is_true = condition_type in passed or latched
        why, text = condition_type if is_true else reason, message if condition_type == READY else ""
        conditions = with_condition(conditions, condition_type, is_true, why, text, now=now)
    return replace(status, conditions=conditions)


def with_vendor_error(status: GPUNodeClaimStatus, error: VendorError, now: datetime) -> GPUNodeClaimStatus:
    """Return the status with the error in its Ready condition, unless that already reports the same error."""
    ready = find_condition(status.conditions, READY)
    if ready and ready.reason == VENDOR_ERROR and says_the_same(ready.message, str(error)):
        return status
    return set_conditions(status, None, VENDOR_ERROR, str(error), now)


def says_the_same(first: str, second: str) -> bool:
    """Return True if two error messages differ only in words with digits, such as request IDs and times.

    Such a difference is not worth a status write.
    """
    return len({re.sub(r"\S*\d\S*", "", message)[:200] for message in (first, second)}) == 1


def with_phase(claim: GPUNodeClaim, status: GPUNodeClaimStatus) -> GPUNodeClaimStatus:
    """Return the status with `phase` set to sum up its conditions, its failure and the claim's deletion."""
    holding = {condition.type for condition in status.conditions if condition.is_true}
    phases = (
        (claim.deleting, Phase.TERMINATING),
        (status.failure, Phase.FAILED),
        (READY in holding, Phase.READY),
        (INITIALIZED in holding, Phase.NOT_READY),
        (LAUNCHED in holding, Phase.JOINING),
        (status.attempt, Phase.LAUNCHING),
        (status.conditions, Phase.PENDING),
    )
    phase = next((phase for applies, phase in phases if applies), None)
    return status if phase == status.phase else replace(status, phase=phase)


def with_machine(status: GPUNodeClaimStatus, machine: Machine, now: datetime) -> GPUNodeClaimStatus:
    """Return the status with the attempt marked as accepted, and with the vendor's handle for look-ups."""
    attempt = status.attempt
    assert attempt
    if attempt.accepted_at and (attempt.handle or not machine.ref.handle):
        return status
    accepted = replace(attempt, accepted_at=attempt.accepted_at or now, handle=machine.ref.handle)
    return replace(status, attempt=accepted)


def is_of_attempt(node: Node | None, attempt: Attempt) -> bool:
    """Return True if the claim has a Node, unless its zone shows that another attempt launched it."""
    return node is not None and attempt.zone in (None, node.labels.get(labels.ZONE, attempt.zone))


def with_missed_machine(
    status: GPUNodeClaimStatus, found: Machine | Gone | None, node: Node | None, now: datetime
) -> GPUNodeClaimStatus:
    """Return the status as launched if a machine came and went unrecorded, so that it is billed.

    The evidence is the vendor's record of the machine, or else the Node that the machine has left. A Ready
    Node counts only if the vendor says why the machine ended, since the look-up may just be lagging.
    """
    attempt = status.attempt
    if status.launched_at or attempt is None or attempt.refused or found is None:
        return status
    alive = isinstance(found, Machine) and found.is_alive
    if alive or (found.cause and found.cause.reason not in _AFTER_RUNNING):
        return status
    if isinstance(found, Gone) and found.last and found.last.provider_id:
        status = replace(with_machine(status, found.last, now), node=node_status(None, found.last, None))
    elif node and is_of_attempt(node, attempt) and (found.cause or not node.ready):
        accepted = replace(attempt, accepted_at=attempt.accepted_at or now)
        status = replace(status, attempt=accepted, node=node_status(None, None, node))
    else:
        return status
    return replace(status, launched_at=attempt.at)


def node_status(known: GPUNodeStatus | None, machine: Machine | None, node: Node | None) -> GPUNodeStatus:
    """Return `status.node`, updated from the machine and the Node.

    Where both report a value, the Node's wins. A known value that neither reports any more is kept.
    """
    facts: dict[str, Any] = {}
    if machine:
        facts = {
            "instance_id": machine.ref.instance_id,
            "provider_id": machine.provider_id,
            "zone": machine.zone,
            "created_at": machine.created_at and machine.created_at.replace(microsecond=0),
            "private_ip": machine.private_ip,
            "public_ip": machine.public_ip,
        }
    if node:
        of_node = {
            "name": node.name,
            "provider_id": node.provider_id,
            "zone": node.labels.get(labels.ZONE),
            "private_ip": node.private_ip,
            "public_ip": node.public_ip,
        }
        facts |= {key: value for key, value in of_node.items() if value}
    return replace(known or GPUNodeStatus(), **{key: value for key, value in facts.items() if value})


def failure(
    claim: GPUNodeClaim, cause: LaunchFailure, hardware: Hardware | None, zone: str | None, now: datetime
) -> Failure:
    """Build the `status.failure` record for a cause, including which offers its pool should back off."""
    return Failure(
        reason=cause.reason,
        message=cause.message[:MESSAGE_LIMIT],
        code=cause.code,
        at=now,
        scope=None if cause.scope is None else _scope(claim, cause.scope, hardware, zone),
        rest_for=cause.backoff,
    )


def _scope(claim: GPUNodeClaim, scope: FailureScope, hardware: Hardware | None, zone: str | None) -> Scope:
    """Return the offers that a failure of this claim covers, as concrete types, families and zones.

    If the family or GPU model is unknown, the scope narrows to the claim's own type. It never widens to all.
    """
    spec = claim.spec
    family = (hardware.family or None) if hardware and FailureScope.FAMILY in scope else None
    gpu_model = hardware.gpu_model if hardware and FailureScope.GPU_MODEL in scope else None
    reservation_id = spec.reservation_id if FailureScope.RESERVATION in scope else None
    if FailureScope.RESERVATION in scope and not reservation_id:
        scope |= FailureScope.OFFER_IN_ZONE
    if (FailureScope.FAMILY in scope and not family) or (FailureScope.GPU_MODEL in scope and not gpu_model):
        scope |= FailureScope.TYPE
    bought_as = claim.status.capacity_type or spec.capacity_type
    return Scope(
        vendor=spec.vendor,
        instance_type=spec.instance_type if FailureScope.TYPE in scope else None,
        family=family,
        min_vcpus=hardware.vcpus if hardware and FailureScope.AT_LEAST_AS_LARGE in scope else None,
        gpu_model=gpu_model,
        capacity_type=bought_as if FailureScope.CAPACITY_TYPE in scope else None,
        zone=zone if FailureScope.ZONE in scope else None,
        reservation_id=reservation_id,
    )


def failed(status: GPUNodeClaimStatus, failure: Failure, now: datetime) -> GPUNodeClaimStatus:
    """Return the status with the failure recorded, which starts the termination of the machine."""
    return replace(
        set_conditions(status, None, failure.reason, failure.message, now), failure=failure, ending_since=now
    )
