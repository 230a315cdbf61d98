"""Explains why a pod gets no node, or a floor is not met, in words for the person who is waiting."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from gpupool.api import labels
from gpupool.api.gpu_resources import DRA_RESOURCES
from gpupool.api.pod import Pod
from gpupool.api.template import Taint
from gpupool.api.values import GIB, dollars
from gpupool.errors import listed
from gpupool.ledger.limits import Limits, QuotaRequest
from gpupool.planner.capacity import Shortfall, number
from gpupool.planner.groups import MissingGroupNodes
from gpupool.planner.offering import Offering
from gpupool.planner.preferences import PoolOfferings
from gpupool.planner.solve import NewNode, counts_used
from gpupool.scheduling.predicates import Insufficient, Rejection, first_rejection, gpus_first
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.selectors import DECIDED, UNDECIDED, Requirement

_MAX_CLAUSES = 4


class UnschedulableReason(StrEnum):
    """The kinds of reason for which a pod or a floor gets no node."""

    UNSUPPORTED = "Unsupported"
    NO_OFFER = "NoOfferFits"
    UNAVAILABLE = "OffersUnavailable"
    OVER_BUDGET = "OverBudget"
    AT_MAX = "AtMax"
    OVER_QUOTA = "OverQuota"


LIMITED = (UnschedulableReason.OVER_BUDGET, UnschedulableReason.AT_MAX, UnschedulableReason.OVER_QUOTA)
_REASON_OF_LIMIT = {"max": UnschedulableReason.AT_MAX, "cloud": UnschedulableReason.OVER_QUOTA}


class Unschedulable(NamedTuple):
    """Why a pod or a floor gets no node, as the reason and message of an Event."""

    cause: UnschedulableReason
    message: str

    def about(self, subject: str) -> "Unschedulable":
        """Return the same reason with the subject in front of its message."""
        return self._replace(message=f"{subject}: {self.message}")


PLANNER_LIMIT = Unschedulable(
    UnschedulableReason.UNAVAILABLE,
    "the planner ran out of time, or reached the most nodes that one plan may have",
)


class Explainer(NamedTuple):
    """Gives the reasons for whatever a finished plan has left unserved."""

    offerings: PoolOfferings
    limits: Limits  # Their usage includes `bought`.
    bought: Sequence[NewNode]
    group_size: int  # How many nodes the pool buys at once.

    def pod(self, needs: PodRequirements) -> Unschedulable:
        """Return why no node was bought for a pod with these requirements."""
        if needs.blocker:
            cause = UnschedulableReason.UNSUPPORTED if needs.uses_dra else UnschedulableReason.NO_OFFER
            return Unschedulable(cause, needs.blocker)
        return self._why([offering for offering in self.offerings.all if offering.fits(needs)], needs)

    def floors(self, floors: Shortfall) -> Iterator[Unschedulable]:
        """Yield, for each floor that falls short, why no more nodes were bought for it."""
        for name, missing in zip(("minOnDemand", "min", "warm"), floors, strict=True):
            if any(missing):
                able = [
                    offering
                    for offering in self.offerings.all
                    if not offering.requires_arch_selector
                    and not (offering.spot and name == "minOnDemand")
                    and any(have and wanted for have, wanted in zip(offering.size, missing, strict=True))
                ]
                yield self._why(able).about(f"{name} is short by {missing}")

    def groups(self, groups: Iterable[MissingGroupNodes]) -> dict[str | None, Unschedulable]:
        """Return, by group name, why the lost nodes of a group were not replaced."""
        return {
            missing.group: self._replace(group_size=missing.count_missing)
            ._why(missing.offerings(self.offerings.all))
            .about(f"group {missing.group} cannot be completed in {missing.zone}")
            for missing in groups
            if all(node.replaces_in != missing.group for node in self.bought)
        }

    def passed_over(self) -> list[str]:
        """Return why nodes were not bought from earlier preferences that could have held their pods."""
        served = dict.fromkeys((node.offering.rank, pod.needs) for node in self.bought for pod in node.pods)
        earlier = (
            [offering for offering in self.offerings.all if offering.rank < rank and offering.fits(needs)]
            for rank, needs in served
        )
        reasons = map(self._why_blocked, filter(None, earlier))
        return list(dict.fromkeys(reason.message for reason in reasons if reason is not PLANNER_LIMIT))

    def _why(self, able: Sequence[Offering], needs: PodRequirements | None = None) -> Unschedulable:
        """Return why none of the offerings in `able` was bought or, if it is empty, why there are none."""
        if able:
            return self._why_blocked(able)
        found = [why_rejected(self.offerings.all, needs)] if self.offerings.all and needs else []
        message = "; ".join([*found, *self.offerings.notes[:_MAX_CLAUSES]])
        return Unschedulable(
            UnschedulableReason.NO_OFFER,
            message or "none of the pool's preferences has an offer that counts towards it",
        )

    def _why_blocked(self, able: Sequence[Offering]) -> Unschedulable:
        """Return the back-off or limit that rules out the cheapest of these offerings in each preference."""
        clauses: dict[str, UnschedulableReason] = {}
        last_type, used, count = "", counts_used(self.bought), self.group_size
        for offering in _worth_naming(able):
            name = offering.capacity_type if offering.offer.instance_type == last_type else str(offering)
            last_type = offering.offer.instance_type
            if offering.backoff:
                clauses[f"{name} {offering.backoff.why}"] = UnschedulableReason.UNAVAILABLE
            elif spent := [limit for limit in offering.count_limits if used[limit] + count > limit.machines]:
                clauses[f"{name} {spent[0].why}"] = UnschedulableReason.UNAVAILABLE
            elif over := [request for request in self.limits.requests(offering) if not request.allows(count)]:
                subject = name if count == 1 else f"{count} x {name}"
                clauses[f"{subject} {over_quota(over[0], count)}"] = reason_of_limit(over[0])
        if not clauses:
            return PLANNER_LIMIT
        cause = min(clauses.values(), key=lambda cause: cause == UnschedulableReason.UNAVAILABLE)
        return Unschedulable(cause, listed(list(clauses), "; ", _MAX_CLAUSES))


def _worth_naming(offerings: Sequence[Offering]) -> Iterator[Offering]:
    """Yield each preference's cheapest offering and, if that is in back-off, its cheapest that is not."""
    for _, ranked in groupby(offerings, key=lambda offering: offering.rank):
        by_price = sorted(ranked, key=lambda offering: offering.usd_per_hour)
        available = [offering for offering in by_price if not offering.backoff][:1]
        # A back-off is worth a mention only if no other zone sells the same machine.
        yield from {str(offering): offering for offering in (by_price[0], *available)}.values()


