"""What goes wrong. Each fault takes the run, and returns False if it found nothing to strike."""

import asyncio
from datetime import timedelta
from decimal import Decimal

from gpupool.api import labels
from gpupool.api.claim import GPUNodeClaim
from gpupool.api.ledger import GPULedger
from gpupool.api.pool import GPUPool
from gpupool.api.vendor import GPUVendor
from gpupool.kube.kinds import NODE, NODE_CLAIM
from gpupool.sandbox.cloud import Boot
from tests.e2e.faults.audit import IMAGE
from tests.e2e.kit import backup, manifests
from tests.ledger.kit import budget_json

FAULTS = {}
NEED_SIMULATION = set()  # These steer the simulated Karpenter, or would wait minutes for the real one.
_RESOURCES = (None, None, "gpunodeclaims", "gpupools", "gpuvendors", "nodeclaims", "nodes", "pods")


def fault(weight, *, simulated=False):
    def register(function):
        FAULTS[function] = weight
        if simulated:
            NEED_SIMULATION.add(function)
        return function

    return register


# The controller


@fault(2)
async def kill(run):
    """SIGKILL just after one of its next writes, whose reply it never gets. It is then restarted."""
    leader = await run.leader()
    run.world.proxy.after_write(run.random.randint(1, 6), leader.kill)


@fault(1)
async def failover(run):
    await (await run.leader()).stop()


@fault(0.15)
async def frozen_leader(run):
    """Frozen in the middle of its work, and thawed only once the other has taken over."""
    leader = await run.leader()
    await run.change_demand()
    await asyncio.sleep(run.random.uniform(0, 0.3))
    leader.freeze()
    with run.real_time():
        await run.leader(but=leader)
    leader.thaw()


# The API server


@fault(0.3)
async def api_server_restart(run):
    with run.real_time():
        await run.world.restart_apiserver()
        await run.leader()


@fault(14)
async def api_error(run):
    status = run.random.choice([409, 429, 500, 503])
    verb = "patch" if status == 409 else run.random.choice(["write", "write", "read"])
    return run.world.proxy.fail(status, verb, run.random.choice(_RESOURCES), skip=run.random.randint(0, 2))


@fault(10)
async def lost_api_reply(run):
    return run.world.proxy.lose_reply("write", run.random.choice(_RESOURCES), skip=run.random.randint(0, 2))


@fault(6)
async def expired_watch(run):
    run.world.proxy.expire_watches(run.random.choice(_RESOURCES))


@fault(5)
async def stale_cache(run):
    run.world.proxy.delay_watches(run.random.uniform(0.1, 0.8), run.random.choice(_RESOURCES))


@fault(0.6)
async def restore(run):
    """Our objects are lost and come back with new UIDs, with or without their status."""
    world = run.world
    with run.real_time():
        await run.stop_controllers()
        await run.handovers.interrupt()
        await world.settle()
        run.audit.lose_deletions()
        run.audit.restoring = True
        saved = await backup.lose(world, GPUNodeClaim.KIND, GPUPool.KIND, GPUVendor.KIND, GPULedger.KIND)
        # Without its status a claim takes its launch time from Karpenter, whose real clock is years behind.
        await backup.restore(world, saved, status=run.random.random() < 0.5 or run.real_karpenter)
        await world.settle()
        run.audit.restoring = False
        await run.leader()


# Karpenter


@fault(1)
async def karpenter_restart(run):
    run.world.karpenter.pause()
    await asyncio.sleep(run.random.uniform(0, 0.5))
    run.world.karpenter.resume()


# The cloud


@fault(3)
async def spot_prices_change(run):
    run.audit.market.move_to(Decimal(run.random.choice(["0.5", "1", "1.5", "2"])))


@fault(8)
async def cloud_error(run):
    fake, kind = run.rig.fake, run.random.choice(["internal", "throttled", "lost", "lost"])
    how = {"lose_reply": True} if kind == "lost" else {"reply": fake.error(kind)}
    return fake.at(run.random.randint(1, 2), run.random.choice([".*", run.rig.LAUNCH_CALL]), **how)


@fault(5)
async def stock_out(run):
    on_karpenter = [] if run.real_karpenter else ["*", "us-east-1a"]  # The kwok provider refuses nothing.
    zone = run.random.choice([*run.rig.ZONES, *on_karpenter])
    run.world.cloud.sell_out(zone=zone, capacity_type=run.random.choice(["spot", "spot", "*"]))


