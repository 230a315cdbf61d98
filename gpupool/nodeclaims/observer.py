"""Gathers what a decision about one claim depends on: from the caches, the vendor and the API server."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from gpupool.api import labels
from gpupool.api.claim import READY, REGISTERED, GPUNodeClaim, Price
from gpupool.api.node import Node
from gpupool.clock import Clock
from gpupool.errors import did_you_mean
from gpupool.kube.cluster import Cluster
from gpupool.nodeclaims import resolve
from gpupool.nodeclaims.lifecycle.adoption import former_node, launched_by, may_adopt
from gpupool.nodeclaims.lifecycle.health import ready_deadline
from gpupool.nodeclaims.lifecycle.steps import Observed
from gpupool.nodeclaims.outage import OutageCache
from gpupool.nodeclaims.unclaimed import pool_overrun
from gpupool.nodeclaims.vendor_client import VendorClient
from gpupool.nodeclaims.vendor_registry import VendorRegistry
from gpupool.pricing.book import PriceBook
from gpupool.vendors.errors import VendorError
from gpupool.vendors.protocol import Machine


class Observer:
    """Builds the `Observed` input of a claim's decision. It changes nothing in the cluster or the cloud."""

    def __init__(self, cluster: Cluster, registry: VendorRegistry, book: PriceBook, clock: Clock) -> None:
        self._cluster = cluster
        self._registry = registry
        self._book = book
        self._clock = clock
        self._outage = OutageCache(cluster.claims)

    async def machine_uid(self, claim: GPUNodeClaim, client: VendorClient | None) -> str | None:
        """Return the UID that the claim's machine is tagged with, or None while there is none to record."""
        status = claim.status
        if claim.may_have_machine and (uid := launched_by(self._cluster.node_of(claim), claim)):
            return uid
        if client and not status.attempt and may_adopt(claim, node := self._former_node(claim)):
            with suppress(VendorError):  # `observe` meets the same error, and reports it.
                if (uid := launched_by(node, claim)) and await client.listed(uid):
                    return uid
        return claim.machine_uid if (status.launched_at or status.failure) and not claim.deleting else None

    async def observe(self, claim: GPUNodeClaim, client: VendorClient | None) -> Observed:
        """Return the state of the claim's vendor, machine, Node and pool, and its pods if they matter."""
        cluster = self._cluster
        observed = await self._ask_vendor(claim, client) if client else Observed(node=cluster.node_of(claim))
        deadline = None if claim.ending else ready_deadline(claim)
        if observed.adoptable and observed.former_node:
            observed = replace(observed, pods=await cluster.pods_on(observed.former_node))
        elif observed.node and deadline and self._clock.now() >= deadline:
            observed = replace(
                observed, pods=await cluster.pods_on(observed.node), outage=self._outage.includes(claim)
            )
        made_by_pool = labels.SPEND_FINALIZER in claim.metadata.finalizers
        return replace(
            observed,
            vendor=cluster.vendors.get(claim.spec.vendor)
            if client
            else None,  # It may have changed meanwhile.
            pool_paused=cluster.is_paused(claim.pool),
            pool_missing=made_by_pool and claim.pool is not None and cluster.pools.get(claim.pool) is None,
        )

    async def _ask_vendor(self, claim: GPUNodeClaim, client: VendorClient) -> Observed:
        """Observe the claim's machine, zones, Node and price. A vendor's error is recorded, not raised."""
        vendor, catalog, wanted = client.config.spec, self._book.catalog, claim.spec.instance_type
        hardware = catalog.hardware(vendor.cloud, wanted)
        exists = hardware or claim.has_condition(REGISTERED)
        observed = Observed(
            manages_nodes=client.manages_nodes,
            consistency_window=client.consistency_window,
            hardware=hardware,
            typo_hint=""
            if exists
            else did_you_mean(wanted, catalog.instance_types(vendor.cloud, vendor.region)),
        )
        try:
            observed = await self._with_machine(observed, claim, client)
            if not (
                claim.ending or claim.has_condition(REGISTERED) or observed.vendor_error or observed.adoptable
            ):
                observed = replace(observed, zones=await self._zones(claim, client))
        except VendorError as error:
            if observed.machine is None:
                observed = replace(observed, vendor_error=error)
            else:  # The look-up worked, and zones matter again only for the next attempt.
                observed = replace(observed, zones_error=error)
        provider_id = observed.machine.provider_id if isinstance(observed.machine, Machine) else None
        return replace(
            observed,
            node=self._cluster.node_of(claim, provider_id) if claim.status.attempt else None,
            former_node=self._former_node(claim) if observed.adoptable or not claim.status.attempt else None,
            price=self._price(claim, client, observed),
        )

    async def _with_machine(self, observed: Observed, claim: GPUNodeClaim, client: VendorClient) -> Observed:
        """Add the claim's machine to the observation or, before a launch, the connection test's result."""
        if not claim.may_have_machine:
            if claim.ending:
                adopts = may_adopt(claim, self._former_node(claim))
                return replace(observed, adoptable=await self._adoptable(claim, client) if adopts else None)
            if vendor_error := await client.check():
                return replace(observed, vendor_error=vendor_error)
            adoptable = await self._adoptable(claim, client)  # This waits for the vendor's first listing.
            return replace(observed, adoptable=adoptable, pool_overrun=self._pool_overrun(claim))
        if may_adopt(claim):
            with suppress(VendorError):  # A launch that is under way does not depend on listings.
                observed = replace(observed, adoptable=await self._adoptable(claim, client))
        node = self._cluster.node_of(claim)
        just_died = claim.has_condition(READY) and not (node and node.ready)
        steady = not (claim.ending or just_died) and claim.status.launched_at is not None
        return replace(observed, machine=await client.find(resolve.ref_of(claim), allow_cached=steady))

    async def _adoptable(self, claim: GPUNodeClaim, client: VendorClient) -> Machine | None:
        """Return the claim's listed machine if it is of a later attempt than the status records."""
        machine, attempt = await client.listed(claim.machine_uid), claim.status.attempt
        if machine is None or (attempt and machine.ref.attempt <= attempt.number):
            return None
        owners = self._cluster.claims.by("machine", claim.machine_uid)
        return None if any(owner.name != claim.name and not owner.ending for owner in owners) else machine

    def _pool_overrun(self, claim: GPUNodeClaim) -> Decimal | None:
        pool = self._cluster.pools.get(claim.pool or "")
        return (
            pool_overrun(pool, self._registry.clients(), self._cluster, self._book.catalog) if pool else None
        )

    def _former_node(self, claim: GPUNodeClaim) -> Node | None:
        return former_node(claim, self._cluster.nodes.by("claim", claim.name))

    async def _zones(self, claim: GPUNodeClaim, client: VendorClient) -> Sequence[str]:
        """Return the zones to try: the claim's own, or else its reserved slot's, or else the vendor's."""
        if claim.spec.zone:
            return [claim.spec.zone]
        if slot := client.config.status.slot_of(claim):
            return [slot.zone]
        return await client.zones(claim.spec.instance_type)

    def _price(self, claim: GPUNodeClaim, client: VendorClient, observed: Observed) -> Price | None:
        """Return the price of the claim's machine or, before a launch, of its offer. None if not needed."""
        vendor, catalog = client.config.spec, self._book.catalog
        if observed.adoptable:
            return resolve.price_of_machine(observed.adoptable, vendor, catalog) or resolve.price_of(
                claim, vendor, catalog
            )
        if isinstance(observed.machine, Machine):
            return (
                None
                if claim.has_condition(REGISTERED)
                else resolve.price_of_machine(observed.machine, vendor, catalog)
            )
        return None if claim.status.attempt else resolve.price_of(claim, vendor, catalog)
