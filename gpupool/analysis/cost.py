"""Reads a cluster's ledger, pools and claims, for `gpupool cost`."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

from gpupool.api.budget import GPUBudget
from gpupool.api.claim import GPUNodeClaim
from gpupool.api.codec import load
from gpupool.api.fields import Json
from gpupool.api.ledger import CARRIED_OVER, MONTH_LABEL, Account, Cost, GPULedger, LedgerTotals, sum_entries
from gpupool.api.meta import Kind
from gpupool.api.namespace import Namespace
from gpupool.api.pool import GPUPool
from gpupool.api.vendor import GPUVendor
from gpupool.errors import BadInput, did_you_mean
from gpupool.kube.client import Client
from gpupool.kube.cluster import cluster_id
from gpupool.kube.errors import NotServed
from gpupool.kube.kinds import NAMESPACE
from gpupool.ledger.opening import opening_record
from gpupool.ledger.periods import Span
from gpupool.ledger.recording import Fleet, unrecorded
from gpupool.ledger.teams import Teams
from gpupool.ledger.view import LedgerView


@dataclass(frozen=True, kw_only=True, slots=True)
class CostData:
    """The objects that the figures for some spans of days come from."""

    now: datetime
    pools: Sequence[GPUPool]
    fleet: Fleet
    ledgers: Sequence[GPULedger]  # Those with entries in the spans, and last of all the newest.
    first_day: str  # Of the whole ledger, if it has one.
    cluster_id: str

    def view(self) -> LedgerView:
        return LedgerView.of(map(LedgerTotals.of, self.ledgers))

    def end(self) -> LedgerView:
        """Return a view that only says where the ledger ends."""
        return LedgerView((), self.ledgers[-1].spec.through, self.ledgers[-1].spec.deferred)

    def entries(self, span: Span, pools: Collection[str], *, daily: bool) -> list[tuple[Account, Cost]]:
        """Return the entries of these days, for these pools or for all, with the cost not yet recorded.

        Unless `daily`, days are told apart only as far as it matters which budgets existed on them.
        """
        created = (budget.metadata.creation_timestamp for budget in self.fleet.teams.budgets.values())
        cuts = sorted({span.end, *(moment.date() for moment in created if moment)})

        def day_for(day: date) -> date | None:
            return (day if daily else cuts[bisect_left(cuts, day)]) if span.includes(day) else None

        recent = (
            entry for entry in unrecorded(self.end(), self.fleet, self.now) if span.includes(entry[0].day)
        )
        entries = (*sum_entries(self.ledgers, day_for), *recent)
        return [entry for entry in entries if not pools or entry[0].pool in pools]

    def carried_over_until(self) -> date | None:
        """Return the day on which the ledger was opened, if earlier spend was carried over into it."""
        first = self.ledgers[0]
        return first.spec.through.date() if first.name == CARRIED_OVER and first.spec.entries else None

    def check_pools(self, names: Sequence[str]) -> None:
        """Raise BadInput if a name is of no pool, present or past."""
        known = {pool.name for pool in self.pools}
        if not known.issuperset(names):
            known |= self.view().pools
        if missing := next((name for name in names if name not in known), None):
            raise BadInput(f"there is no GPUPool {missing[:63]!r}.{did_you_mean(missing, known)}")


async def read_cost_data(
    spans: Sequence[Span],
    now: datetime,
    kubeconfig: Path | None,
    context: str | None,
    *,
    details: Collection[str] = (),
) -> CostData:
    """Read what the figures for these spans need. `details` may name `teams` and `cloud`, which need more.

    Claims are read before the ledger, so that a claim that is deleted between the reads is in the ledger.
    """
    async with Client.connect(kubeconfig, context) as client:
        current = any(span.end > now.date() for span in spans)
        names = [
            raw["metadata"]["name"] for raw in await _list_new(client, GPULedger.KIND, only_metadata=True)
        ]
        days = sorted(set(names) - {CARRIED_OVER})
        # Days before the newest one are complete, so they need no claims.
        complete = bool(days) and not current and all(span.end.isoformat() <= days[-1] for span in spans)
        claims = [] if complete else [load(GPUNodeClaim, raw) for raw in await client.list(GPUNodeClaim.KIND)]
        pools = [load(GPUPool, raw) for raw in await client.list(GPUPool.KIND)]
        ledgers = await _read_ledgers(client, spans, days) or [opening_record(pools, claims, now)]
        teams, vendors, identity = Teams(), [], ""
        if "teams" in details:
            budgets = [load(GPUBudget, raw) for raw in await _list_new(client, GPUBudget.KIND)]
            teams = Teams(budgets, map(Namespace.from_json, await client.list(NAMESPACE, only_metadata=True)))
        if "cloud" in details:
            vendors = [load(GPUVendor, raw) for raw in await client.list(GPUVendor.KIND)]
            identity = await cluster_id(client)
    return CostData(
        now=now,
        pools=pools,
        fleet=Fleet(claims=claims, vendors={vendor.name: vendor for vendor in vendors}, teams=teams),
        ledgers=ledgers,
        first_day=min(days, default=""),
        cluster_id=identity,
    )


async def _read_ledgers(client: Client, spans: Sequence[Span], days: Sequence[str]) -> list[GPULedger]:
    """Return the objects of the months that the spans touch, and the newest, in the order of writing."""
    months = {
        day[:7] for day in days for span in spans if f"{span.start:%Y-%m}" <= day < span.end.isoformat()
    }
    raws = await _list_new(
        client, GPULedger.KIND, labels=f"{MONTH_LABEL} in ({','.join([CARRIED_OVER, *months])})"
    )
    if days and days[-1][:7] not in months and (newest := await client.get(GPULedger.KIND, days[-1])):
        raws.append(newest)
    return sorted(
        map(GPULedger.from_json, raws), key=lambda ledger: (ledger.name != CARRIED_OVER, ledger.name)
    )


async def _list_new(client: Client, kind: Kind, **selection: object) -> list[Json]:
    """List a kind that a cluster which still runs the first release does not have."""
    with suppress(NotServed):
        return await client.list(kind, **selection)
    return []