def reason_of_limit(request: QuotaRequest) -> UnschedulableReason:
    """Return the reason to give when this limit keeps a machine from being bought."""
    return _REASON_OF_LIMIT.get(request.kind, UnschedulableReason.OVER_BUDGET)


def over_quota(request: QuotaRequest, count: int) -> str:
    """Return the end of a sentence that says how `count` more machines would exceed the quota."""
    total, limit = request.quota.used + request.amount * count, request.quota.limit
    if request.kind == "cloud":
        return (
            f"would bring the total to {number(total)} {request.unit}, over {request.name} of {number(limit)}"
        )
    if request.kind != "max":
        whose = f'GPUVendor "{request.name}"\'s' if request.kind == "vendor" else "the"
        return f"would bring the total to {dollars(total)}/h, over {whose} cap of {dollars(limit)}"
    if total.is_infinite():
        return f"has an unknown number of {request.name}, so it cannot be checked against the pool's max"
    return f"would bring the total to {number(total)} {request.name}, over the pool's max of {number(limit)}"


def why_rejected(offerings: Sequence[Offering], needs: PodRequirements) -> str:
    """Return why no offering holds the pod, in terms of the offerings that pass the most predicates."""

    def progress(rejection: tuple[int, Rejection]) -> tuple[int, object]:
        index, reason = rejection
        if isinstance(reason, Requirement):
            return index, needs.node_terms[0].index(reason)
        return index, gpus_first(reason) if isinstance(reason, Insufficient) else 0

    pod = Pod(name="", needs=needs)
    rejections = {offering: found for offering in offerings if (found := first_rejection(pod, offering))}
    furthest = max(rejections.values(), key=progress)
    closest = [offering for offering, rejection in rejections.items() if rejection == furthest]
    match reason := furthest[1]:
        case Requirement(key=key, operator=operator) if operator == DECIDED:
            why = f"its PodGroup needs nodes with the same {key}, which is not known before a node is bought"
            return why if "/" in key else f"{why}. If that is an alias in KAI, name the node label instead"
        case Requirement(key=key) if not any(reason in term for term in needs.as_declared.node_terms):
            return f"no offer has {reason}, which its volumes or devices need ({_label_hint(key, closest)})"
        case Requirement(key=key):
            return f"no offer matches its node selector {reason} ({_label_hint(key, closest)})"
        case Taint(key=key, value=value, effect=effect):
            return f"it does not tolerate the taint {key}{value and f'={value}'}:{effect}"
        case Insufficient(resource, amount):
            if not (most := max(offering.has(resource) for offering in closest)):
                hint = ": set it as a GPUVendor's gpuResourceName" if resource in DRA_RESOURCES else ""
                return f"it requests {resource}, which none of the pool's machines has{hint}"
            others = {other for _, other in rejections.values() if isinstance(other, Insufficient)} - {reason}
            beside = " and ".join(_amount(*other) for other in sorted(others, key=gpus_first))
            return (
                f"it requests {_amount(resource, amount)}, and the most that an offer"
                f"{beside and f' with {beside}'} has for pods is {_amount(resource, most)}"
            )
    return reason


def _label_hint(key: str, offerings: Sequence[Offering]) -> str:
    """Return the values that the offerings have for a label or, if they have none, how to give them one."""
    values = sorted({offering.labels.get(key, UNDECIDED) for offering in offerings} - {UNDECIDED})
    if values and key != labels.HOSTNAME:
        return f"the pool offers {', '.join(values[:8])}{', …' * (len(values) > 8)}"
    if key == labels.ZONE:
        return "list the zones in the GPUVendor"
    return "new nodes get such a label only from the pool's template"


def _amount(resource: str, amount: float) -> str:
    """Return an amount of a resource in words, such as `1.5 CPUs`."""
    if resource == "cpu":
        return f"{number(Decimal(amount) / 1000)} CPUs"
    if resource.startswith(("memory", "hugepages-", "ephemeral-storage")):
        return f"{number(Decimal(amount) / GIB)} GiB of {resource}"
    return f"{int(amount)} {resource}"
