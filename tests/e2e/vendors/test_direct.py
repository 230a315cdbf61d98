"""The direct vendors under the real controller: a real API server, the real SDKs, and the fake clouds.

By default one machine's life is interrupted once at each kind of call. With EXHAUSTIVE=1, which takes
minutes, a new machine's life is also interrupted at its first call, another's at its second, and so on.
"""

import asyncio
import json
import logging
import math
import os
from datetime import timedelta
from itertools import count

import pytest

from gpupool.api import labels
from gpupool.api.claim import GPUNodeClaim, Reason
from gpupool.api.vendor import GPUVendor
from gpupool.clouds.access import PLACEHOLDER
from gpupool.kube.errors import ApiError
from tests.e2e.kit import manifests
from tests.e2e.kit.direct import direct_vendor
from tests.vendors.ec2 import test_vendor as ec2
from tests.vendors.gce import test_vendor as gce
from tests.vendors.rigs import DIRECT_RIGS
from tests.vendors.rigs.base import JOIN_TOKEN, OTHER_CLUSTER_ID, TEMPLATE

STEP = timedelta(seconds=40)
GRACE = timedelta(minutes=10)
EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))


@pytest.fixture(params=DIRECT_RIGS)
async def rig(request, world):
    async with direct_vendor(world, DIRECT_RIGS[request.param]) as rig:
        yield rig


async def claim(world, rig, name, **spec):
    # The clock runs on while an SDK is busy, so no deadline may be near.
    return await world.claim(name, rig.INSTANCE_TYPE, vendor="cloud", readyTimeout="100h", **spec)


async def until(world, check, step=STEP):
    """Restarts the controller whenever it has been killed."""
    __tracebackhide__ = True
    while True:
        await world.until(lambda: world.controller.killed or check(), step=step)
        if not world.controller.killed:
            return
        await world.controller.restart()


async def ready(world, *names):
    await until(world, lambda: all(world.claims.get(name).phase == "Ready" for name in names))


async def released(world, rig, *claims):
    await world.delete(*claims)
    await until(world, lambda: not world.claims.all() and not world.nodes())
    assert rig.leftovers() == []


def killer(world):
    loop = asyncio.get_running_loop()

    async def kill():
        world.controller.kill()

    return lambda: asyncio.run_coroutine_threadsafe(kill(), loop).result()


async def test_a_claim_becomes_ready_and_its_node_is_drained_and_deleted(world, rig, caplog):
    caplog.set_level(logging.DEBUG, "gpupool")
    echo = rig.fake.error("internal", f"Cannot use {TEMPLATE if rig.HAS_BOOTSTRAP else 'it'}")
    rig.fake.at(1, rig.LAUNCH_CALL, reply=echo)
    written = []
    world.claims.subscribe(lambda _, new: written.append(new))
    rig.cloud.sell_out(zone=rig.ZONES[0])
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    wanted = {"team": "ml", "node-role.kubernetes.io/gpu": ""}  # A kubelet may not set the second.
    made = await claim(world, rig, "job", labels=wanted, taints=[taint])
    await ready(world, "job")

    [node], [machine], status = world.nodes(), world.cloud.ledger, world.claims.get("job").status
    assert (status.attempt.number, status.node.zone, machine.zone) == (2, rig.ZONES[1], rig.ZONES[1])
    assert (status.node.name, status.node.provider_id.lower()) == (node.name, machine.provider_id.lower())
    assert status.price.usd_per_hour == machine.usd_per_hour
    assert node.labels.items() >= (wanted | {labels.CLAIM: "job"}).items()
    assert taint in world.raw_nodes.get(node.name)["spec"]["taints"]

    await world.pods(1, "web", pool=None, tolerations=[{"key": taint["key"], "operator": "Exists"}])
    budget = await world.create(manifests.disruption_budget("web", minAvailable=1))
    await world.until(lambda: world.running("web"))
    await world.delete(made)
    await until(world, lambda: "blocks the drain" in world.claims.get("job").condition("Ready").message)
    assert machine.running
    metrics = (await world.scrape()).text
    await released(world, rig, budget)
    assert not world.all_pods.all()

    shown = repr([written, world.vendors.all(), [vars(record) for record in caplog.records]])
    shown += json.dumps(world.events()) + metrics
    assert "Cannot use" in shown
    assert JOIN_TOKEN not in shown
    assert PLACEHOLDER not in shown


