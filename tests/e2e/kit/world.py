"""A clean cluster, a simulated cloud and the controller, driven in the words of the domain.

with open_site() as site:  # In pytest, the `world` fixture does both.
    async with open_world(site) as world:
        await world.start()
        await world.vendor()
        await world.claim("a", "g5.xlarge")
        claim = await world.phase("a", "Ready")
"""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from click.testing import CliRunner

from gpupool.api.budget import GPUBudget
from gpupool.api.claim import GPUNodeClaim
from gpupool.api.labels import CLAIM
from gpupool.api.ledger import GPULedger, LedgerTotals
from gpupool.api.meta import Kind
from gpupool.api.node import Node
from gpupool.api.pod import Pod
from gpupool.api.pool import GPUPool
from gpupool.api.vendor import GPUVendor
from gpupool.cli.main import main
from gpupool.kube.informer import Informer
from gpupool.kube.kinds import EVENT, POD
from gpupool.kube.resources import Resources
from gpupool.pools.annotations import CORDON, planned_shapes
from gpupool.pools.provisioning.groups import gates_node
from gpupool.sandbox.binaries import binary
from gpupool.sandbox.clock import WarpClock
from gpupool.sandbox.mirror import trimmed
from gpupool.sandbox.simulation import in_background, simulate
from tests.e2e.kit import catalogue, manifests
from tests.e2e.kit.activity import Activity
from tests.e2e.kit.controllers import InProcess, Subprocess, command_line
from tests.e2e.kit.describe import describe
from tests.e2e.kit.proxy import Proxy
from tests.e2e.kit.waiting import until


@asynccontextmanager
async def open_world(site, types=catalogue.TYPES, simulate=simulate):
    """Reset the control plane, start the simulation and the proxy, and yield a World."""
    await site.reset()
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="gpupool-world-")))
        clock = WarpClock(path=directory / "clock")
        simulation = await stack.enter_async_context(simulate(site.control_plane.kubeconfig, types, clock))
        proxy = await stack.enter_async_context(Proxy(site.control_plane))
        world = World(site, directory, clock, simulation, proxy, stack)
        stack.enter_context(world._activity.following_reconciles())
        watching = (world._activity.watch_for_stalls(), *(cache.run() for cache in world._caches))
        await stack.enter_async_context(in_background(*watching))
        for cache in world._caches:
            await cache.synced.wait()
        yield world


