"""Parses and matches the selectors by which a pod chooses nodes and other pods, and its tolerations."""

import re
from collections.abc import Iterable, Mapping
from sys import intern
from typing import Any, NamedTuple, Self

from gpupool.api import labels
from gpupool.api.fields import Json
from gpupool.api.template import Effect, Taint
from gpupool.errors import BadInput

UNDECIDED = "?"
"""The value of a label that a future node will have, though nobody knows it yet."""

MATCHES, MISMATCHES = "matches", "does not match"
"""Operators that only device selectors yield. Their one value is a regular expression."""

DECIDED = "is decided"
"""An operator that only a PodGroup's topology yields. The label must exist, and not be undecided."""

MEMBER_OF = "member of"
"""How the labels begin that the planner gives to a PodGroup's pods. No real label has a space in its key."""

_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")


class Requirement(NamedTuple):
    """One expression of a label selector, such as `zone In (a, b)`."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, found: Mapping[str, str]) -> bool:
        """Return True if the labels satisfy the requirement. An undecided value satisfies only `Exists`."""
        value = found.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values and value != UNDECIDED
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if self.operator == DECIDED:
            return value not in (None, UNDECIDED)
        if self.operator in (MATCHES, MISMATCHES):
            hit = re.search(self.values[0], value or "") is not None
            return value not in (None, UNDECIDED) and hit == (self.operator == MATCHES)
        try:
            have, (bound,) = int(value or ""), map(int, self.values)
        except ValueError:
            return False
        return have > bound if self.operator == "Gt" else have < bound

    def __str__(self) -> str:
        if self.operator == "In" and len(self.values) == 1:
            return f"{self.key}={self.values[0]}"
        return f"{self.key} {self.operator} {', '.join(self.values)}".rstrip()


Term = tuple[Requirement, ...]
"""Requirements that must all hold."""


def matches_any(terms: Iterable[Term], node_labels: Mapping[str, str]) -> bool:
    """Return True if the labels satisfy every requirement of at least one term."""
    return any(all(requirement.matches(node_labels) for requirement in term) for term in terms)


def term(equal: Json | None, expressions: Iterable[Json] | None) -> Term:
    """Return the requirements of a selector's `matchLabels` and `matchExpressions`."""
    found = [Requirement(key, "In", (intern(value),)) for key, value in sorted((equal or {}).items())]
    for raw in expressions or ():
        if raw["operator"] not in _OPERATORS:
            raise BadInput(f"the operator {raw['operator']!r:.40} is not one of {', '.join(_OPERATORS)}")
        values = tuple(map(intern, raw.get("values") or ()))
        found.append(Requirement(intern(raw["key"]), raw["operator"], values))
    return tuple(found)


def node_terms(spec: Json) -> tuple[Term, ...]:
    """Return a pod's required node affinity, with its node selector added to every term."""
    selector = term(spec.get("nodeSelector"), None)
    if not (affinity := required(spec, "nodeAffinity")):
        return (selector,)
    return tuple(selector + found for found in selector_terms(affinity))


def selector_terms(node_selector: Json) -> tuple[Term, ...]:
    """Return the terms of a NodeSelector, as a pod's or a volume's node affinity has it."""
    terms = (
        term(None, raw.get("matchExpressions"))
        + tuple(field._replace(key=labels.HOSTNAME) for field in term(None, raw.get("matchFields")))
        for raw in node_selector.get("nodeSelectorTerms") or ()
    )
    return tuple(filter(None, terms))  # An empty term matches no node.


def required(spec: Json, kind: str) -> Any:
    """Return the required rules of one kind of affinity, such as `podAffinity`, from a pod's spec."""
    affinity = (spec.get("affinity") or {}).get(kind) or {}
    return affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}


class Toleration(NamedTuple):
    key: str
    any_value: bool
    value: str
    effect: str
    comparison: str = ""  # `Gt` or `Lt`, if the taint's value is compared as a number.

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        key, value, effect = (intern(raw.get(name) or "") for name in ("key", "value", "effect"))
        operator = raw.get("operator")
        return cls(key, operator == "Exists", value, effect, operator if operator in ("Gt", "Lt") else "")

    def tolerates(self, taint: Taint) -> bool:
        if self.key not in ("", taint.key) or self.effect not in ("", taint.effect):
            return False
        if self.comparison:
            return Requirement(taint.key, self.comparison, (self.value,)).matches({taint.key: taint.value})
        return self.any_value or self.value == taint.value


