"""One run: rounds of faults and changing demand, hours of calm between them, and then the reckoning."""

import asyncio
import random
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from gpupool.api import labels
from gpupool.api.claim import GPUNodeClaim
from gpupool.kube.errors import NotFound
from gpupool.kube.kinds import NODE
from gpupool.kube.leader import LEASE_DURATION
from gpupool.sandbox.karpenter.providers import AWS, KWOK
from gpupool.sandbox.nodes import holds
from tests.e2e.faults import handovers, requests
from tests.e2e.faults.audit import BOOKING, BUSY, LEAK, UNPLACED, UNUSED, Audit, Limit, Violation
from tests.e2e.faults.faults import FAULTS, NEED_SIMULATION
from tests.e2e.kit.direct import direct_vendor
from tests.vendors.rigs import DIRECT_RIGS

SPEED = 20
_PODS_AT_THE_END, _WARM = 3, 1


@dataclass(frozen=True)
class Outcome:
    faults: Counter  # Only those that struck.
    machines: int
    spend_error: Decimal


async def fault_run(
    world, seed, *, faults, back_end="ec2", sabotage=None, real_karpenter=False, lease_seconds=LEASE_DURATION
):
    """Raises a Violation if a check fails. The seed fixes the choices, though not the timing."""
    world.clock.set(datetime(2083, 1, 4, tzinfo=UTC))  # Early in a quarter, and ahead of the API server.
    env = {"SABOTAGE": sabotage or "", "LEASE_SECONDS": str(lease_seconds)}
    options = {"process": True, "module": "tests.e2e.faults.sabotage", "env": env}
    async with direct_vendor(world, DIRECT_RIGS[back_end], **options) as rig:
        await world.start(f"--endpoint={rig.CLOUD}={rig.fake.url}", **options)
        run = Run(world, rig, seed, real_karpenter)
        await run.set_up()
        while run.struck().total() < faults:
            await run.storm(min(faults, 3 * (faults - run.struck().total()), 80))
            await run.calm()
            await run.vacate_unhealthy_nodes()
        return await run.reckon()