async def test_a_reclaimed_stopped_or_vanished_machine_fails_its_claim_and_is_cleared_away(world, rig):
    fates = {
        "reclaimed": ("spot", rig.reclaim, Reason.RECLAIMED),
        "stopped": ("on-demand", rig.stop, Reason.MACHINE_LOST),
        "vanished": ("on-demand", rig.vanish, Reason.MACHINE_LOST),
    }
    for name, (capacity_type, _, _) in fates.items():
        await claim(world, rig, name, capacityType=capacity_type)
    await ready(world, *fates)
    machines = {machine.node_name: machine for machine in world.cloud.ledger}
    for name, (_, befall, _) in fates.items():
        with rig.fake.lock:
            befall(machines[world.claims.get(name).status.node.name])

    await until(
        world, lambda: all(claim.status.ended_at for claim in world.claims.all()) and not world.nodes()
    )
    reasons = {claim.name: claim.status.failure.reason for claim in world.claims.all()}
    assert reasons == {name: reason for name, (_, _, reason) in fates.items()}
    assert (len(world.cloud.ledger), rig.leftovers()) == (3, [])


async def test_a_machine_that_joined_and_went_while_no_controller_ran_is_not_bought_again(world, rig):
    def ready_nodes():
        rig.leftovers()  # A fake cloud moves on only when it is asked something.
        return [node for node in world.nodes() if node.ready]

    rig.fake.at(1, rig.LAUNCH_CALL, lose_reply=True, after=killer(world))
    await claim(world, rig, "job", capacityType="spot")
    await world.until(lambda: world.controller.killed and ready_nodes(), step=STEP)
    with rig.fake.lock:
        rig.reclaim(*world.cloud.ledger)
        world.cloud.terminate(*world.cloud.ledger)
    await world.until(lambda: not ready_nodes(), step=STEP)

    await until(world, lambda: world.claims.get("job").status.ended_at or len(world.cloud.ledger) > 1)
    assert (len(world.cloud.ledger), rig.leftovers(), world.nodes()) == (1, [], [])
    assert world.claims.get("job").status.launched_at


async def test_a_pool_falls_back_after_a_stock_out(world, rig):
    types = (rig.INSTANCE_TYPE, rig.OTHER_TYPES[0])
    rig.cloud.sell_out(types[0])
    pool = await world.pool(
        preferences=[{"vendor": "cloud", "instanceTypes": [name]} for name in types],
        template={"readyTimeout": "100h"},
    )
    await world.pods(1, "web")
    await until(world, world.nodes, step=STEP / 2)
    # The scheduler backs off in real time, and a pool gives up on a node that a pod is slow to land on.
    await until(world, lambda: world.running("web"), step=timedelta(seconds=1))
    assert [machine.type.name for machine in world.cloud.ledger] == [types[1]]
    assert {attempt.zone for attempt in world.cloud.attempts if attempt.refusal} <= set(rig.ZONES)
    assert world.cloud.attempts[0].instance_type == types[0]
    await released(world, rig, pool)


@pytest.mark.parametrize("fault", ["kill", "lost reply"])
@pytest.mark.long
async def test_an_interruption_at_each_kind_of_call_leaves_one_machine_and_then_none(world, rig, fault):
    # Each restart repeats the connection test, whose calls change nothing.
    options = {"after": killer(world), "but": set(rig.fake.calls)} if fault == "kill" else {}
    launching = rig.fake.at_each(**options)
    made = await claim(world, rig, "job")
    await ready(world, "job")
    assert rig.LAUNCH_CALL in launching

    releasing = rig.fake.at_each(**options)
    await released(world, rig, made)
    assert releasing
    assert len(world.cloud.ledger) == 1


