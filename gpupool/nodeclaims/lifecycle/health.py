"""Decides the next step of a launched claim, from the health of its machine, its Node and its GPUs."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from gpupool.api import labels
from gpupool.api.claim import (
    INITIALIZED,
    LAUNCHED,
    READY,
    REGISTERED,
    CapacityType,
    GPUNodeClaim,
    GPUNodeClaimStatus,
    GPUs,
    Reason,
)
from gpupool.api.node import Node
from gpupool.api.values import format_duration
from gpupool.health import busy_reason, is_annotated
from gpupool.nodeclaims.lifecycle.launch import refuse
from gpupool.nodeclaims.lifecycle.status import failed, failure, node_status, set_conditions, with_machine
from gpupool.nodeclaims.lifecycle.steps import Action, Observed, Step, next_poll
from gpupool.nodeclaims.lifecycle.termination import confirmed_gone
from gpupool.vendors.errors import LaunchFailure, Misconfigured
from gpupool.vendors.protocol import Gone, Machine, State

_UNREGISTERED_TAINT = "karpenter.sh/unregistered"
_PAUSED = "its pool is paused"
_FIRST_RECHECK, _LAST_RECHECK = timedelta(minutes=1), timedelta(minutes=5)  # For a protected node.


@dataclass(frozen=True)
class _Health:
    """The last condition that a node meets, why it does not meet the next, and how it fails if that lasts."""

    stage: str
    reason: str
    message: str
    fails_as: Reason = Reason.JOIN_TIMEOUT


def reconcile_launched(claim: GPUNodeClaim, observed: Observed, now: datetime) -> Step:
    """Return the next step of a claim whose machine has been launched.

    The claim fails if its machine is lost, is not what was priced, has outlived `ttl`, or has been unready
    for `readyTimeout` and nothing protects it. Otherwise its conditions report how far the Node has come.
    """
    if cause := _loss(claim, observed, now):
        return _handle_loss(claim, cause, observed, now)
    node = observed.node if observed.node and _registered(claim, observed.node, observed) else None
    status = _observed(claim, observed, node, now)
    if mismatch := _mismatch(claim, observed):
        status = replace(status, price=observed.price)
        if observed.pool_paused:
            return Step(
                set_conditions(status, LAUNCHED, mismatch.reason, _kept(mismatch.message, _PAUSED), now)
            )
        return _fail(claim, status, mismatch, observed, now)

    assert status.gpus and status.launched_at
    expiry = status.launched_at + claim.spec.ttl if claim.spec.ttl else None
    if claim.spec.ttl and expiry and now >= expiry:
        cause = LaunchFailure(Reason.EXPIRED, f"its spec.ttl of {format_duration(claim.spec.ttl)} is over")
        return _fail(claim, status, cause, observed, now)

    health = _health(claim, status.gpus, observed.node, registered=node is not None)
    deadline = None if health.stage == READY else ready_deadline(claim) or now + claim.spec.ready_timeout
    if deadline and now >= deadline:
        if not (protection := _protection(claim, status.gpus, observed)):
            message = f"not Ready after {format_duration(claim.spec.ready_timeout)}: {health.message}"
            return _fail(claim, status, LaunchFailure(health.fails_as, message), observed, now)
        health = replace(health, message=_kept(health.message, protection))
        deadline = now + min(max((now - deadline) / 4, _FIRST_RECHECK), _LAST_RECHECK)
    requeue_at = min(filter(None, (expiry, deadline, _poll(observed, status.launched_at, now))), default=None)
    action = (
        Action.REGISTER_NODE if observed.node and not (node or observed.manages_nodes) else Action.NOTHING
    )
    return Step(set_conditions(status, health.stage, health.reason, health.message, now), action, requeue_at)


def ready_deadline(claim: GPUNodeClaim) -> datetime | None:
    """Return when `readyTimeout` runs out, or None if the claim is Ready or has not been launched.

    A machine gets the whole time to boot, even if the call that launched it was held up, as by a pause.
    """
    ready, admitted_at, attempt = claim.condition(READY), claim.status.admitted_at, claim.status.attempt
    if ready is None or ready.is_true or admitted_at is None or attempt is None:
        return None
    return max(ready.last_transition_time, admitted_at, attempt.at) + claim.spec.ready_timeout


def _protection(claim: GPUNodeClaim, gpus: GPUs, observed: Observed) -> str | None:
    """Return why an unhealthy node must stay although its `readyTimeout` is over, or None if it may go."""
    if observed.pool_paused:
        return _PAUSED
    if is_annotated(claim, observed.node, on_karpenter=observed.manages_nodes):
        return f"it has the annotation {labels.DO_NOT_DISRUPT}"
    if observed.node is None:
        return None
    if observed.pods is None:
        return "its pods have not been read yet"
    pods = [pod for pod in observed.pods if pod.do_not_disrupt or claim.has_condition(INITIALIZED)]
    busy = busy_reason(observed.node, pods, gpus.resource, outage=observed.outage)
    return f"{busy}, and many nodes have failed together" if busy and observed.outage else busy


def _kept(problem: str, protection: str) -> str:
    """Return the message for a machine that has a problem but is protected from removal."""
    return f"The machine is kept because {protection}, but {problem}"


def _poll(observed: Observed, launched_at: datetime, now: datetime) -> datetime | None:
    """Return when to ask the vendor again, or None if a watch or a listing will report the next change."""
    machine = observed.machine
    watched = isinstance(machine, Machine) and (observed.manages_nodes or machine.state == State.RUNNING)
    return None if watched else next_poll(launched_at, now)


def _handle_loss(claim: GPUNodeClaim, cause: LaunchFailure, observed: Observed, now: datetime) -> Step:
    """Return the step for a lost or stopped machine: try another zone, keep it while paused, or fail."""
    if cause.reason in (Reason.OUT_OF_STOCK, Reason.QUOTA_EXCEEDED) and not claim.has_condition(REGISTERED):
        return refuse(claim, cause, observed, now)  # Azure can refuse long after it has accepted.
    if observed.pool_paused and _is_stopped(observed):  # Terminating the machine would delete its disk.
        status = set_conditions(claim.status, None, cause.reason, _kept(cause.message, _PAUSED), now)
        return Step(status, requeue_at=now + _FIRST_RECHECK)
    return _fail(claim, claim.status, cause, observed, now)


def _is_stopped(observed: Observed) -> bool:
    machine = observed.machine
    return isinstance(machine, Machine) and machine.state == State.STOPPED and not machine.is_leftover


def _fail(
    claim: GPUNodeClaim, status: GPUNodeClaimStatus, cause: LaunchFailure, observed: Observed, now: datetime
) -> Step:
    """Return the step that marks a launched claim as failed, at the price of the machine's zone."""
    zone = status.node.zone if status.node else None
    status = _at_price_of_zone(claim, status, observed)
    return Step(failed(status, failure(claim, cause, observed.hardware, zone, now), now))


