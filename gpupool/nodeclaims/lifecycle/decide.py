"""Chooses a claim's next step, as a pure function of what was observed.

A restart between two steps therefore loses nothing.
"""

from dataclasses import replace
from datetime import datetime

from gpupool.api import labels
from gpupool.api.claim import GPUNodeClaim
from gpupool.nodeclaims.lifecycle.admission import admit
from gpupool.nodeclaims.lifecycle.adoption import hand_back, recover
from gpupool.nodeclaims.lifecycle.health import reconcile_launched
from gpupool.nodeclaims.lifecycle.launch import await_machine
from gpupool.nodeclaims.lifecycle.status import with_missed_machine, with_phase
from gpupool.nodeclaims.lifecycle.steps import Action, Observed, Step
from gpupool.nodeclaims.lifecycle.termination import finalize
from gpupool.vendors.protocol import Machine, State


def decide(claim: GPUNodeClaim, observed: Observed, now: datetime) -> Step:
    """Return the status to write for the claim, the action to take after that, and when to requeue."""
    step = _step(claim, observed, now)
    return replace(step, status=with_phase(claim, step.status))


def _step(claim: GPUNodeClaim, observed: Observed, now: datetime) -> Step:
    """Pass the claim to the function that handles its stage of the life cycle, and return the step."""
    status, attempt = claim.status, claim.status.attempt
    if status.ended_at:
        return Step(status, Action.REMOVE_FINALIZER)
    if labels.HANDED_BACK in claim.metadata.annotations:
        return hand_back(claim, now)
    if not claim.deleting and labels.MACHINE_FINALIZER not in claim.metadata.finalizers:
        return Step(status, Action.ADD_FINALIZER)
    status = with_missed_machine(status, observed.machine, observed.node, now)
    claim = replace(claim, status=status)
    if recovery := recover(claim, observed, now):
        return recovery
    if claim.ending:
        return finalize(claim, observed, now)
    if attempt is None:
        return admit(claim, observed, now)
    runs = isinstance(observed.machine, Machine) and observed.machine.state == State.RUNNING
    if (status.launched_at or runs) and not attempt.refused:
        return reconcile_launched(claim, observed, now)
    return await_machine(claim, attempt, observed, now)
