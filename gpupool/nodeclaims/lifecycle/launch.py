"""Decides the next step of a claim that has a recorded launch attempt, but no running machine yet."""

from dataclasses import replace
from datetime import datetime, timedelta

from gpupool.api.claim import READY, Attempt, GPUNodeClaim, GPUNodeClaimStatus, Reason
from gpupool.api.values import format_duration
from gpupool.nodeclaims.lifecycle.admission import asked, launch
from gpupool.nodeclaims.lifecycle.status import (
    VENDOR_ERROR,
    failed,
    failure,
    is_of_attempt,
    set_conditions,
    with_machine,
    with_vendor_error,
)
from gpupool.nodeclaims.lifecycle.steps import Action, Observed, Step, next_poll
from gpupool.nodeclaims.lifecycle.termination import confirmed_gone, terminate_step, without_vendor
from gpupool.vendors.errors import FailureScope, LaunchFailure
from gpupool.vendors.protocol import Gone, Machine, State

_BACKOFF = timedelta(minutes=3)


def await_machine(claim: GPUNodeClaim, attempt: Attempt, observed: Observed, now: datetime) -> Step:
    """Return the next step of a launch in progress: poll, repeat the call, try the next zone, or fail."""
    status, machine = claim.status, observed.machine
    deadline = (status.admitted_at or attempt.at) + claim.spec.ready_timeout
    if isinstance(machine, Machine) and machine.launch_timeout:
        deadline = min(deadline, attempt.at + machine.launch_timeout)
    if now >= deadline:
        return _time_out(claim, attempt, observed, deadline, now)
    poll = min(next_poll(attempt.at, now), deadline)
    if observed.vendor is None:
        return Step(without_vendor(claim, status, now), requeue_at=deadline)
    if attempt.refused:
        return _try_next_zone(claim, attempt, observed, now)
    if machine is None:
        return Step(
            with_vendor_error(status, observed.vendor_error, now) if observed.vendor_error else status,
            requeue_at=poll,
        )
    if isinstance(machine, Machine) and machine.state == State.REQUESTED:
        # A watch would tell of a NodeClaim that has gone, so it needs no second write. A cloud may not.
        if machine.ref.handle or not observed.manages_nodes:
            status = with_machine(status, machine, now)
        if machine.cause:
            status = set_conditions(status, None, "LaunchFailing", machine.cause.message, now)
        elif _last_error(claim):
            status = asked(status, attempt, now)
        return Step(status, requeue_at=deadline if observed.manages_nodes else poll)
    if machine.cause:
        return refuse(claim, machine.cause, observed, now)
    if not attempt.accepted_at and (isinstance(machine, Gone) or machine.is_leftover):
        if is_of_attempt(observed.node, attempt):  # So the call did create a machine.
            return Step(status, requeue_at=poll)
        return _repeat(claim, attempt, observed, deadline, now)
    if isinstance(machine, Gone) and not confirmed_gone(claim, observed, now):
        return Step(status, requeue_at=poll)
    message = "the launch was accepted, but the machine is gone or stopped, and the vendor gives no cause"
    return refuse(
        claim,
        LaunchFailure(Reason.UNKNOWN, message, None, FailureScope.OFFER_IN_ZONE, _BACKOFF),
        observed,
        now,
    )


def refuse(claim: GPUNodeClaim, cause: LaunchFailure, observed: Observed, now: datetime) -> Step:
    """Return the step that records the current attempt as refused.

    The claim fails, unless the cause is a stock-out in one zone and another zone may be left to try.
    """
    attempt = claim.status.attempt
    assert attempt
    zonal = (
        cause.reason == Reason.OUT_OF_STOCK and cause.scope is not None and FailureScope.ZONE in cause.scope
    )
    if observed.typo_hint:  # Karpenter reports a type that does not exist as a stock-out.
        unknown = f"the catalogue has no {claim.spec.instance_type}.{observed.typo_hint}"
        cause = replace(cause, message=f"{unknown} The vendor says: {cause.message}")
    tried_all = zonal and 1 < attempt.number == len(observed.zones)
    refusal = failure(claim, cause, observed.hardware, None if tried_all else attempt.zone, now)
    status = replace(claim.status, attempt=replace(attempt, refused=refusal))
    if cause.reason in (Reason.OUT_OF_STOCK, Reason.QUOTA_EXCEEDED):  # However late, nothing was billed.
        status = _never_launched(status)
    if zonal and (observed.zones_error or attempt.number < len(observed.zones)):
        return Step(set_conditions(status, None, refusal.reason, f"{attempt.zone}: {refusal.message}", now))
    return Step(failed(status, refusal, now))