def _loss(claim: GPUNodeClaim, observed: Observed, now: datetime) -> LaunchFailure | None:
    """Return why the claim's machine is lost or is being interrupted, or None if nothing proves that."""
    machine = observed.machine
    if observed.node and "PreemptionScheduled" in observed.node.conditions:
        return LaunchFailure(
            Reason.RECLAIMED, "the cloud is taking the spot machine back", "PreemptionScheduled"
        )
    alive = isinstance(machine, Machine) and machine.is_alive
    if machine is None or alive:
        return None
    reclaimed = machine.cause and machine.cause.reason == Reason.RECLAIMED
    if (
        _is_stopped(observed)
        and claim.has_condition(INITIALIZED)
        and observed.node
        and observed.node.ready
        and not reclaimed
    ):
        return None  # A cloud may report a failed operation on a machine that still runs its pods.
    if machine.cause or (isinstance(machine, Gone) and not confirmed_gone(claim, observed, now)):
        return machine.cause
    if _is_stopped(observed):
        return LaunchFailure(Reason.MACHINE_LOST, "the machine has stopped, and the vendor gives no cause")
    if claim.status.capacity_type == CapacityType.SPOT and not observed.manages_nodes:
        return LaunchFailure(
            Reason.RECLAIMED, "the spot machine is gone, so the cloud has probably taken it back"
        )
    return LaunchFailure(Reason.MACHINE_LOST, "the machine is gone, and the vendor gives no cause")


def _registered(claim: GPUNodeClaim, node: Node, observed: Observed) -> bool:
    """Return True if the Node has been given the claim's labels and taints, by Karpenter or by gpupool."""
    labelled = node.labels.get(labels.CLAIM_UID) == claim.machine_uid
    if not observed.manages_nodes:
        return labelled and labels.REGISTERED in node.annotations
    # The label alone does not decide: the kubelet may set it before Karpenter has seen the Node, and
    # nothing restores it if it is removed later.
    return (labelled or claim.has_condition(REGISTERED)) and all(
        taint.key != _UNREGISTERED_TAINT for taint in node.taints
    )