def tolerated(taint: Taint, tolerations: Iterable[Toleration]) -> bool:
    """Return True if the taint does not keep off a pod with these tolerations."""
    return taint.effect == Effect.PREFER_NO_SCHEDULE or any(
        toleration.tolerates(taint) for toleration in tolerations
    )


class PodSelector(NamedTuple):
    """Selects pods by their labels and namespace."""

    term: Term
    namespaces: tuple[str, ...]  # Empty for all.

    @classmethod
    def from_json(cls, raw: Json, namespace: str, own_labels: Mapping[str, str]) -> Self:
        """Read a pod affinity term. Any namespace selector is taken to match all namespaces."""
        selector = raw["labelSelector"]
        found = term(selector.get("matchLabels"), selector.get("matchExpressions")) + tuple(
            Requirement(key, operator, (own_labels[key],))
            for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in raw.get(field) or ()
            if key in own_labels
        )
        everywhere = raw.get("namespaceSelector") is not None
        return cls(found, () if everywhere else tuple(map(intern, raw.get("namespaces") or (namespace,))))

    @property
    def of_pod_group(self) -> bool:
        """Return True if it selects the members of a PodGroup or of one of its subgroups."""
        return any(requirement.key.startswith(MEMBER_OF) for requirement in self.term)

    def matches(self, namespace: str, found: Mapping[str, str]) -> bool:
        in_scope = not self.namespaces or namespace in self.namespaces
        return in_scope and all(requirement.matches(found) for requirement in self.term)


class AffinityTerm(NamedTuple):
    """A required term of pod affinity or anti-affinity: the pods that it selects, and its topology key."""

    key: str
    selector: PodSelector


class ScopedTerm(NamedTuple):
    """An affinity term that can be evaluated only with the labels of the cluster's namespaces."""

    unscoped: AffinityTerm  # As if a namespace selector matched every namespace.
    listed: tuple[str, ...]  # The namespaces that it covers whatever their labels.
    namespace_selector: Term

    @classmethod
    def from_json(cls, raw: Json, namespace: str, own_labels: Mapping[str, str]) -> Self:
        selector = raw.get("namespaceSelector") or {}
        return cls(
            AffinityTerm(raw["topologyKey"], PodSelector.from_json(raw, namespace, own_labels)),
            tuple(raw.get("namespaces") or ()),
            term(selector.get("matchLabels"), selector.get("matchExpressions")),
        )

    def among(self, namespaces: Mapping[str, Mapping[str, str]]) -> AffinityTerm | None:
        """Return the term for the namespaces that it covers, or None if there are none.

        `namespaces` has the labels of each. If it is empty, they are unknown, and all are covered.
        """
        if not (self.namespace_selector and namespaces):
            return self.unscoped
        selected = (
            name for name, found in namespaces.items() if matches_any([self.namespace_selector], found)
        )
        key, selector = self.unscoped
        covered = (*self.listed, *selected)
        return AffinityTerm(key, selector._replace(namespaces=covered)) if covered else None


class Spread(NamedTuple):
    """A topology spread constraint with `whenUnsatisfiable: DoNotSchedule`."""

    key: str
    selector: PodSelector
    max_skew: int
    min_domains: int
    honor_affinity: bool  # Only the nodes that match the pod's node affinity count.
    honor_taints: bool  # Only the nodes whose taints the pod tolerates count.

    @classmethod
    def from_json(cls, raw: Json, namespace: str, own_labels: Mapping[str, str]) -> Self:
        max_skew, min_domains = raw["maxSkew"], raw.get("minDomains") or 1
        if type(max_skew) is not int or type(min_domains) is not int or min(max_skew, min_domains) < 1:
            raise BadInput("maxSkew and minDomains must be whole numbers, 1 or more, without quotes")
        return cls(
            raw["topologyKey"],
            PodSelector.from_json(raw, namespace, own_labels),
            max_skew,
            min_domains,
            raw.get("nodeAffinityPolicy") != "Ignore",
            raw.get("nodeTaintsPolicy") == "Honor",
        )
