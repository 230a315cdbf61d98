"""The long fault run: `python -m tests.e2e.faults`."""

import asyncio
import logging
import os
import sys
import time
from collections import Counter
from functools import partial
from tempfile import NamedTemporaryFile

import click

from gpupool.kube.leader import LEASE_DURATION
from tests.e2e.faults.audit import BOOKING, CHECKS, Violation
from tests.e2e.faults.run import fault_run
from tests.e2e.kit.describe import describe
from tests.e2e.kit.site import open_site
from tests.e2e.kit.world import open_world
from tests.real.__main__ import main as build
from tests.real.kit.karpenter import KwokKarpenter, run_karpenter
from tests.real.kit.network import IN_NEW_NAMESPACE, has_only_loopback
from tests.real.kit.site import open_real_site
from tests.vendors.rigs import DIRECT_RIGS

BACK_ENDS = sorted(DIRECT_RIGS)


async def one(site, seed, *, real_karpenter=False, **options):
    karpenter = {"simulate": partial(run_karpenter, KwokKarpenter)} if real_karpenter else {}
    async with open_world(site, **karpenter) as world:
        try:
            return await fault_run(world, seed, real_karpenter=real_karpenter, **options)
        except (AssertionError, Violation):
            if not options.get("sabotage"):
                keep_evidence(world, seed)
            raise


def keep_evidence(world, seed):
    """Write all machines, Events, writes and logs to a file, since the same seed may not fail again."""
    with NamedTemporaryFile("w", prefix=f"gpupool-seed-{seed}-", suffix=".txt", delete=False) as file:
        file.write(describe(world, most=sys.maxsize))
    print(f"the whole record of seed {seed} is in {file.name}", flush=True)


def enter_network_namespace():
    """Run this command again with only loopback, since Karpenter's ports listen on every interface."""
    if not has_only_loopback():
        build(["--build"])
        os.execvp(IN_NEW_NAMESPACE[0], [*IN_NEW_NAMESPACE, *sys.orig_argv])


@click.group()
def main():
    logging.disable(logging.WARNING)  # The simulation's own watches complain when the API server restarts.


@main.command()
@click.option("--first", default=1, help="The first seed.")
@click.option("--seeds", default=20)
@click.option("--faults", default=100, help="The least for each seed.")
@click.option("--real-karpenter", is_flag=True, help="Use Karpenter's kwok provider, not the simulation.")
@click.option("--lease-seconds", default=LEASE_DURATION, help="The other times of the Lease follow this one.")
def long(first, seeds, real_karpenter, **options):
    """Each seed takes the next of the direct vendors."""
    struck, failed = Counter(), []
    if real_karpenter:
        enter_network_namespace()
    with open_real_site() if real_karpenter else open_site() as site:
        for seed in range(first, first + seeds):
            back_end, began = BACK_ENDS[seed % len(BACK_ENDS)], time.monotonic()
            try:
                outcome = asyncio.run(
                    one(site, seed, back_end=back_end, real_karpenter=real_karpenter, **options)
                )
            except (AssertionError, Violation) as error:
                failed.append(seed)
                print(f"seed {seed} ({back_end}) FAILED: {error}", flush=True)
                continue
            struck += outcome.faults
            facts = f"{outcome.faults.total()} faults, {outcome.machines} machines"
            facts += f", spend off by {outcome.spend_error:.3%}"
            print(f"seed {seed} ({back_end}): {facts}, {time.monotonic() - began:.0f} s", flush=True)
    print(f"{seeds - len(failed)} of {seeds} seeds passed, with {struck.total()} faults")
    print(dict(struck.most_common()))
    raise SystemExit(bool(failed))


@main.command()
@click.argument("checks", nargs=-1, type=click.Choice(CHECKS))
def sabotaged(checks):
    """Breaks the controller in one way for each check, which must notice within five seeds."""

    def noticed(site, check):
        for seed in range(1, 6):
            try:
                # In a storm, a booking that never ends would first be caught as an unused node.
                asyncio.run(one(site, seed, faults=0 if check == BOOKING else 40, sabotage=check))
            except Violation as violation:
                print(
                    f"broken for {check!r}, seed {seed}: {str(violation).splitlines()[0][:160]}", flush=True
                )
                if violation.check == check:
                    return True
        return False

    with open_site() as site:
        missed = [check for check in checks or CHECKS if not noticed(site, check)]
    print(f"not noticed: {missed}" if missed else "every check noticed its sabotage")
    raise SystemExit(bool(missed))


main()