class World:
    """The cluster, the simulated cloud and the controllers of one test.

    `vendors`, `claims`, `pools`, `all_pods`, `node_claims` and `raw_nodes` are live caches, each with
    `get(name)`, `all()` and `subscribe(handler)`. Only the controller goes through `proxy`.
    """

    def __init__(self, site, directory, clock, simulation, proxy, stack):
        self.control_plane = site.control_plane
        self.directory = directory
        self.clock = clock
        self.proxy = proxy
        self.cloud, self.kubelet, self.karpenter = simulation.cloud, simulation.kubelet, simulation.karpenter
        self.client = client = simulation.mirror.client
        self.raw_nodes, self.node_claims = simulation.mirror.nodes, simulation.mirror.node_claims
        self.vendors, self.claims, self.pools = (
            Resources(client, resource) for resource in (GPUVendor, GPUNodeClaim, GPUPool)
        )
        self.all_pods = Informer(client, POD, Pod.from_json)
        self.budgets = Resources(client, GPUBudget)
        self.ledgers = Informer(client, GPULedger.KIND, lambda raw: LedgerTotals.from_json(raw, clock.now()))
        self.controllers = []
        self._site, self._stack = site, stack
        self._events = Informer(client, EVENT, trimmed)
        self._caches = [
            self.vendors,
            self.claims,
            self.pools,
            self.budgets,
            self.ledgers,
            self.all_pods,
            self._events,
        ]
        self._activity = Activity(lambda: proxy.in_flight or simulation.mirror.reconciling)
        self._activity.follow_scheduler(self.all_pods, self.raw_nodes, self._events)
        for cache in (*self._caches, *simulation.mirror.caches):
            cache.subscribe(self._activity.note)
        self.kubelet.plugin_is_starting = self._awaits_cordon

    def _awaits_cordon(self, machine, node):
        """Return True while a running controller has yet to cordon a new Node, but for a few seconds at most.

        On a real cloud, the device plugin starts many seconds after the Node joins. A simulated one that took
        no time would race the cordon, and any waiting pod could take the node.
        """
        meta, work = node["metadata"], (machine.id, "cordon")
        claim = self.claims.get(meta["labels"].get(CLAIM) or machine.claim or "")
        pool = claim and not claim.ending and self.pools.get(claim.pool or "")
        steered = pool and (planned_shapes(claim) or gates_node(pool, claim))
        running = any(not controller.killed for controller in self.controllers)
        if steered and running and CORDON not in meta.get("annotations", {}):
            return self._activity.expect(work)
        self._activity.done(work)
        return False

    # The controller

    async def start(self, *arguments, process=False, prices=None, proxied=True, wait=True, **of_process):
        """Starts one more controller. Its prices are those of `cloud.types` as they are now, or `prices`."""
        server = self.proxy.url if proxied else None
        line = [
            *command_line(self._site, [self.write_prices()] if prices is None else prices, server),
            *arguments,
        ]
        controller = Subprocess(line, self.clock, **of_process) if process else InProcess(line, self.clock)
        return await self.adopt(controller, wait)

    async def adopt(self, controller, wait=True):
        """Start a controller that the caller has built, and stop it when the world closes."""
        await controller.start(wait=False)
        self._stack.push_async_callback(controller.close)
        self.controllers.append(controller)
        if wait:
            await controller.ready()
        return controller

    @property
    def controller(self):
        return self.controllers[-1]

    def write_prices(self):
        """Write the simulated cloud's prices as a sheet, and return its path."""
        return catalogue.write_sheet(self.cloud.types, self.directory / "prices.csv", self.clock.now().date())

    async def scrape(self):
        """Scrape the controller, once it has had a moment to see what the test has seen."""
        deadline = time.monotonic() + 2
        await until(lambda: self._activity.quiet(0.05) or time.monotonic() > deadline)
        return await self.controller.scrape()

    # Making and changing things

    async def create(self, manifest):
        meta = manifest["metadata"]
        created = await self.client.create(kind_of(manifest), manifest, namespace=meta.get("namespace"))
        for cache in self._caches:
            if cache.kind.name == manifest["kind"]:
                cache.store(created)
        self._activity.note()
        return created

    async def edit(self, manifest, **spec):
        """Merge-patch an object's spec. `manifest` is what created the object, or what that returned."""
        meta = manifest["metadata"]
        self._activity.note()
        return await self.client.patch(
            kind_of(manifest), meta["name"], {"spec": spec}, namespace=meta.get("namespace")
        )

    async def delete(self, *objects):
        """Delete manifests, typed resources or pods, without waiting for finalizers."""
        for target in objects:
            if isinstance(target, dict):
                meta = target["metadata"]
                await self.client.delete(kind_of(target), meta["name"], namespace=meta.get("namespace"))
            elif isinstance(target, Pod):
                await self.client.delete(POD, target.name, namespace=target.namespace)
            else:
                await self.client.delete(target.KIND, target.name)
        self._activity.note()

    async def vendor(self, *args, **spec):
        return await self.create(manifests.vendor(*args, **spec))

    async def claim(self, *args, **spec):
        return await self.create(manifests.claim(*args, **spec))

    async def pool(self, *args, **spec):
        return await self.create(manifests.pool(*args, **spec))

    async def deployment(self, *args, **shape):
        return await self.create(manifests.deployment(*args, **shape))

    async def pods(self, count=1, app="pod", **shape):
        """Create bare pods, named `app`-0 and so on."""
        made = (manifests.pod(f"{app}-{number}", app=app, **shape) for number in range(count))
        return await asyncio.gather(*map(self.create, made))

    async def run_node_lifecycle(self):
        """Starts the real controller that taints cordoned and unready Nodes. The next reset stops it."""
        self.kubelet.heartbeats.set()
        self.control_plane.set_node_lifecycle(True)

    async def restart_apiserver(self):
        before = len(self.proxy.refused)
        await asyncio.to_thread(self.control_plane.restart_apiserver)
        del self.proxy.refused[before:]  # It refuses everyone until it has read the roles.

    async def kubectl(self, *arguments, input=""):
        """Run kubectl and return its standard output. Fails the test if kubectl fails."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        options = ["--kubeconfig", self.control_plane.kubeconfig, "--cache-dir", self.directory / "kubectl"]
        process = await asyncio.create_subprocess_exec(binary("kubectl"), *options, *arguments, **pipes)
        output, errors = await process.communicate(input.encode())
        assert process.returncode == 0, errors.decode()
        return output.decode()

    async def gpupool(self, *arguments):
        """Runs a command against this cluster, as its administrator. Returns click's Result."""
        line = [*map(str, arguments), f"--kubeconfig={self.control_plane.kubeconfig}"]
        return await asyncio.to_thread(CliRunner().invoke, main, line, obj=self.clock, catch_exceptions=False)

    # Looking

    def nodes(self):
        return [Node.from_json(raw) for raw in self.raw_nodes.all()]

    def running(self, app=None):
        """The pods that are Ready and not on their way out."""
        pods = (pod for pod in self.all_pods.all() if pod.ready and not pod.deleting)
        return [pod for pod in pods if app in (None, pod.labels.get("app"))]

    def fleet(self):
        """The types of the machines that exist, by the cloud's own ledger, sorted."""
        return sorted(machine.type.name for machine in self.cloud.live())

    def machine(self, claim):
        """The one machine that was ever launched for the claim of this name."""
        found = [machine for machine in self.cloud.ledger if machine.claim == claim]
        assert len(found) == 1, f"{claim} has had these machines: {found}"
        return found[0]

    def events(self, name=None, reason=None, source="gpupool"):
        """Raw Events, oldest first, about the object of this name. None is any."""
        return [
            event
            for event in sorted(
                self._events.all(), key=lambda event: int(event["metadata"]["resourceVersion"])
            )
            if name in (None, event["involvedObject"].get("name"))
            and reason in (None, event.get("reason"))
            and source in (None, event["source"].get("component"))
        ]

    # Waiting, and time

    async def until(self, check, timeout=None, *, step=None, busy=lambda: False):
        """Wait for the first true result of `check()`, and move the clock by `step` whenever all is quiet.

        `busy()` tells of work that the world cannot see for itself, during which the clock must not move.
        Without a step, the default timeout is too short for a 30-second poll to make up for a missed change.
        """
        __tracebackhide__ = True
        if timeout is None:
            timeout = 60 if step else 20

        def tick():
            for controller in self.controllers:
                controller.check()
            if busy():
                self._activity.note()
            if step and self._activity.quiet(0.1):
                self.clock.advance(step)
                self._activity.note()

        return await until(check, timeout=timeout, tick=tick, describe=lambda: describe(self))

    async def phase(self, name, phase, **options):
        """Wait until the claim of this name is in this phase, and return it."""
        __tracebackhide__ = True
        return await self.until(
            lambda: (claim := self.claims.get(name)) and claim.phase == phase and claim, **options
        )

    async def event(self, name=None, reason=None, source="gpupool"):
        """Wait for such an Event, which is written after what it tells of, and return the first."""
        __tracebackhide__ = True
        return (await self.until(lambda: self.events(name, reason, source)))[0]

    def skip_to_morning(self):
        """Move the clock to 01:00 UTC tomorrow, so that no day, month or quarter ends for 23 hours."""
        self.clock.set(self.clock.now().replace(hour=1, minute=0, second=0) + timedelta(days=1))

    async def settle(self, seconds=0.2):
        """Returns once nothing has changed, and no work has been under way, for this long in real time."""
        __tracebackhide__ = True
        self._activity.note()
        await self.until(lambda: self._activity.quiet(seconds), timeout=60)

    async def advance(self, duration, step=None):
        """Moves the clock, in one jump or in steps, and lets things settle before and after each."""
        await self.settle(0.1)
        while duration > timedelta(0):
            self.clock.advance(jump := min(step or duration, duration))
            duration -= jump
            await self.settle(0.1)


def kind_of(manifest):
    """Return a manifest's Kind, guessing the plural from its name."""
    name = manifest["kind"].lower()
    plural = f"{name}es" if name.endswith("s") else f"{name[:-1]}ies" if name.endswith("y") else f"{name}s"
    return Kind(manifest["apiVersion"], manifest["kind"], plural)
