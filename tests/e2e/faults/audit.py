"""The run's checks. Each asks the cloud's ledger what exists and what it cost, never our own status."""

from collections import Counter
from decimal import Decimal

from gpupool.api import labels
from gpupool.ledger.periods import Period
from gpupool.ledger.spend import spend
from gpupool.ledger.view import LedgerView
from tests.e2e.faults.market import SpotMarket
from tests.e2e.kit.describe import describe

CHECKS = ("leak", "double purchase", "cap", "spend", "unplaced pod", "busy node", "unused node", "booking")
LEAK, DOUBLE, CAP, SPEND, UNPLACED, BUSY, UNUSED, BOOKING = CHECKS
IMAGE = "example.com/image"  # A label of the pools' templates, whose change is drift.


class Violation(Exception):
    def __init__(self, check, message):
        super().__init__(f"{check}: {message}")
        self.check = check


class Limit:
    """A figure that the run edits. The controller may act on the old one until things are next calm."""

    def __init__(self, value):
        self.value = self.highest = value

    def set(self, value):
        self.value, self.highest = value, max(value, self.highest)
        return value

    def forget(self):
        self.highest = self.value


class Audit:
    """`caps` is by label and value, as in (labels.POOL, "a"); `wanted` is each pool's pods and warm GPUs."""

    def __init__(self, world, caps, wanted):
        self.market = SpotMarket(world)
        self.images = {}  # By pool, the image label that its template has now.
        self.restoring = False  # Claims vanish and return, though no machine does.
        self.damaged = set()  # The machines that a fault has struck: buying another in their place is right.
        self.unhealthy = set()  # Those of them that still run their pods, and so may not be removed.
        self.reprieved = set()  # Those of them whose claim was deleted, until a restore lost the deletion.
        self.tearing_down = False  # The pools are deleted, which permits every removal.
        self._bound = {}  # By pod UID: its Node, and the resourceVersion at which it was bound there.
        self._stays = []  # The same for pods that have left, with the resourceVersion at which they did.
        self._removals = []  # Claims that began to end for no permitted cause, as they were written then.
        self._used_nodes = set()
        self._world, self._caps, self._wanted = world, caps, wanted
        self._violations = []
        self._last_seen = {}
        world.cloud.listeners.append(self._machine_changed)
        world.claims.subscribe(self._claim_changed)
        world.all_pods.subscribe(self._pod_changed)

    def raise_if_violated(self, last_faults):
        for claim in self._removals:  # Two watches may arrive in any order, but etcd numbers all writes.
            for node, bound, left in self._stays:
                if node == claim.status.node.name and bound < int(claim.metadata.resource_version) < left:
                    self._report(BUSY, f"{claim.name} was removed under a pod: {claim.status.failure}")
        if self._violations:
            check, message = self._violations[0]
            raise Violation(check, f"{message}\nlast faults: {[name for name, _ in last_faults]}")

    def _report(self, check, message):
        self._violations.append((check, f"{message}\n{describe(self._world)}"))

    def _machine_changed(self, machine):
        if not machine.running or machine.claim is None:  # A NodePool launches machines without claims.
            return
        cloud = self._world.cloud
        twins = [other for other in cloud.ledger if other.claim == machine.claim]
        if len(twins) > 1:
            self._report(DOUBLE, f"one claim has had {twins}")
        if machine.boot != cloud.boot:
            self.damaged.add(machine)
        for (label, value), cap in self._caps.items():
            within = (live for live in cloud.live() if live.labels.get(label) == value)
            rate = sum(map(self.market.lowest_price, within))
            if machine is cloud.ledger[-1] and machine.labels.get(label) == value and rate > cap.highest:
                total = f"{machine} took {value} to ${rate}/h, over ${cap.highest}/h"
                self._report(CAP, "\n".join([total, *self._machines_of(label, value)]))

    def _machines_of(self, label, value):
        """Describe each live machine with this label, beside what its claim says that it costs."""
        for machine in self._world.cloud.live():
            if machine.labels.get(label) == value:
                claim = self._world.claims.get(machine.claim)
                ours = f"{claim.phase} at ${claim.usd_per_hour}/h" if claim else "no claim"
                yield f"{machine} at ${self.market.price(machine)}/h: {ours}"

    def _pod_changed(self, old, new):
        if new and new.node_name and not new.deleting:
            self._bound.setdefault(new.uid, (new.node_name, int(new.resource_version)))
            self._used_nodes.add(new.node_name)
        elif new and new.uid in self._bound:
            self._stays.append((*self._bound.pop(new.uid), int(new.resource_version)))

    def _may_be_removed(self, claim):
        doomed = {machine.claim for machine in self.damaged - self.unhealthy}
        return (
            self.tearing_down
            or labels.HANDED_BACK in claim.metadata.annotations
            or claim.name in doomed
            or not (claim.pool and claim.has_condition("Initialized"))
        )

    def lose_deletions(self):
        """Note the machines of deleted claims, which a backup leaves out. Their pools may adopt them anew."""
        deleted = {claim.name for claim in self._world.claims.all() if claim.deleting}
        self.reprieved |= {machine for machine in self.damaged - self.unhealthy if machine.claim in deleted}

    def pays_for_few_unused_nodes(self, most):
        """Whether no pool has more than this many machines that have never run a pod."""
        unused = (
            machine for machine in self._world.cloud.live() if machine.node_name not in self._used_nodes
        )
        pools = Counter(machine.labels.get(labels.POOL) for machine in unused)
        return all(count <= most for pool, count in pools.items() if pool)

    def _claim_changed(self, old, new):
        self._last_seen[(new or old).name] = new or old
        if self.restoring:
            return
        if old and new and new.ending and not old.ending and not self._may_be_removed(new):
            self._removals.append(new)
        if old and (new is None or new.status.ended_at):
            if left := [machine for machine in self._world.cloud.live() if machine.claim == old.name]:
                self._report(LEAK, f"the claim has ended, but not {left}")
        elif old is None and new.pool:
            struck = {machine.claim for machine in self.damaged}
            claims = (
                claim for claim in self._world.claims.all() if claim.pool == new.pool and not claim.ending
            )
            sound = sorted(
                claim.name for claim in claims if claim.name not in struck and claim.phase != "NotReady"
            )
            if len(sound) > (most := self._wanted[new.pool].highest + self._may_replace(new.pool)):
                self._report(DOUBLE, f"{new.pool} wants {most} one-GPU machines, and has {sound}")

    def _may_replace(self, pool):
        """Return 1 if the pool has a node with an old image, whose replacement comes before it goes."""
        claims = (claim for claim in self._world.claims.all() if claim.pool == pool)
        return int(any(claim.spec.labels.get(IMAGE) != self.images.get(pool) for claim in claims))

    def check_spend(self):
        """Return the largest error, as a share, of the pools that launched their own machines."""
        world, now = self._world, self._world.clock.now()
        billed = Counter()
        for machine in world.cloud.ledger:
            billed[machine.labels.get(labels.POOL)] += self.market.bill(machine, now)
        errors, view = [], LedgerView.of(world.ledgers.all())
        for pool in (pool for pool in world.pools.all() if not pool.spec.node_pool):
            claims = [claim for claim in world.claims.all() if claim.pool == pool.name]
            (ours,) = (
                spent.total for spent in spend(pool, claims, view, now) if spent.period == Period.QUARTER
            )
            errors.append(abs(ours - billed[pool.name]) / billed[pool.name])
            if errors[-1] > Decimal("0.01"):
                totals = f"{pool.name} counts ${ours:.2f}; the cloud billed ${billed[pool.name]:.2f}"
                raise Violation(SPEND, "\n".join([totals, *self._furthest_off(pool.name, now)]))
        return max(errors)

    def _furthest_off(self, pool, now):
        machines = {machine.claim: machine for machine in self._world.cloud.ledger}
        found = []
        for name, claim in self._last_seen.items():
            status, machine = claim.status, machines.get(name)
            ours = (status.launched_at or now, (status.launched_at and status.ended_at) or now)
            theirs = (machine.started, machine.ended or now) if machine else (now, now)
            if claim.pool == pool:
                off = abs((ours[1] - ours[0]) - (theirs[1] - theirs[0]))
                found.append(
                    (off, f"{name} is off by {off}: {' '.join(map(str, ours + theirs))} {status.failure}")
                )
        return [line for _, line in sorted(found, reverse=True)[:3]]
