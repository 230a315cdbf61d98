"""Turns the `exclusive-topology` annotations of LeaderWorkerSet and JobSet into pod affinities.

In a cluster, only the first pod of a group gets the affinities, and the others then select its domain. A plan
places all of them at once, and that first pod may have no GPU, so here every pod of the group gets them.
"""

from gpupool.api.fields import Json
from gpupool.scheduling.selectors import required

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def kept_together(template: Json, topology_key: str, label: str) -> Json:
    """Return the pod template with an affinity to the pods that have the same value of the label."""
    return _with_term(template, "podAffinity", _term(topology_key, label) | {"matchLabelKeys": [label]})


def kept_apart(template: Json, topology_key: str, label: str, scope: Json | None = None) -> Json:
    """Return the pod template with an anti-affinity to the pods that have another value of the label.

    `scope` has further fields of the term, which say which pods it covers.
    """
    term = _term(topology_key, label) | {"mismatchLabelKeys": [label]} | (scope or {})
    return _with_term(template, "podAntiAffinity", term)


def places_itself(template: Json, topology_key: str) -> bool:
    """Return True if the template has both an affinity and an anti-affinity by this topology key."""
    return all(
        any(term["topologyKey"] == topology_key for term in required(template["spec"], kind))
        for kind in ("podAffinity", "podAntiAffinity")
    )


def _term(topology_key: str, label: str) -> Json:
    """Return a term that selects the pods with this label. Its values are unique across namespaces."""
    return {
        "topologyKey": topology_key,
        "labelSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]},
    }


def _with_term(template: Json, kind: str, term: Json) -> Json:
    spec = template["spec"]
    affinity = (spec.get("affinity") or {}) | {kind: {_REQUIRED: [*required(spec, kind), term]}}
    return template | {"spec": spec | {"affinity": affinity}}