@fault(2, simulated=True)
async def lost_events(run):
    run.world.karpenter.faults.events_take = None
    run.world.cloud.sell_out("g*", capacity_type="spot")


@fault(4, simulated=True)
async def bad_boot(run):
    run.world.cloud.next_boots.append(
        run.random.choice([Boot(joins=None), Boot(gpus_appear=None), Boot(ready=None)])
    )


@fault(6)
async def reclaim(run):
    if not (machine := run.victim(lambda candidate: candidate.capacity_type == "spot")):
        return False
    if run.on_karpenter(machine) and run.real_karpenter:  # This is how it handles an interruption notice.
        return bool(await run.world.client.delete(NODE_CLAIM, machine.owner))
    if run.on_karpenter(machine):
        return await run.world.karpenter.reclaim(machine, notice=run.random.random() < 0.7)
    with run.rig.fake.lock:
        return run.rig.reclaim(machine)


@fault(2, simulated=True)
async def dead_node(run):
    if not (machine := run.victim()):
        return False
    run.audit.unhealthy.add(machine)
    return run.world.cloud.alter(machine, ready=None)


@fault(3)
async def gpus_lost(run):
    """The device plugin fails on up to three nodes at once. Their pods keep running."""
    machines = [machine for _ in range(3) if (machine := run.victim())]
    for machine in machines:
        run.audit.unhealthy.add(machine)
        run.world.cloud.alter(machine, gpus=0)
    return bool(machines)


# People


@fault(3)
async def node_deleted(run):
    return bool(machine := run.victim()) and bool(await run.world.client.delete(NODE, machine.node_name))


@fault(3)
async def node_claim_deleted(run):
    machine = run.victim(run.on_karpenter)
    return bool(machine) and bool(await run.world.client.delete(NODE_CLAIM, machine.owner))


@fault(3, simulated=True)
async def blocked_drain(run):
    """A claim is deleted while a disruption budget holds its pods."""
    if not (machine := run.victim(lambda candidate: labels.POOL in candidate.labels)):
        return False
    pool = machine.labels[labels.POOL]
    if pool not in run.budgets:
        run.budgets[pool] = await run.world.create(manifests.disruption_budget(pool))
    return await run.world.delete(manifests.claim(machine.claim))


@fault(4)
async def pool_edited(run):
    name = run.random.choice(list(run.pools))
    cap = run.caps[labels.POOL, name].set(run.prices[name] * run.random.randint(2, 6))
    await run.world.edit(
        run.pools[name], budget={"perHour": str(cap)}, idleTimeout=run.random.choice(["0s", "2m"])
    )


@fault(4)
async def vendor_edited(run):
    name, pool = run.random.choice([("aws", "karpenter"), ("cloud", "direct")])
    cap = run.caps[labels.VENDOR, name].set(run.prices[pool] * run.random.randint(3, 8))
    grace = timedelta(minutes=run.random.randint(1, 5))
    await run.world.edit(
        run.vendors[name], budget={"perHour": str(cap)}, terminationGracePeriod=f"{grace.seconds}s"
    )


@fault(2)
async def image_changed(run):
    """Every node of a pool drifts, and the pool replaces them one at a time."""
    name = run.random.choice(list(run.pools))
    run.audit.images[name] = image = str(run.random.getrandbits(32))
    policy = {"drift": "Replace", "maxNodes": "1"}
    await run.world.edit(run.pools[name], template={"labels": {IMAGE: image}}, disruption=policy)


@fault(2, simulated=True)
async def handover(run):
    """`gpupool adopt` or its undo starts, and goes on while the next faults strike."""
    await run.handovers.turn(not run.handovers.adopting)


@fault(3)
async def team_budget_edited(run):
    """The team that owns every pod gets a cap, which often binds before those of the pools do."""
    cap = {"perHour": str(sum(run.prices.values()) * run.random.randint(1, 6))}
    if "team" in run.budgets:
        await run.world.edit(run.budgets["team"], **cap)
    else:
        everyone = {"matchLabels": {"kubernetes.io/metadata.name": "default"}}
        budget = budget_json("team")
        budget["spec"] = {"namespaceSelector": everyone, **cap}
        run.budgets["team"] = await run.world.create(budget)
