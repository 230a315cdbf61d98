"""A restore from backup launches nothing and terminates nothing."""

from datetime import timedelta

import pytest

from gpupool.api.claim import GPUNodeClaim
from gpupool.api.pool import GPUPool
from gpupool.api.vendor import GPUVendor
from tests.e2e.kit.backup import lose, restore
from tests.e2e.kit.direct import direct_vendor
from tests.e2e.kit.world import kind_of
from tests.vendors.rigs import DIRECT_RIGS

MINUTE = timedelta(minutes=1)
CLAIM, POOL, VENDOR = GPUNodeClaim.KIND, GPUPool.KIND, GPUVendor.KIND
ON_SPOT = {"key": "kubernetes.azure.com/scalesetpriority", "operator": "Exists"}


async def all_ready(world, count):
    await world.until(
        lambda: [claim.phase for claim in world.claims.all()] == ["Ready"] * count,
        timeout=40,
        step=timedelta(seconds=5),
    )


async def survives_each_restore(world, vendor, instance_type):
    price = world.cloud.type(instance_type).price("on-demand")
    pool = await world.pool(
        preferences=[{"vendor": vendor, "instanceTypes": [instance_type]}],
        capacity={"min": {"gpus": 2}},
        budget={"perHour": str(2 * price)},
        template={"readyTimeout": "100h"},
    )
    await world.edit(
        {**pool, "kind": "GPUVendor", "metadata": {"name": vendor}}, budget=pool["spec"]["budget"]
    )
    await all_ready(world, 2)
    await world.pods(2, tolerations=[ON_SPOT])
    await world.until(lambda: len(world.running()) == 2)

    restores = [  # A backup from the first release has none of the annotations.
        ((CLAIM, POOL, VENDOR), {}),
        ((CLAIM, POOL, VENDOR), {"annotations": False}),
        ((CLAIM, POOL, VENDOR), {"annotations": False, "status": True}),
        ((POOL, VENDOR), {}),
    ]
    for kinds, options in restores:
        await world.controller.stop()
        backup = await lose(world, CLAIM, POOL, VENDOR)
        await restore(world, [raw for raw in backup if kind_of(raw) in kinds], **options)
        await world.controller.start()
        await all_ready(world, 2)
        await world.until(lambda: world.vendors.get(vendor).status.committed_per_hour == 2 * price)
        await world.advance(12 * MINUTE)
        assert [machine.running for machine in world.cloud.ledger] == [True, True], (kinds, options)
        assert [claim.usd_per_hour for claim in world.claims.all()] == [price, price]
    assert len(world.running()) == 2

    await world.delete(pool)
    await world.until(lambda: not (world.claims.all() or world.fleet()), timeout=40, step=MINUTE)


async def test_a_pool_on_karpenter_survives_each_kind_of_restore(world):
    await world.start()
    await world.vendor()
    await survives_each_restore(world, "aws", "g5.xlarge")


@pytest.mark.parametrize("back_end", DIRECT_RIGS)
@pytest.mark.long
async def test_a_pool_on_a_direct_vendor_survives_each_kind_of_restore(world, back_end):
    async with direct_vendor(world, DIRECT_RIGS[back_end]) as rig:
        await survives_each_restore(world, "cloud", rig.INSTANCE_TYPE)
        assert rig.leftovers() == []


@pytest.mark.parametrize("annotations", [True, False], ids=["annotated", "from the first release"])
async def test_a_claim_that_is_deleted_right_after_its_restore_takes_its_machine_with_it(world, annotations):
    await world.start()
    await world.vendor()
    claim = await world.claim("job")
    await world.phase("job", "Ready")
    await world.controller.stop()
    await restore(world, await lose(world, CLAIM), annotations=annotations)
    await world.delete(claim)
    await world.until(lambda: (restored := world.claims.get("job")) and restored.deleting)
    await world.controller.start()
    await world.until(lambda: not world.claims.all(), step=timedelta(seconds=5))
    assert [machine.running for machine in world.cloud.ledger] == [False]


async def test_a_busy_orphan_counts_against_the_budget_and_goes_once_it_is_idle(world):
    await world.start()
    await world.vendor(budget={"perHour": "1.50"})
    await world.claim("lost")
    await world.phase("lost", "Ready")
    (pod,) = await world.pods(1, pool=None)
    await world.until(world.running)
    await lose(world, CLAIM)
    await world.claim("next")
    await world.until(lambda: world.events("aws", "OrphanKept"), step=5 * MINUTE)
    assert world.claims.get("next").condition("Ready").reason == "OverBudget"
    assert str(world.vendors.get("aws").status.unclaimed_per_hour) == "1.006"

    await world.delete(pod)
    await world.phase("next", "Ready", step=MINUTE)
    assert world.cloud.peak(lambda machine: 1) == 1


async def test_the_claims_of_a_vanished_pool_are_reported_and_released_once_idle(world):
    await world.start()
    await world.vendor()
    await world.pool(
        preferences=[{"vendor": "aws", "instanceTypes": ["g5.xlarge"]}], capacity={"min": {"gpus": 2}}
    )
    await all_ready(world, 2)
    await world.pods(1)
    await world.until(world.running)
    await world.controller.stop()
    await lose(world, POOL)
    await world.controller.start()
    await world.until(lambda: world.events(reason="PoolNotFound"))
    await world.until(lambda: len(world.claims.all()) == 1, step=5 * MINUTE)
    await world.advance(10 * MINUTE)
    assert (len(world.fleet()), len(world.running())) == (1, 1)