if EXHAUSTIVE:

    @pytest.mark.timeout(900)
    @pytest.mark.parametrize("fault", ["kill", "lost reply"])
    async def test_exhaustively_at_each_call_in_turn(world, rig, fault):
        after = killer(world) if fault == "kill" else None
        for n in count(1):
            launching = rig.fake.at(n, lose_reply=True, after=after)
            made = await claim(world, rig, f"job-{n}")
            await ready(world, f"job-{n}")
            rig.fake.heal()
            releasing = rig.fake.at(n, lose_reply=True, after=after)
            await released(world, rig, made)
            rig.fake.heal()
            assert len(world.cloud.ledger) == n
            if not (launching.fired or releasing.fired):
                break


async def test_only_our_orphans_are_swept_and_only_after_a_whole_listing(world, rig):
    for name in ("kept", "orphan", "untagged"):
        await claim(world, rig, name)
    await ready(world, "kept", "orphan", "untagged")
    machines = {machine.node_name: machine for machine in world.cloud.ledger}
    orphan, untagged = (machines[world.claims.get(name).status.node.name] for name in ("orphan", "untagged"))

    await world.controller.stop()
    for name in ("orphan", "untagged"):
        await world.client.patch(GPUNodeClaim.KIND, name, {"metadata": {"finalizers": None}})
        await world.client.delete(GPUNodeClaim.KIND, name)
    rig.tags(untagged).clear()
    await rig.running(rig.vendor(OTHER_CLUSTER_ID), rig.request("foreign", cluster_id=OTHER_CLUSTER_ID))
    world.clock.advance(GRACE)
    rig.fake.page_size = 1
    rig.fake.at(1, rig.LIST_CALL, times=math.inf, reply=rig.fake.error("internal"))
    await world.controller.start()
    failed = rig.fake.calls.count(rig.LIST_CALL)
    await until(world, lambda: rig.fake.calls.count(rig.LIST_CALL) > failed + 4, step=GRACE)
    assert len(world.cloud.live()) == 4
    assert world.claims.get("kept").phase == "Ready"

    rig.fake.heal()
    await until(world, lambda: orphan.ended, step=GRACE)
    await world.advance(2 * GRACE, step=GRACE)
    assert [machine for machine in world.cloud.ledger if not machine.running] == [orphan]


async def test_with_only_karpenter_vendors_no_cloud_sdk_is_imported(world):
    controller = await world.start(process=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    await world.vendor()
    await world.claim("job")
    await world.phase("job", "Ready")
    lines = (line for line in controller.log().splitlines() if line.startswith("import time:"))
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "aiohttp" in packages
    assert packages.isdisjoint({"azure", "boto3", "botocore", "google"})


async def test_the_api_server_refuses_the_ec2_and_gce_configs_that_offline_validation_does(client):
    for name, cases in {"ec2": ec2.BAD_CONFIGS, "gce": gce.BAD_CONFIGS}.items():
        for config, _ in cases:
            with pytest.raises(ApiError, match=f"spec.{name}"):
                await client.create(GPUVendor.KIND, DIRECT_RIGS[name]().manifest(**config))
    await client.create(GPUVendor.KIND, DIRECT_RIGS["gce"]().manifest(labels={"a": ""}, metadata={"b": "c"}))
    with pytest.raises(ApiError, match="would be orphaned"):
        await client.patch(GPUVendor.KIND, "cloud", {"spec": {"gce": {"project": "another"}}})
    await client.create(
        GPUVendor.KIND, DIRECT_RIGS["ec2"]().manifest("aws", disk={}, tags={"Cost center": "7"})
    )
