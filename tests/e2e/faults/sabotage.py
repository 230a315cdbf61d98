"""`gpupool run` on a shared clock, broken on purpose as $SABOTAGE says, to show that each check can fail."""

import os
import sys
from importlib import import_module
from pathlib import Path

from gpupool.kube import leader
from tests.e2e.faults.audit import BOOKING, BUSY, CAP, DOUBLE, LEAK, SPEND, UNPLACED, UNUSED

# For each check: a module, some text in it, and what that becomes.
SABOTAGES = {
    LEAK: (
        "gpupool.nodeclaims.lifecycle.termination",
        "status.attempt is None or confirmed_gone(claim, observed, now)",
        "True",
    ),
    DOUBLE: ("gpupool.pools.provisioning.provisioner", "records, list(simulated.values()))", "records, [])"),
    CAP: ("gpupool.nodeclaims.lifecycle.admission", "if vendor.spec.budget is None:", "if True:"),
    SPEND: ("gpupool.ledger.recording", "Cost(billed(", "Cost(2 * billed("),
    UNPLACED: (
        "gpupool.pools.state.pool",
        "if self.pool.spec.paused:",
        "if self.pool.metadata.generation > 1:",
    ),
    BUSY: ("gpupool.health", "if uses_gpu(pod, gpu_resource):", "if False:"),
    UNUSED: (
        "gpupool.nodeclaims.lifecycle.health",
        "if deadline and now >= deadline:",
        "if deadline := None:",
    ),
    BOOKING: ("gpupool.pools.provisioning.groups", "if expired or not", "if not"),
}


def break_code(module_name, text, replacement):
    module = import_module(module_name)
    source = Path(module.__file__).read_text()
    assert text in source, f"{module_name} has changed: update its sabotage"
    exec(compile(source.replace(text, replacement), module.__file__, "exec"), vars(module))


def shorten_lease(seconds):
    """Scale all the Lease's times alike. With the shipped ones, a run mostly waits for dead leaders."""
    share = seconds / leader.LEASE_DURATION
    leader.LEASE_DURATION = seconds
    leader.RENEW_DEADLINE *= share
    leader.RENEW_EVERY *= share
    leader.POLL_EVERY *= share


if __name__ == "__main__":
    shorten_lease(int(os.environ["LEASE_SECONDS"]))
    if sabotage := os.environ["SABOTAGE"]:
        break_code(*SABOTAGES[sabotage])
    import_module("tests.e2e.kit.run_on_clock").run(*sys.argv[1:])
