"""The kubelets and device plugins of all simulated machines: Nodes join, and their pods seem to run."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from gpupool.api.fields import Json
from gpupool.api.values import format_time
from gpupool.kube.client import STRATEGIC_PATCH, path_of
from gpupool.kube.errors import ApiError, Conflict
from gpupool.kube.kinds import LEASE, NODE, POD
from gpupool.sandbox import nodes
from gpupool.sandbox.cloud import Cloud, Machine
from gpupool.sandbox.mirror import BoundPod, Mirror, provider_id

_HEARTBEAT_SECONDS = 10
_PLUGIN_POLL = timedelta(milliseconds=200)


class Kubelet:
    """Acts as the kubelet of every machine in the simulated cloud. It never recreates a deleted Node."""

    def __init__(self, mirror: Mirror, cloud: Cloud) -> None:
        self.heartbeats = asyncio.Event()  # Needed only while the node-lifecycle controller runs.
        # A real device plugin needs seconds to start. With an instant boot, this stands in for that time.
        self.plugin_is_starting: Callable[[Machine, Json], bool] = lambda machine, node: False
        self._mirror = mirror
        self._cloud = cloud
        self._version = ""  # That of the control plane, since a pool takes an older kubelet for drift.
        self._joined: set[Machine] = set()
        self._machines = mirror.queue("kubelet", self._reconcile_machine)
        self._pods = mirror.queue("pods", self._reconcile_pod)
        mirror.nodes.subscribe(self._node_changed)
        mirror.pods.subscribe(lambda old, new: self._pods.add(new.key) if new else None)

    async def run(self) -> None:
        """Keep the Nodes and pods in line with the cloud's machines, until cancelled."""
        loop = asyncio.get_running_loop()
        self._version = (await self._mirror.client.request("GET", "/version"))["gitVersion"]

        def machine_changed(machine: Machine) -> None:
            loop.call_soon_threadsafe(self._machines.add, machine.provider_id)

        self._cloud.listeners.append(machine_changed)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._machines.run(machine.provider_id for machine in self._cloud.ledger))
                tasks.create_task(self._pods.run(pod.key for pod in self._mirror.pods.all()))
                tasks.create_task(self._send_heartbeats())
        finally:
            self._cloud.listeners.remove(machine_changed)

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        if node := new or old:
            self._machines.add(provider_id(node))
            for pod in self._mirror.pods.by("node", node["metadata"]["name"]):
                self._pods.add(pod.key)

    async def _reconcile_machine(self, key: str) -> datetime | None:
        """Create or update the Node of the machine with this provider ID.

        Return its next boot step's time.
        """
        if (machine := self._cloud.machine(key)) is None:
            return None
        mirror, now = self._mirror, self._mirror.clock.now()
        if (
            machine not in self._joined
            and machine.running
            and nodes.reached(machine, machine.boot.joins, now)
        ):
            await self._join(machine, now)
        wait = nodes.next_step(machine, now)
        for node in mirror.nodes.by("machine", key):
            if starting := self.plugin_is_starting(machine, node):
                wait = _PLUGIN_POLL
            if change := nodes.status_change(machine, node, now, plugin_started=not starting):
                node = await mirror.patch(mirror.nodes, node, {"status": change}, STRATEGIC_PATCH)
            if (wanted := nodes.wanted_taints(machine, node, now)) != nodes.taints(node):
                await mirror.patch(mirror.nodes, node, {"spec": {"taints": wanted}})
        return now + wait if wait and machine.running else None

    async def _join(self, machine: Machine, now: datetime) -> None:
        """Create the machine's Node, and a second one if its boot asks for a twin."""
        for suffix in ("", "-twin") if machine.boot.twin_node else ("",):
            node = nodes.new_node(machine, machine.node_name + suffix, self._version, now)
            with suppress(Conflict):  # The reply to an earlier try was lost.
                self._mirror.nodes.store(await self._mirror.client.create(NODE, node))
        self._joined.add(machine)

    async def _reconcile_pod(self, key: str) -> None:
        """Remove a pod that is terminating or has no Node. Make any other as Ready as its Node is."""
        if (pod := self._mirror.pods.get(key)) is None:
            return
        node = self._mirror.nodes.get(pod.node) or await self._mirror.client.get(NODE, pod.node)
        if node is None or pod.terminating:
            await self._mirror.remove_pod(pod)
        elif not pod.finished and pod.ready != nodes.holds(node, "Ready"):
            await self._set_ready(pod, not pod.ready)

    async def _set_ready(self, pod: BoundPod, ready: bool) -> None:
        # In real time, since the Deployment controller compares it with its own.
        since = {"status": str(ready), "lastTransitionTime": format_time(datetime.now(UTC))}
        conditions = [{"type": kind, **since} for kind in ("Ready", "ContainersReady")]
        patch = {"metadata": {"uid": pod.uid}, "status": {"phase": "Running", "conditions": conditions}}
        written = await self._mirror.client.patch(
            POD, pod.name, patch, namespace=pod.namespace, subresource="status", content_type=STRATEGIC_PATCH
        )
        self._mirror.pods.store(written)

    async def _send_heartbeats(self) -> None:
        """Renew the Leases of running Nodes while `heartbeats` is set.

        This uses real time, like the node-lifecycle controller that reads the Leases.
        """
        while True:
            await self.heartbeats.wait()
            for machine in self._cloud.live():
                if machine.running and self._mirror.nodes.get(machine.node_name):
                    with suppress(ApiError):
                        await self._renew_lease(machine.node_name)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _renew_lease(self, name: str) -> None:
        """Create or renew the heartbeat Lease of the named Node."""
        renewed = datetime.now(UTC).isoformat(timespec="microseconds")
        lease = {
            "apiVersion": LEASE.api_version,
            "kind": LEASE.name,
            "metadata": {"name": name},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": renewed},
        }
        await self._mirror.client.request(
            "PATCH",
            path_of(LEASE, name, "kube-node-lease"),
            query={"fieldManager": "kubelet"},
            body=lease,
            content_type="application/apply-patch+yaml",
        )