def _never_launched(status: GPUNodeClaimStatus) -> GPUNodeClaimStatus:
    """Return the status without its launch time, node and true conditions, so that nothing is billed."""
    conditions = tuple(condition for condition in status.conditions if not condition.is_true)
    return replace(status, launched_at=None, node=None, conditions=conditions)


def _try_next_zone(claim: GPUNodeClaim, attempt: Attempt, observed: Observed, now: datetime) -> Step:
    """Clean up after a refused attempt, and then launch in the next zone, or fail if none is left.

    Machine names and idempotency tokens do not prevent duplicates across zones, so whatever the last attempt
    created must be gone first.
    """
    assert attempt.refused
    if not confirmed_gone(claim, observed, now):
        return terminate_step(claim, claim.status, observed, attempt.refused.at, now)
    if observed.zones_error:
        status = with_vendor_error(claim.status, observed.zones_error, now)
        return Step(status, requeue_at=next_poll(attempt.refused.at, now))
    if attempt.number >= len(observed.zones) or observed.vendor is None or observed.vendor.deleting:
        return Step(failed(claim.status, attempt.refused, now))
    return launch(claim.status, attempt.number + 1, observed, now)


def _repeat(
    claim: GPUNodeClaim, attempt: Attempt, observed: Observed, deadline: datetime, now: datetime
) -> Step:
    """Return the step that repeats, with back-off, a launch call whose request or reply was lost.

    The repeated call is idempotent: it adopts the machine if the first call did create one.
    """
    if observed.vendor is None or observed.vendor.deleting:
        cause = LaunchFailure(Reason.MISCONFIGURED, f'GPUVendor "{claim.spec.vendor}" is being deleted')
        return Step(failed(claim.status, failure(claim, cause, None, None, now), now))
    due = attempt.at + timedelta(seconds=min(2 ** (attempt.calls - 1), 60))
    if now < due:
        return Step(claim.status, requeue_at=min(due, deadline))
    return Step(
        replace(claim.status, attempt=replace(attempt, at=now, calls=attempt.calls + 1)), Action.LAUNCH
    )


def _time_out(
    claim: GPUNodeClaim, attempt: Attempt, observed: Observed, deadline: datetime, now: datetime
) -> Step:
    """Return the step that fails a claim which has no machine by its deadline, with the best known cause."""
    if attempt.refused:
        return Step(failed(claim.status, attempt.refused, now))
    waited = format_duration(deadline - (claim.status.admitted_at or attempt.at))
    last = _last_error(claim) or _no_answer(observed)
    timed_out = LaunchFailure(
        Reason.LAUNCH_TIMEOUT,
        f"no machine arrived within {waited}: {last}",
        None,
        FailureScope.OFFER_IN_ZONE,
        _BACKOFF,
    )
    cause = (observed.machine and observed.machine.cause) or timed_out
    return Step(failed(claim.status, failure(claim, cause, observed.hardware, attempt.zone, now), now))


def _last_error(claim: GPUNodeClaim) -> str | None:
    """Return the vendor error that the claim's Ready condition reports, if it reports one."""
    ready = claim.condition(READY)
    return ready.message if ready and ready.reason == VENDOR_ERROR else None


def _no_answer(observed: Observed) -> str:
    """Return a hint for a launch that timed out without any error."""
    return "is Karpenter running?" if observed.manages_nodes else "the cloud has not finished the launch"
