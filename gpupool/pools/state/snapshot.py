"""Everything that a pool's decisions depend on, as it was seen at one moment."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from gpupool.api.claim import GPUNodeClaim
from gpupool.api.gpu_resources import wants_gpu
from gpupool.api.node import Node
from gpupool.api.nodepool import NodePool
from gpupool.api.pod import DaemonSet, Pod
from gpupool.api.pool import GPUPool
from gpupool.api.pool_status import GroupPhase
from gpupool.api.vendor import GPUVendor
from gpupool.ledger.teams import Teams
from gpupool.ledger.view import LedgerView
from gpupool.planner.allocatable import AllocatableEstimator, zones_by_region
from gpupool.pools.annotations import claim_for
from gpupool.pools.disruption.pdb import PodDisruptionBudget
from gpupool.pricing.catalog import Catalog
from gpupool.scheduling.devices import Devices
from gpupool.scheduling.jobs import Job, JobObjects, find_jobs, with_group_topology
from gpupool.scheduling.resolve import resolve_claims
from gpupool.scheduling.topology import Surroundings
from gpupool.scheduling.volumes import Storage


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The prices and the cluster's objects at one moment."""

    now: datetime
    catalog: Catalog
    vendors: Mapping[str, GPUVendor]
    pools: Sequence[GPUPool]
    claims: Sequence[GPUNodeClaim] = ()  # Of any pool, or of none.
    nodes: Sequence[Node] = ()
    node_of: Mapping[str, Node] = field(default_factory=dict)  # By the name of a claim.
    pods: Sequence[Pod] = ()  # Those that may want a GPU node, and those on the nodes of pools.
    foreign_pods: Sequence[Pod] = ()  # Those on all other nodes.
    storage: Storage = field(default_factory=Storage)
    devices: Devices = field(default_factory=Devices)
    daemon_sets: Sequence[DaemonSet] = ()
    pdbs: Sequence[PodDisruptionBudget] = ()
    node_pools: Mapping[str, NodePool] = field(default_factory=dict)  # Those that pools name, if they exist.
    ledger: LedgerView = field(default_factory=LedgerView)
    teams: Teams = field(default_factory=Teams)
    job_objects: JobObjects = field(default_factory=JobObjects)
    overhead: bool = True  # False gives a machine's whole CPU and memory to pods.

    @cached_property
    def claims_and_orders(self) -> list[GPUNodeClaim]:
        """Return all claims, plus one for each order whose claim has not been seen yet."""
        seen = {claim.name for claim in self.claims}
        # An order from a backup belongs to a pool with another UID, and was carried out long ago.
        orders = (
            (pool, order)
            for pool in self.pools
            for order in pool.status.orders
            if order.pool_uid in (None, pool.uid)
        )
        return [*self.claims, *(claim_for(pool, order) for pool, order in orders if order.name not in seen)]

    @cached_property
    def pods_by_node(self) -> Mapping[str | None, list[Pod]]:
        """Return the unfinished pods by the name of their Node, and under None those that have none.

        Their requirements include those of their volumes, device claims and PodGroups.
        """
        by_node = defaultdict(list)
        unfinished = with_group_topology((pod for pod in self.pods if not pod.finished), self.job_objects)
        for pod in resolve_claims(unfinished, self.storage, self.devices):
            by_node[pod.node_name].append(pod.at(self.now))
        return dict(by_node)

    @cached_property
    def surroundings(self) -> Surroundings:
        """Return the nodes and the bound pods that topology constraints count."""
        bound = [pod for pod in self.pods if pod.node_name and not pod.finished]
        namespaces = {name: namespace.labels for name, namespace in self.teams.namespaces.items()}
        pods = with_group_topology([*bound, *self.foreign_pods], self.job_objects)
        return Surroundings(self.nodes, pods, self.daemon_sets, namespaces)

    @cached_property
    def estimator(self) -> AllocatableEstimator:
        """Return an estimator that knows the cluster's DaemonSets and zones, but no observed nodes."""
        return AllocatableEstimator(
            daemon_sets=tuple(self.daemon_sets), zones=zones_by_region(self.nodes), overhead=self.overhead
        )

    def estimator_for(self, pool: GPUPool) -> AllocatableEstimator:
        """Return an estimator that also knows the nodes that this pool and the others have observed.

        Another pool's observation counts only if it is newer than this pool's last change of configuration.
        """
        changed_at = pool.status.configuration and pool.status.configuration.changed_at
        others = (
            seen for other in self.pools if other.name != pool.name for seen in other.status.observed_nodes
        )
        current = (seen for seen in others if not changed_at or seen.at > changed_at)
        return self.estimator.knowing(
            [*sorted(current, key=lambda seen: seen.at), *pool.status.observed_nodes]
        )

    @cached_property
    def pending_pods(self) -> list[Pod]:
        """Return the pods that kube-scheduler has found no node for, and all those that jobs wait with."""
        of_jobs = {pod.uid: pod for job in self.jobs for pod in (*job.pods, *job.beyond_minimum)}
        single = (pod for pod in self.pods_by_node.get(None, ()) if pod.waiting and pod.uid not in of_jobs)
        return [*single, *of_jobs.values()]

    @cached_property
    def jobs(self) -> list[Job]:
        """Return the gangs and ProvisioningRequests that wait for nodes, in their turn."""
        custom = [vendor.spec.gpu_resource_name or "" for vendor in self.vendors.values()]
        groups = (group for pool in self.pools for group in pool.status.groups)
        found = find_jobs(
            [*(pod for pods in self.pods_by_node.values() for pod in pods), *self.foreign_pods],
            self.job_objects,
            {group.job_uid for group in groups if group.phase != GroupPhase.ROLLED_BACK},
            lambda pod: wants_gpu(pod.needs, custom) or pod.needs.uses_dra,
            self.now,
        )
        return [
            replace(job, pods=resolve_claims(job.pods, self.storage, self.devices)) if job.request else job
            for job in found
        ]

    def preempts(self, pod: Pod) -> bool:
        """Return True if kube-scheduler is evicting other pods to make room for this one.

        The pods of nodes outside the pools are not cached, so any nomination to such a node counts.
        """
        if not (name := pod.nominated_node_name):
            return False
        return name in self._other_nodes or any(other.deleting for other in self.pods_by_node.get(name, ()))

    @cached_property
    def _other_nodes(self) -> set[str]:
        return {node.name for node in self.nodes} - {node.name for node in self.node_of.values()}