def _observed(
    claim: GPUNodeClaim, observed: Observed, node: Node | None, now: datetime
) -> GPUNodeClaimStatus:
    """Return the claim's status, updated with what the vendor and the registered Node now report."""
    status, machine = claim.status, observed.machine if isinstance(observed.machine, Machine) else None
    attempt = status.attempt
    assert attempt and status.gpus
    gpus = replace(status.gpus, allocatable=node.allocatable.get(status.gpus.resource, 0) if node else 0)
    # Keep the highest price while a late stock-out could still move the claim to a more expensive zone.
    if node or (
        status.launched_at is None and not observed.zones_error and attempt.number >= len(observed.zones)
    ):
        status = _at_price_of_zone(claim, status, observed)
    status = replace(status, launched_at=status.launched_at or attempt.at)
    status = with_machine(status, machine, now) if machine else status
    return replace(status, gpus=gpus, node=node_status(status.node, machine, node))


def _at_price_of_zone(
    claim: GPUNodeClaim, status: GPUNodeClaimStatus, observed: Observed
) -> GPUNodeClaimStatus:
    """Return the status with its price lowered to that of the machine's zone, if that zone is cheaper.

    The price never rises above what the budget reserved, and is fixed once the Node has registered.
    """
    cheaper = observed.price and status.price and observed.price.usd_per_hour < status.price.usd_per_hour
    return (
        replace(status, price=observed.price) if cheaper and not claim.has_condition(REGISTERED) else status
    )


def _mismatch(claim: GPUNodeClaim, observed: Observed) -> LaunchFailure | None:
    """Return a failure if the machine's region, type or capacity type is not the one that was priced.

    The check ends when the Node registers, because a reserved machine rightly becomes on-demand when its
    reservation ends.
    """
    machine = observed.machine
    if claim.has_condition(REGISTERED) or not isinstance(machine, Machine) or observed.vendor is None:
        return None
    region = machine.region or (observed.node and observed.node.labels.get(labels.REGION))
    facts = (
        ("region", observed.vendor.spec.region, region),
        ("type", claim.spec.instance_type, machine.instance_type),
        ("capacity type", str(claim.status.capacity_type), machine.capacity_type),
    )
    for what, priced, arrived in facts:
        if arrived and arrived.casefold() != priced.casefold():
            advice = "Check the GPUVendor against the cluster."
            message = f"the machine's {what} is {arrived}, but {priced} was priced. {advice}"
            return Misconfigured(message).cause
    return None


def _missing_devices(claim: GPUNodeClaim, gpus: GPUs, node: Node) -> str | None:
    """Return what the Node shows of a device that it has too few of, or None if it has them all.

    Extra resources are awaited only at first. A node that loses one later can still run other GPU pods.
    """
    if gpus.allocatable < (gpus.expected or 1):
        return f"{gpus.allocatable} of {gpus.expected or 'its'} {gpus.resource}"
    awaited = () if claim.has_condition(INITIALIZED) else claim.spec.extra_resources
    return next((f"no {name}" for name in awaited if not node.allocatable.get(name)), None)


def _health(claim: GPUNodeClaim, gpus: GPUs, node: Node | None, *, registered: bool) -> _Health:
    """Return how far the claim's Node has come towards Ready, and what it still lacks."""
    lost = Reason.MACHINE_LOST if claim.has_condition(INITIALIZED) else Reason.JOIN_TIMEOUT
    if node is None and claim.has_condition(REGISTERED):
        return _Health(LAUNCHED, "NodeNotFound", "the Node has been deleted", Reason.MACHINE_LOST)
    if node is None:
        return _Health(LAUNCHED, "NodeNotFound", "the machine runs, but has not joined the cluster")
    if not registered:
        message = f"Node {node.name} has joined, but has not been given the claim's labels and taints"
        return _Health(LAUNCHED, "NodeNotRegistered", message, lost)
    if not node.ready or node.deleting:
        return _Health(REGISTERED, "NodeNotReady", f"Node {node.name} is not Ready", lost)
    startup = {(taint.key, taint.effect) for taint in claim.spec.startup_taints}
    left = [taint.key for taint in node.taints if (taint.key, taint.effect) in startup]
    if left and not claim.has_condition(INITIALIZED):
        return _Health(REGISTERED, "StartupTaints", f"Node {node.name} still has the taint {left[0]}")
    if shown := _missing_devices(claim, gpus, node):
        message = (
            f"Node {node.name} shows {shown}. Does the device plugin run there, and tolerate its taints?"
        )
        return _Health(REGISTERED, "GPUsMissing", message, Reason.GPUS_MISSING)
    unknown = "The catalogue does not know this type and spec.gpuCount is not set, so one GPU was enough."
    return _Health(READY, READY, unknown if gpus.expected is None else "")