class Run:
    def __init__(self, world, rig, seed, real_karpenter):
        self.world, self.rig, self.real_karpenter = world, rig, real_karpenter
        self.random = random.Random(seed)
        self.jobs = requests.Requests(world, random.Random(f"jobs {seed}"))
        self.handovers = handovers.Handovers(world)
        self.prices = {
            "karpenter": world.cloud.type("g5.xlarge").price("on-demand"),
            "direct": world.cloud.type(rig.INSTANCE_TYPE).price("on-demand"),
        }
        self.caps = {
            (labels.POOL, "karpenter"): Limit(self.prices["karpenter"] * 4),
            (labels.POOL, "direct"): Limit(self.prices["direct"] * 4),
            (labels.VENDOR, "aws"): Limit(self.prices["karpenter"] * 8),
            (labels.VENDOR, "cloud"): Limit(self.prices["direct"] * 6),
        }
        self.wanted = {name: Limit(_WARM) for name in self.prices}
        self._jobs_cap = self.prices["karpenter"] * requests.MOST_NODES
        self.audit = Audit(
            world,
            self.caps | {(labels.POOL, requests.POOL): Limit(self._jobs_cap)},
            self.wanted | {requests.POOL: Limit(requests.MOST_NODES), handovers.POOL: Limit(handovers.NODES)},
        )
        self.vendors, self.pools, self.deployments, self.budgets = {}, {}, {}, {}
        self._injected = []
        self._restarting = {}

    async def set_up(self):
        world, rig = self.world, self.rig
        provider = KWOK if self.real_karpenter else AWS
        if not self.real_karpenter:
            await self.handovers.set_up()
        self.vendors = {
            "aws": await world.vendor("aws", provider.name, zones=list(provider.zones[:2])),
            "cloud": rig.manifest(),
        }
        offers = {"karpenter": ("aws", ["g5.xlarge", "g6.xlarge"]), "direct": ("cloud", [rig.INSTANCE_TYPE])}
        for name, (vendor, types) in offers.items():
            budget = {"perHour": str(self.caps[labels.VENDOR, vendor].value)}
            await world.edit(self.vendors[vendor], budget=budget, terminationGracePeriod="3m")
            self.pools[name] = await world.pool(
                name,
                preferences=[
                    {"vendor": vendor, "instanceTypes": types, "capacityType": capacity_type}
                    for capacity_type in ("spot", "on-demand")
                ],
                capacity={"warm": {"gpus": _WARM}},
                budget={"perHour": str(self.caps[labels.POOL, name].value)},
                template={"readyTimeout": "8m"},
                idleTimeout="2m",
            )
            on_spot = {"key": "kubernetes.azure.com/scalesetpriority", "operator": "Exists"}
            self.deployments[name] = await world.deployment(name, 0, pool=name, tolerations=[on_spot])
            await self.change_demand(name, 3)
        await self.jobs.set_up(self._jobs_cap)
        world.clock.speed = SPEED

    # What faults use

    async def leader(self, but=None):
        async def leading():
            for controller in self.world.controllers:
                if (
                    controller is not but
                    and not controller.killed
                    and "gpupool_leader 1" in (await controller.get("/metrics"))[1]
                ):
                    return controller
            return None

        return await self.until(leading)

    async def stop_controllers(self):
        """Kill both controllers. They stay down until the run next waits for something."""
        await asyncio.gather(*self._restarting.values())
        for controller in self.world.controllers:
            controller.kill()
            await asyncio.to_thread(controller.process.wait)

    def victim(self, fits=lambda machine: True):
        """A sound machine that has joined."""
        joined = (
            machine for machine in self.world.cloud.live() if self.world.raw_nodes.get(machine.node_name)
        )
        if machines := [
            machine
            for machine in joined
            if machine.running and machine.claim and machine not in self.audit.damaged and fits(machine)
        ]:
            self.audit.damaged.add(machine := self.random.choice(machines))
            return machine
        return None

    def on_karpenter(self, machine):
        return machine.labels.get(labels.VENDOR) == "aws"

    @contextmanager
    def real_time(self):
        """A Lease runs in real time: a failover must not cost the fleet five minutes."""
        self.world.clock.speed = 1
        try:
            yield
        finally:
            self.world.clock.speed = SPEED

    async def change_demand(self, name=None, replicas=None):
        name = name or self.random.choice(list(self.pools))
        replicas = self.random.randint(0, 8) if replicas is None else replicas
        self.wanted[name].set(replicas + _WARM)
        await self.world.edit(self.deployments[name], replicas=replicas)

    # The phases

    async def storm(self, tries):
        faults = [fault for fault in FAULTS if not (self.real_karpenter and fault in NEED_SIMULATION)]
        for fault in self.random.choices(faults, [FAULTS[fault] for fault in faults], k=tries):
            if self.random.random() < 0.3:
                await self.change_demand()
            if self.random.random() < 0.1:
                self.world.cloud.restock()
            if self.random.random() < 0.1:  # A claim of no pool competes for the vendor's budget.
                await self.world.claim(f"lone-{len(self._injected)}", ttl="3h", readyTimeout="8m")
            await self.jobs.step()
            self._injected.append((fault.__name__, await fault(self)))
            await asyncio.sleep(self.random.uniform(0, 0.25))  # The pace of the faults.
            self._supervise()

    async def calm(self):
        """The faults stop. Once we know of every machine that has gone, hours pass."""
        world = self.world
        world.proxy.heal()
        self.rig.fake.heal()
        world.cloud.restock()
        world.cloud.next_boots.clear()
        if not self.real_karpenter:
            world.karpenter.faults.events_take = timedelta(0)
        with self.real_time():
            await self.leader()
        await self.until(self.handovers.finished)
        await self._stand_still()
        world.clock.advance(timedelta(hours=self.random.randint(12, 36)))
        world.clock.speed = SPEED
        await self.until(self._steady, step=timedelta(seconds=20))
        if not self.audit.pays_for_few_unused_nodes(_WARM):
            await self._expect(UNUSED, lambda: self.audit.pays_for_few_unused_nodes(_WARM))
            await self.until(self._steady, step=timedelta(seconds=20))
        for limit in (*self.caps.values(), self.audit.market):
            limit.forget()
        for name, wanted in self.wanted.items():
            # After an API-server restart, a Deployment can keep its surplus pods for a minute.
            if self._pods_of(name) + _WARM <= wanted.value:
                wanted.forget()

    async def vacate_unhealthy_nodes(self):
        """Their pods have outlasted `readyTimeout`. Now they leave, as after an eviction for a taint."""
        world = self.world
        await world.settle()
        names = {machine.node_name for machine in self.audit.unhealthy if machine.running}
        taints = [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]
        for name in names:
            with suppress(NotFound):
                await world.client.patch(NODE, name, {"spec": {"taints": taints}})
        await world.delete(*(pod for pod in world.all_pods.all() if pod.node_name in names))

    async def reckon(self):
        world = self.world
        await world.delete(*self.budgets.values(), *(claim for claim in world.claims.all() if not claim.pool))
        for (label, name), cap in self.caps.items():
            manifest = self.pools[name] if label == labels.POOL else self.vendors[name]
            await world.edit(manifest, budget={"perHour": str(cap.set(Decimal(100)))})
        for name in self.pools:
            await self.change_demand(name, _PODS_AT_THE_END)

        with self.real_time():  # After an API-server restart, Deployments can lag by a minute.
            await self.until(
                lambda: all(self._pods_of(name) == _PODS_AT_THE_END for name in self.pools), timeout=120
            )

        def placed():
            damaged = self.audit.damaged - self.audit.reprieved
            sound = {machine.node_name for machine in world.cloud.live() if machine not in damaged}
            return all(
                sum(pod.node_name in sound for pod in world.running(name)) == _PODS_AT_THE_END
                for name in self.pools
            )

        await self._expect(UNPLACED, placed)
        await self._start_last_job()
        await self.calm()
        await world.settle()
        spend_error = self.audit.check_spend()
        await self._abandon_last_request()
        if not self.real_karpenter:
            await self.handovers.turn(adopting=True)
            await self.until(self.handovers.finished)
            await self._expect(BUSY, self.handovers.undisturbed, hurry=False)

        self.audit.tearing_down = True
        await world.delete(*world.pools.all())
        await self._expect(
            LEAK, lambda: not (self.rig.leftovers() or world.claims.all() or world.node_claims.all())
        )
        return Outcome(self.struck(), len(world.cloud.ledger), spend_error)

    async def _start_last_job(self):
        """Whatever the faults have left behind, a new gang and a new request get their nodes, and run."""
        await self.jobs.end()
        gang = await self.jobs.submit_gang(2)
        await self._expect(UNPLACED, lambda: len(self.world.running(gang)) == 2, hurry=False)
        await self.jobs.end()
        name = await self.jobs.ask(2)
        await self._expect(UNPLACED, lambda: self.jobs.has(name, "Provisioned"), hurry=False)
        await self.jobs.start(name)
        await self._expect(UNPLACED, lambda: len(self.world.running(name)) == 2, hurry=False)

    async def _abandon_last_request(self):
        """A request whose pods never come expires, and then nothing is held or paid for any job."""
        await self.jobs.end()
        name = await self.jobs.ask(2)
        await self._expect(UNPLACED, lambda: self.jobs.has(name, "Provisioned"), hurry=False)
        await self._expect(BOOKING, lambda: self.jobs.has(name, "BookingExpired"))
        await self._expect(BOOKING, self.jobs.nothing_is_left)

    def struck(self):
        def hit(result):
            return getattr(result, "hits", getattr(result, "fired", result is not False))

        return Counter(name for name, result in self._injected if hit(result))

    # Waiting

    async def until(self, check, *, timeout=60, step=None):
        def supervised():
            self._supervise()
            return check()

        return await self.world.until(supervised, timeout, step=step, busy=self._real_karpenter_is_busy)

    def _real_karpenter_is_busy(self):
        """It works in real time, so the clock must not jump while it launches, drains or reports a loss."""
        if not self.real_karpenter:
            return False
        lost = {each.claim for each in self.world.cloud.ledger if each.ended and self.on_karpenter(each)}
        return any(claim.may_have_machine and claim.name in lost for claim in self.world.claims.all()) or any(
            "deletionTimestamp" in raw["metadata"] or not holds(raw, "Registered")
            for raw in self.world.node_claims.all()
        )

    async def _stand_still(self):
        """A launch that we have not seen yet would be dated before a jump, and its machine after it."""
        while True:
            await self.until(self._steady, step=timedelta(seconds=20))
            self.world.clock.speed = 0
            await self.world.settle(0.3)
            if await self._sees_every_claim() and self._steady():
                return
            self.world.clock.speed = SPEED

    async def _sees_every_claim(self):
        """The run's own watches may lag for seconds after the API server has restarted."""
        stored = await self.world.client.list(GPUNodeClaim.KIND, only_metadata=True)
        versions = {claim.metadata.resource_version for claim in self.world.claims.all()}
        return versions == {raw["metadata"]["resourceVersion"] for raw in stored}

    async def _expect(self, check, is_met, *, hurry=True):
        """Time passes quickly, but only while it cannot be taken for a slow reaction."""

        def hurried():
            if hurry and self._steady():
                self.world.clock.advance(timedelta(minutes=1))
            return is_met()

        try:
            await self.until(hurried, timeout=40, step=timedelta(seconds=20))
        except AssertionError as error:
            raise Violation(check, str(error)) from None

    def _supervise(self):
        """Restarts what has died, as a kubelet would."""
        self.audit.raise_if_violated(self._injected[-15:])
        for controller in self.world.controllers:
            if controller.process.poll() is not None and controller not in self._restarting:
                if (start := controller.log().find("Traceback")) >= 0:
                    raise Violation("crash", controller.log()[start:][:4000])
                controller.killed = True
                self._restarting[controller] = task = asyncio.create_task(controller.start(wait=False))
                task.add_done_callback(lambda _, done=controller: self._restarting.pop(done))

    def _steady(self):
        """Whether the claims and the machines agree, at today's prices, with no launch or adoption under way.

        An unhealthy machine may have lost its claim in a restore, and then stays for as long as it is busy.
        """
        claims = self.world.claims.all()
        running = [machine for machine in self.world.cloud.live() if machine.running]
        billing = {(machine.claim or machine.owner, self.audit.market.price(machine)) for machine in running}
        counted = {claim.name: claim for claim in claims if claim.may_have_machine}
        return (
            all(
                claim.status.launched_at and (name, claim.usd_per_hour) in billing and not claim.ending
                for name, claim in counted.items()
            )
            and all(claim.status.attempt or claim.ending for claim in claims if claim.restored)
            and all(
                machine.claim in counted or (machine in self.audit.unhealthy and self._runs_pods(machine))
                for machine in running
                if machine.claim
            )
        )

    def _pods_of(self, deployment):
        return sum(
            pod.labels.get("app") == deployment and not pod.deleting for pod in self.world.all_pods.all()
        )

    def _runs_pods(self, machine):
        return any(pod.node_name == machine.node_name for pod in self.world.all_pods.all())
