"""The release buys a fleet, and the working tree takes it over without disturbing it."""

import json
from decimal import Decimal

import pytest

from gpupool.pools.annotations import launched_with
from gpupool.sandbox.cloud import Boot
from tests.e2e.kit import manifests
from tests.e2e.pools.kit import HOUR, MINUTE, SECOND, only, runs, says, status
from tests.pricing.sources.fake_clouds import FakeClouds
from tests.pricing.sources.replies import bulk_csv, product, spot_feed

POD = {
    "nodeSelector": {"gpupool.io/gpu-model": "A10G"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
}


def one_for_each_node(app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "kubernetes.io/hostname"}
    return POD | {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


# Three shapes of pod, any of which would fit on the node that is bought for another.
WAITING = {
    "first": POD,
    "second": one_for_each_node("second"),
    "third": POD | {"cpu": "2"},
}


async def served_prices(world):
    _, text = await world.controller.get("/api/v1/offers?region=us-east-1&instance_type=g5.xlarge")
    return {(offer["usd_per_hour"], offer["source"]) for offer in json.loads(text)["offers"]}


async def buy_a_fleet(world):
    """Leave two busy nodes, the cost of one that has ended, and three nodes whose GPUs are yet to appear."""
    await world.pool(preferences=[only("g5.xlarge")], budget={"perHour": "20"}, idleTimeout="1m")
    await world.deployment("web", 2, **one_for_each_node("web"))
    (job,) = await world.pods(1, "job", **POD)
    assert any(toleration.get("tolerationSeconds") for toleration in job["spec"]["tolerations"])
    await runs(world, 3)
    await world.until(lambda: all(claim.phase == "Ready" for claim in world.claims.all()))
    await world.advance(HOUR)
    await world.delete(job)
    await world.until(lambda: len(world.claims.all()) == 2 and status(world).ledger.quarter, step=10 * SECOND)
    world.cloud.boot = Boot(gpus_appear=None)
    for count, (app, shape) in enumerate(WAITING.items(), start=1):
        await world.pods(1, app, **shape)
        await world.until(lambda count=count: sum(node.unschedulable for node in world.nodes()) == count)


@pytest.mark.long
async def test_an_upgrade_keeps_the_fleet_the_spend_and_the_price_cache(release, world, monkeypatch):
    monkeypatch.delenv("GPUPOOL_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    world.skip_to_morning()
    await world.vendor(budget={"perHour": "50"})
    refreshed = ("1.111", "AWS bulk price file")
    with FakeClouds() as clouds:
        clouds.data["index.csv"] = bulk_csv([product("g5.xlarge", "1.111")])
        clouds.data["spot.json"] = spot_feed([("g5.xlarge", "0.4")])
        old = await release.start_controller(world, "--anonymous", *clouds.options())

        async def has_refreshed():
            return refreshed in await served_prices(world)

        await world.until(has_refreshed)
        await buy_a_fleet(world)
        assert await old.stop() == 0
    await world.settle()
    machines, attempts, ledger = world.cloud.live(), len(world.cloud.attempts), status(world).ledger
    claims = {claim.uid: (claim.spec, claim.usd_per_hour) for claim in world.claims.all()}
    web, spent = {(pod.uid, pod.node_name) for pod in world.running("web")}, status(world).spend.day
    assert ledger.quarter
    assert spent >= Decimal("3.33")

    # The first pod is replaced by the youngest, so that the pods' ages no longer give away their nodes.
    await world.delete(world.all_pods.get("default/first-0"))
    await world.until(lambda: not world.all_pods.get("default/first-0"))
    await world.pods(1, "first", **WAITING["first"])
    await world.until(lambda: world.all_pods.get("default/first-0").waiting)

    await world.start(prices=[])
    assert await has_refreshed()
    for count, (app, machine) in enumerate(zip(WAITING, machines[2:], strict=True), start=3):
        world.cloud.alter(machine, gpus_appear=0 * SECOND)
        await runs(world, count)
        assert [pod.node_name for pod in world.running(app)] == [machine.node_name]
    # The release recorded no hashes. Even when told to replace drifted nodes, the pool finds none.
    await world.edit(manifests.pool(), disruption={"drift": "Replace"})
    await world.advance(20 * MINUTE, 5 * MINUTE)
    await world.until(lambda: all("nodeClass" in launched_with(claim) for claim in world.claims.all()))
    assert [claim.name for claim in world.claims.all() if claim.has_condition("Drifted")] == []

    assert (world.cloud.live(), len(world.cloud.attempts)) == (machines, attempts)
    assert {claim.uid: (claim.spec, claim.usd_per_hour) for claim in world.claims.all()} == claims
    assert {(pod.uid, pod.node_name) for pod in world.running("web")} == web
    assert status(world).ledger.quarter == ledger.quarter
    assert status(world).spend.day >= spent

    # The spend is in the ledger now, and outlasts the pool.
    await world.delete(world.pools.get("pool"))
    await world.until(lambda: not world.pools.all(), step=10 * SECOND)
    (line,) = json.loads((await world.gpupool("cost", "--by", "pool", "-o", "json")).stdout)["spend"]
    assert line["name"] == "pool"
    assert Decimal(line["unattributed"]) >= spent
    await world.pool(preferences=[only("g5.xlarge")], budget={"perMonth": str(spent)})
    await world.until(lambda: status(world).spend and status(world).spend.month == Decimal(line["total"]))
    await says(world, "BudgetSpent")
    assert (await world.scrape()).value("gpupool_spend_dollars", period="day") > spent
