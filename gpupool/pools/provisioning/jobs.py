"""Finds nodes for whole jobs, in their turn and before any single pod.

A job's nodes are a group (`groups.py`): the nodes that are bought for it, and the existing nodes that it
borrows for their free room. They stay cordoned until the group has formed and the job's pods are there.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from gpupool.api import labels
from gpupool.api.pod import Pod
from gpupool.api.pool_status import GroupPhase, GroupStatus, Order, RollbackCause
from gpupool.api.provisioning_request import PROVISIONED
from gpupool.ledger.limits import Limits
from gpupool.planner.domains import has_topology, unbindable
from gpupool.planner.jobs import JobPlan, JobPlanner, describe_nodes, exceeded_limits
from gpupool.planner.nodes import SchedulingNode, schedule_existing
from gpupool.planner.reasons import UnschedulableReason
from gpupool.planner.solve import NewNode
from gpupool.pools.annotations import bought_for
from gpupool.pools.decision import PROBING, Event, PendingReason
from gpupool.pools.provisioning import groups, job_queue
from gpupool.pools.provisioning.backoff import job_backoffs
from gpupool.pools.provisioning.budgets import budget_timers, budgets_passed
from gpupool.pools.provisioning.job_queue import QUEUED, Head
from gpupool.pools.provisioning.orders import new_name, place_orders
from gpupool.pools.provisioning.pod_backoff import SCHEDULING_TIMEOUT, PendingPods
from gpupool.pools.state.node import StateNode
from gpupool.pools.state.observations import unknown_resources
from gpupool.pools.state.pool import PoolState
from gpupool.pools.state.timers import deadlines, run_timers
from gpupool.pools.state.workloads import by_workload
from gpupool.scheduling.jobs import Job
from gpupool.scheduling.topology import Location, Surroundings

LAUNCHING = "Launching"
_GANG_GRACE = timedelta(minutes=1)  # For a gang's pods to be recreated, or to be bound once it has formed.
_MAX_PURCHASES = 8  # In one decision, since each builds the pool's state again. The others follow at once.


@dataclass(kw_only=True)
class JobsResult:
    """What the pool does for its jobs now."""

    state: PoolState  # With the new orders, and with what is set aside for unfinished groups.
    groups: dict[str, GroupStatus]  # All of the pool's groups, by name.
    orders: list[Order] = field(default_factory=list)
    bought: list[NewNode] = field(default_factory=list)  # The node of each order.
    nominated: dict[str, list[Pod]] = field(default_factory=dict)  # By claim.
    progress: dict[str, PendingReason] = field(default_factory=dict)  # What each job waits for, by its key.
    unserved: list[tuple[Pod, PendingReason]] = field(default_factory=list)
    booked: set[str] = field(default_factory=set)  # The claims in the groups of jobs.
    held: set[str] = field(default_factory=set)  # Those of them that stay cordoned.
    heads: list[Head] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    timers: dict[Hashable, datetime] = field(default_factory=dict)

    def behind(self, pod: Pod) -> PendingReason | None:
        """Return the reason of the job that the pod must wait behind, or None if there is none."""
        budgets = self.state.snapshot.teams.budgets_of(pod.namespace) if self.heads else ()
        return next((head.reason for head in self.heads if head.holds_back(pod, budgets)), None)

    @property
    def draining(self) -> set[str]:
        """Return the claims that take no more batch pods, so that a head of the line gets its room."""
        waiting = any(not head.budgets for head in self.heads)
        return job_queue.nodes_to_empty(self.state) - self.booked if waiting else set()


def serve_jobs(
    state: PoolState, pending: PendingPods, rooms: dict[str, SchedulingNode], *, at_once: bool = False
) -> JobsResult:
    """Advance the jobs that have groups, and start the others. Their pods and new nodes are added to `rooms`.

    With `at_once`, nothing is left to a later decision, as `gpupool plan` needs.
    """
    server = _JobServer(state, pending, rooms, at_once)
    live = [group for group in state.groups if group.job and group.phase != GroupPhase.ROLLED_BACK]
    jobs = {(job.key, job.uid): job for job in state.jobs}
    for group in live:
        server.advance(group, jobs.get((group.job or "", group.job_uid)))
    started = {(group.job, group.job_uid) for group in live if group.name in server.result.groups}
    # A job that already runs in part holds nodes until it is whole again, so it goes first.
    for job in sorted(state.jobs, key=lambda job: not job.bound):
        if (job.key, job.uid) not in started or job.obstacle:
            server.start(job)
    return server.result


class _JobServer:
    """Serves one job after another. Each sees the pods, limits and free room that earlier ones left."""

    def __init__(
        self, state: PoolState, pending: PendingPods, rooms: dict[str, SchedulingNode], at_once: bool
    ) -> None:
        self.result = JobsResult(state=state, groups={group.name: group for group in state.groups})
        self._rooms = rooms
        self._at_once = at_once
        self._originals = {pod.uid: pod for pod in state.pending}
        self._retries = {pod.uid: pod for pod in pending.to_plan}
        self._backed_off = {pod.uid: why for pod, why in pending.backed_off}
        self._short: list[GroupStatus] = []  # Groups that lack nodes which are not to be had now.
        self._refused: dict[Hashable, PendingReason] = {}  # So that equal jobs are planned only once.
        self._purchases = 0
        self._expected: list[tuple[Pod, Location]] = []  # The nominated pods, for topology constraints.
        self._repelling: list[tuple[Pod, Location]] = []  # Those that matter even to a job that has none.
        for group in state.groups:
            if group.job and group.phase != GroupPhase.ROLLED_BACK:
                self.result.booked.update(node.name for node in groups.members(group, state.active))

    @property
    def _state(self) -> PoolState:
        return self.result.state

    def start(self, job: Job) -> None:
        """Give a job that has no group its free room and new nodes in the best zone, or say why not."""
        if job.request and job.request.since(PROVISIONED):  # Its booking has just ended.
            return
        if not (job.pods or job.obstacle):
            return
        why = self._why_not_now(job)
        if why is None:
            alike = job.key if self._attempts(job) or job.bound else None
            kind = alike, job.gang.namespace, frozenset(Counter(pod.needs for pod in job.pods).items())
            if why := self._refused.get(kind) or self._try_to_start(job):
                self._refused[kind] = why
        if why:
            self._wait(job, why, job.pods)

    def advance(self, group: GroupStatus, job: Job | None) -> None:
        """Place a job's pods on its group, replace any node that is missing, and form or end the group."""
        members = groups.members(group, self._state.active)
        if job is None or job.obstacle or (not job.pods and job.request and job.request.since(PROVISIONED)):
            self._advance_without_job(group, members)
            return
        placed, left = schedule_existing(job.pods, [self._rooms[node.name].copy() for node in members])
        if left and self._starts_afresh(group, job, members):
            self._end(group, members)
            return
        self._nominate(placed)
        group = replace(group, ready=sum(node.ready for node in members))
        if left and group.phase == GroupPhase.FORMED:
            group = replace(group, phase=GroupPhase.FORMING, deadline=self._state.now + self._timeout)
        elif group.phase == GroupPhase.FORMING and not left and group.ready == len(members):
            group = self._formed(replace(group, size=group.ready), job)
        self._store(group, job, members)
        if left:
            self._complete(group, job, members, left)

    def _starts_afresh(self, group: GroupStatus, job: Job, members: Sequence[StateNode]) -> bool:
        """Return True if a group that lacks nodes is of no more use, and what is left of its job starts anew.

        That is so once the job has begun to run, and if the zone has not supplied a single machine.
        """
        if group.phase == GroupPhase.FORMED:
            return bool(job.bound) or not job.request
        has_own = any(node.group == group.name for node in members)
        return not (
            has_own or group.booked_until or groups.cost_of(group, self._state.claims, self._state.now)
        )

    def _advance_without_job(self, group: GroupStatus, members: Sequence[StateNode]) -> None:
        """End the group of a job that runs or has gone. While requests cannot be read, theirs stay."""
        state = self._state
        if group.job_uid and state.snapshot.job_objects.requests is None:
            self.result.held.update({node.name for node in members} & set(state.pool.status.held_claims))
            return
        if group.phase == GroupPhase.FORMED:
            self._end(group, members)
            return
        key = "job gone", group.name
        timers = run_timers(state.previous_timers, [key], _GANG_GRACE, state.now)
        if group.job_uid or timers[key] <= state.now:
            self._roll_back(group, RollbackCause.WITHDRAWN)
        else:
            self.result.timers |= timers
            self.result.held.update(node.name for node in members)

    def _why_not_now(self, job: Job) -> PendingReason | None:
        """Return what keeps the job from being planned at all, or None."""
        if job.obstacle:
            return PendingReason(*job.obstacle)
        if job.request and (self._state.pool.spec.paused or self._state.pool.deleting):
            return self._state.provisioning_blocked
        if self._purchases >= _MAX_PURCHASES and not self._at_once:
            return PendingReason(PROBING, "the pool is first ordering nodes for earlier jobs")
        backed_off = next(
            (self._backed_off[pod.uid] for pod in job.pods if pod.uid in self._backed_off), None
        )
        return backed_off or (None if job.bound else self.result.behind(job.pods[0]))

    def _try_to_start(self, job: Job) -> PendingReason | None:
        """Start the job and return None, or return why it cannot start."""
        state, planner = self._state, self._planner(job, job.pods)
        nodes = {node.name: node for node in state.snapshot.nodes} if job.bound else {}
        home = {nodes[name].labels.get(labels.ZONE) for pod in job.bound if (name := pod.node_name) in nodes}
        options = sorted(planner.options(), key=lambda option: option.zone not in home)
        must_buy = not options or bool(options[0].plan.nodes)
        if must_buy and self._fits_beside_other_jobs(job):
            return None
        if must_buy and state.provisioning_blocked:
            return state.provisioning_blocked
        if not options:
            why = planner.why_not()
            first = all(head.budgets for head in self.result.heads)
            if first and self._team_would_pay(job, planner) and job_queue.fits_later(state, planner, why):
                self.result.heads.append(Head.of(job, state))
            return PendingReason(why.cause, why.message)
        for option in options:
            if not self._budgets_passed(job, option):
                return self._take(job, None, option)
        passed = self._budgets_passed(job, options[0])
        if all(self._within_reach(name, options[0]) for name in passed):
            self.result.heads.append(Head.of(job, state, passed))
        return next(iter(passed.values()))

    def _complete(
        self, group: GroupStatus, job: Job, members: Sequence[StateNode], left: Sequence[Pod]
    ) -> None:
        """Buy, in the group's zone, all the nodes that its other pods need, or keep their price set aside."""
        state, own = self._state, [node for node in members if node.group == group.name]
        useless = [node for node in own if node.ready and not self.result.nominated.get(node.name)]
        if useless and not job.bound:
            self._doubt(group, job, useless[0], left)
            return
        planner = self._planner(job, left, group.zone)
        options = [] if state.provisioning_blocked else planner.options()
        passed = self._budgets_passed(job, options[0]) if options else {}
        if options and not passed:
            why = self._take(job, group, options[0])
        else:
            why = state.provisioning_blocked or next(iter(passed.values()), None)
            why = why or PendingReason(*planner.why_not())
        if why:
            self._wait(job, why._replace(message=f"{groups.describe_group(group)}; {why.message}"), left)
            self._keep_or_yield(group, job, planner)

    def _doubt(self, group: GroupStatus, job: Job, node: StateNode, left: Sequence[Pod]) -> None:
        """Buy no more while a Ready node takes none of the job's pods, and roll back if that lasts."""
        message = f"{node.name} is Ready, but its resources, labels or taints suit none of the job's pods"
        self._wait(job, PendingReason(UnschedulableReason.NO_OFFER, message), left)
        self.result.timers |= deadlines([due := (node.ready_at or self._state.now) + SCHEDULING_TIMEOUT])
        if due <= self._state.now:
            self._roll_back(group, RollbackCause.UNFIT)

    def _keep_or_yield(self, group: GroupStatus, job: Job, planner: JobPlanner) -> None:
        """Set aside the price of a group's missing nodes, or roll it back if others hold what it needs."""
        state = self._state
        in_stock = tuple(replace(offering, backoff=None) for offering in planner.offerings.all)
        wanted = replace(planner, offerings=replace(planner.offerings, all=in_stock), limits=Limits())
        missing = wanted.cheapest[0]
        over = any(exceeded_limits(missing.plan.nodes, state.limits)) or self._budgets_passed(job, missing)
        types = set(group.instance_type.split(groups.MIXED))
        if over and not any(node.claim.ending for node in state.nodes):
            self._roll_back(group, RollbackCause.OVER_LIMIT)
        elif any(
            other.zone == group.zone and types.intersection(other.instance_type.split(groups.MIXED))
            for other in self._short
        ):
            self._roll_back(group, RollbackCause.YIELDED)
        else:
            self._short += [] if self.result.progress[job.key].reason == PROBING else [group]
            self._set_aside(job, missing.plan.nodes)

    def _take(self, job: Job, group: GroupStatus | None, option: JobPlan) -> PendingReason | None:
        """Order an option's nodes and borrow its free room, or return the probe that they must wait for."""
        state, found = self._state, option.plan
        nodes = [replace(new, group=0) for new in found.nodes]
        for _, why in state.failures.launch_batches(nodes, state.active, state.breaker, state.now):
            if why:
                return why
        # Where only a real node can show whether the pods fit, one goes first and the others follow.
        unknown = [] if self._at_once else [new for new in nodes if _unknown_resources(new)]
        if unknown and group and group.ready < len(groups.members(group, state.active)):
            return PendingReason(
                PROBING,
                f"one node is bought first, to find out how much {_unknown_resources(unknown[0])} it has",
            )
        self._nominate(found.placed)
        self._refused.clear()
        if not (group or nodes or job.request or set(state.pool.status.held_claims) & set(found.placed)):
            return None  # The scheduler can bind the gang as things are.
        name, to_buy = group.name if group else new_name(state.pool, job.key), unknown[:1] or nodes
        orders = place_orders(state, to_buy, self._originals, for_pending_pods=True, group=name)
        for order, new in zip(orders, to_buy, strict=True):
            self._rooms[order.name] = replace(new.room, name=order.name, planned=order.shapes)
            self._expect(order.name, [self._originals[pod.uid] for pod in new.pods])
        borrowed = [node for node in state.active if node.name in found.placed]
        deadline = state.now + self._timeout * (2 if unknown else 1)
        group = groups.with_nodes(
            group or groups.job_group(name, job, option.zone, deadline), state.active, nodes, borrowed
        )
        if group.ready == group.size:
            group = self._formed(group, job)
        self.result.groups[name] = group
        self._record_purchase(job, orders, to_buy)
        self._set_aside(job, [new for new in nodes if new not in to_buy])
        self._store(group, job, groups.members(group, self._state.active))
        return None

    def _record_purchase(self, job: Job, orders: Sequence[Order], nodes: Sequence[NewNode]) -> None:
        if orders:
            result, message = self.result, f"Buying {describe_nodes(nodes)} for {job.key}"
            result.orders += orders
            result.bought += nodes
            result.events.append(Event("Buying", message, orders[0].name))
            result.state = result.state.with_orders(orders, result.groups.values())
            self._purchases += 1

    def _fits_beside_other_jobs(self, job: Job) -> bool:
        """Return True, and count the job's pods there, if they fit in the spare room of another job."""
        for group in self.result.groups.values():
            names = [node.name for node in groups.members(group, self._state.active)] if group.job else []
            rooms = [self._rooms[name].copy() for name in names if name in self.result.booked]
            placed, left = schedule_existing(job.pods, rooms)
            if not left and self._topology_allows(job.pods, rooms):
                self._nominate(placed)
                message = f"it fits on the nodes of {group.job}, and waits for that job to start first"
                self.result.progress[job.key] = PendingReason(QUEUED, message)
                return True
        return False

    def _topology_allows(self, pods: Sequence[Pod], rooms: Sequence[SchedulingNode]) -> bool:
        """Return True if no topology constraint keeps the pods from where they stand in `rooms`."""
        cluster = self._surroundings(pods)
        return not (has_topology(pods, rooms, cluster) and unbindable(pods, rooms, cluster, {}, ()))

    def _planner(self, job: Job, pods: Sequence[Pod], zone: str | None = None) -> JobPlanner:
        """Return a planner that avoids the zones in which the job was rolled back lately."""
        state = self._state
        offerings, changes = job_backoffs(state.offerings, self._attempts(job), state.now)
        self.result.timers |= deadlines(changes)
        move = state.pool.status.move
        taken = (
            self.result.booked | state.assessment.outgoing | {*(move.leaving + move.targets if move else ())}
        )
        forming = {group.name for group in state.groups if group.phase != GroupPhase.FORMED}
        workloads = set(by_workload(pods))  # A node on its way for other pods is left to them.
        rooms = [
            room
            for node in state.active
            if node.name not in taken and node.group not in forming
            if (room := self._rooms[node.name]).free_units
            and (node.ready or workloads.issuperset(bought_for(node.claim)))
        ]
        retries = [self._retries.get(pod.uid, pod) for pod in pods]
        return JobPlanner(offerings, retries, rooms, state.limits, self._surroundings(pods), zone)

    def _attempts(self, job: Job) -> list[GroupStatus]:
        return groups.failed_attempts(self.result.groups.values(), job.key, job.uid)

    def _budgets_passed(self, job: Job, option: JobPlan) -> dict[str, PendingReason]:
        """Return the GPUBudgets that the option would pass. None binds a gang that buys nothing."""
        if not (option.plan.nodes or job.request):
            return {}
        passed = budgets_passed(self._state, job.gang.namespace, option.plan, self.result.nominated)
        self.result.timers |= budget_timers(self._state) if passed else {}
        return passed

    def _team_would_pay(self, job: Job, planner: JobPlanner) -> bool:
        """Return True if the job's GPUBudgets allow it, or will once the team's batch work has ended."""
        option = planner.cheapest[0]
        return all(self._within_reach(name, option) for name in self._budgets_passed(job, option))

    def _within_reach(self, budget: str, option: JobPlan) -> bool:
        """Return True if the GPUBudget is not spent, and its cap has room beside the team's services."""
        state = self._state
        cap = state.snapshot.teams.budgets[budget].spec.per_hour
        price = option.plan.usd_per_hour + job_queue.service_charge(state, budget)
        return cap is not None and price <= cap and not state.charges.exhausted(budget)

    @property
    def _timeout(self) -> timedelta:
        spec = self._state.pool.spec
        return spec.group.timeout if spec.group else spec.template.ready_timeout

    def _formed(self, group: GroupStatus, job: Job) -> GroupStatus:
        booking = job.request.booking_time if job.request else _GANG_GRACE
        until = self._state.now.replace(microsecond=0) + booking
        return replace(group, phase=GroupPhase.FORMED, booked_until=until)

    def _store(self, group: GroupStatus, job: Job, members: Sequence[StateNode]) -> None:
        """Record a live group, and hold each of its nodes until one of the job's pods can take it."""
        result, formed = self.result, group.phase == GroupPhase.FORMED
        result.groups[group.name] = group
        result.booked.update(node.name for node in members)
        result.timers |= deadlines([group.booked_until if formed else group.deadline])
        result.progress[job.key] = PendingReason(
            PROVISIONED if formed else LAUNCHING, groups.describe_group(group)
        )
        awaits_pods = job.request and job.request.cordons and not job.awaits_gpuless_pod
        for node in members:
            pods = result.nominated.get(node.name, ())
            if not formed or (awaits_pods and pods and all(pod.stand_in for pod in pods)):
                result.held.add(node.name)

    def _end(self, group: GroupStatus, members: Iterable[StateNode]) -> None:
        """Forget a group, which makes its nodes ordinary nodes of the pool."""
        del self.result.groups[group.name]
        self._let_go({node.name for node in members})

    def _roll_back(self, group: GroupStatus, cause: RollbackCause) -> None:
        state = self._state
        if not state.pool.spec.paused:
            self.result.groups[group.name] = groups.rolled_back(group, state.claims, state.now, cause)
            self._let_go(set(group.borrowed))

    def _let_go(self, claims: set[str]) -> None:
        self.result.booked -= claims
        self.result.held -= claims

    def _set_aside(self, job: Job, nodes: Sequence[NewNode]) -> None:
        if nodes:
            more = tuple((job.gang.namespace, new.offering) for new in nodes)
            self.result.state = replace(self._state, set_aside=self._state.set_aside + more)

    def _nominate(self, placed: Mapping[str, Sequence[Pod]]) -> None:
        for name, pods in placed.items():
            self._expect(name, [self._rooms[name].add(self._originals[pod.uid]) for pod in pods])

    def _expect(self, claim: str, pods: Sequence[Pod]) -> None:
        """Record that the pods will run on the claim's node."""
        self.result.nominated.setdefault(claim, []).extend(pods)
        location = self._rooms[claim].location
        self._expected += [(pod, location) for pod in pods]
        self._repelling += [(pod, location) for pod in pods if pod.needs.repels]

    def _surroundings(self, pods: Sequence[Pod]) -> Surroundings:
        """Return what topology constraints count for these pods, with the pods that were placed before."""
        expected = self._expected if any(pod.needs.topology for pod in pods) else self._repelling
        return self._state.snapshot.surroundings._replace(expected=tuple(expected))

    def _wait(self, job: Job, why: PendingReason, pods: Iterable[Pod]) -> None:
        self.result.progress[job.key] = why
        about_job = why._replace(message=f"{job.key}: {why.message}")
        self.result.unserved += [(pod, about_job) for pod in pods]


def _unknown_resources(new: NewNode) -> str:
    """Name the resources that a new node's pods request and that it may not have, or return ""."""
    return " and ".join(sorted({name for pod in new.pods for name in unknown_resources(pod, new.offering)}))
