"""Turns a pod's ResourceClaims for whole GPUs into a resource request and node affinity.

The resource is the one that Kubernetes derives from a DeviceClass, such as
`deviceclass.resource.kubernetes.io/gpu.nvidia.com`. Of CEL, only the usual selectors are understood.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from sys import intern
from typing import NamedTuple, Self

from gpupool.api.fields import Json
from gpupool.api.gpu_resources import DRA_DRIVERS, DRA_PREFIX, wants_gpu
from gpupool.api.pod import DeviceClaimRef, Pod
from gpupool.api.resource_slice import FAMILY, MEMORY, PRODUCT, DeviceTaintRule
from gpupool.api.values import parse_quantity
from gpupool.errors import BadInput
from gpupool.scheduling.requirements import PodRequirements
from gpupool.scheduling.selectors import MATCHES, MISMATCHES, Requirement, Toleration, tolerated

_NVIDIA = r"\['gpu\.nvidia\.com'\]\."
_DRIVER = re.compile(r"device\.driver ?== ?'([^']*)'")
_TYPE = re.compile(r"device\.attributes\['[^']*'\]\.type ?== ?'([^']*)'")
_TEXT = re.compile(
    rf"device\.attributes{_NVIDIA}(productName|architecture)(\.lowerAscii\(\))?"
    r"(?: ?== ?'([^']*)'|\.(matches|contains|startsWith|endsWith)\('([^']*)'\))"
)
_MEMORY = re.compile(
    rf"device\.capacity{_NVIDIA}memory\.(compareTo|isGreaterThan|isLessThan)\(quantity\('([^']*)'\)\)"
    r"(?: ?(>=|<=|>|<|==) ?0)?"
)
_NOT_ALL_OF = re.compile(r"\|\||!\s*\(|\s\?\s")  # With one of these, an operand of && need not hold.
_MAX_TERMS = 64  # Each taint rule multiplies the terms of a pod's node affinity.
_ANCHORS = {"contains": "{}", "startsWith": "^{}", "endsWith": "{}$", None: "^{}$"}


class DeviceRequest(NamedTuple):
    """One request of a ResourceClaim for devices of a class."""

    device_class: str
    number: int | None  # None asks for all of a node's devices.
    selectors: tuple[str, ...]  # CEL expressions, all of which a device must satisfy.
    tolerations: tuple[Toleration, ...] = ()


def _expressions(holder: Json) -> tuple[str, ...]:
    """Return the conjuncts of the CEL selectors in a request or class, with uniform quotes and spaces."""
    return _conjuncts(selector["cel"]["expression"] for selector in holder.get("selectors") or ())


def _conjuncts(expressions: Iterable[str]) -> tuple[str, ...]:
    texts = (expression.replace('"', "'") for expression in expressions)
    parts = (part for text in texts for part in ([text] if _NOT_ALL_OF.search(text) else text.split("&&")))
    return tuple(" ".join(part.split()) for part in parts)


def _capacity_selectors(request: Json) -> tuple[str, ...]:
    """Return a request's `capacity.requests` as selectors, since they rule out the devices that have less."""
    wanted = (request.get("capacity") or {}).get("requests") or {}
    return tuple(
        f"device.capacity['gpu.nvidia.com'].{name.removeprefix('gpu.nvidia.com/')}"
        f".compareTo(quantity('{amount}')) >= 0"
        for name, amount in wanted.items()
    )


class DeviceClass(NamedTuple):
    name: str
    selectors: tuple[str, ...]

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        return cls(raw["metadata"]["name"], _expressions(raw.get("spec") or {}))


class ResourceClaim(NamedTuple):
    """A ResourceClaim, or the claim that a ResourceClaimTemplate would make."""

    key: str
    requests: tuple[DeviceRequest, ...]
    constrained: bool  # Its devices must have something in common, such as a PCIe root.
    allocated: tuple[str, ...] | None  # Once it is allocated, the driver of each of its devices.

    @classmethod
    def from_json(cls, raw: Json) -> Self:
        meta, spec = raw["metadata"], raw["spec"]
        devices = spec.get("spec", spec).get("devices") or {}
        requests = []
        for request in devices.get("requests") or ():
            exact = request.get("exactly") or (request.get("firstAvailable") or [request])[0]
            if type(count := exact.get("count", 1)) is not int or count < 1:
                raise BadInput("a request's count must be a whole number, 1 or more")
            number = None if exact.get("allocationMode") == "All" else count
            if not exact.get("adminAccess"):
                selectors = _expressions(exact) + _capacity_selectors(exact)
                tolerations = tuple(map(Toleration.from_json, exact.get("tolerations") or ()))
                requests.append(
                    DeviceRequest(intern(exact["deviceClassName"]), number, selectors, tolerations)
                )
        allocation = (raw.get("status") or {}).get("allocation")
        results = ((allocation or {}).get("devices") or {}).get("results") or ()
        return cls(
            f"{meta.get('namespace') or 'default'}/{meta['name']}",
            tuple(requests),
            bool(devices.get("constraints")),
            tuple(found["driver"] for found in results if not found.get("adminAccess"))
            if allocation
            else None,
        )


@dataclass(frozen=True, slots=True)
class Devices:
    """A cluster's ResourceClaims and templates by key, its DeviceClasses by name, and its taint rules."""

    claims: Mapping[str, ResourceClaim] = field(default_factory=dict)
    templates: Mapping[str, ResourceClaim] = field(default_factory=dict)
    classes: Mapping[str, DeviceClass] = field(default_factory=dict)
    taint_rules: Sequence[DeviceTaintRule] = ()

    def for_extended_resources(self, pod: Pod) -> PodRequirements:
        """Return the pod's requirements under the taint rules. A plain request for GPUs tolerates nothing."""
        needs = pod.needs
        for driver in DRA_DRIVERS if self.taint_rules and not pod.node_name else ():
            if needs.request(DRA_PREFIX + driver):
                needs = self._under_taint_rules(needs, driver, ())
        return needs

    def _under_taint_rules(
        self, needs: PodRequirements, driver: str, tolerations: Sequence[Toleration]
    ) -> PodRequirements:
        """Return `needs` plus what follows from the rules that would taint a new node's GPUs too."""
        for rule in sorted(self.taint_rules, key=lambda rule: rule.name):
            if rule.pool is None and rule.driver in (None, driver) and not tolerated(rule.taint, tolerations):
                of_class = self._class_selectors(rule.device_class) if rule.device_class else ()
                needs = _avoiding(needs, rule, of_class + _conjuncts(rule.expressions), driver)
        return needs

    def requirements(
        self, pod: Pod, needs: PodRequirements, first_users: Mapping[str, Pod]
    ) -> PodRequirements:
        """Return `needs` plus what the pod's claims require. A shared claim counts for its first user."""
        claims = {reference: self._claim(pod.namespace, reference) for reference in pod.device_claims}
        for reference, claim in claims.items():
            if claim is None:
                needs = _with_unknown_claim(needs, reference)
                continue
            first = first_users.get(claim.key, pod) if claim.key in self.claims and reference.claim else pod
            gpus = any(self._driver(request) for request in claim.requests)
            if gpus and not pod.node_name and (first is not pod or claim.allocated is not None):
                needs = needs.with_blocker(f"it must run on the node that has the GPUs of claim {claim.key}")
            elif claim.allocated is not None and gpus:
                drivers = claim.allocated if first is pod else ()
                needs = needs.with_requests(Counter(DRA_PREFIX + d for d in drivers if d in DRA_DRIVERS))
            else:
                needs = self._with_requests(needs, claim)
        # A pending pod that claims only other devices is none of a GPU pool's business.
        return needs._replace(uses_dra=bool(pod.node_name or needs.blocker))

    def _claim(self, namespace: str, reference: DeviceClaimRef) -> ResourceClaim | None:
        claim = self.claims.get(f"{namespace}/{reference.claim}")
        return claim or self.templates.get(f"{namespace}/{reference.template}")

    def _selectors(self, request: DeviceRequest) -> tuple[str, ...]:
        """Return the selectors of the request and its class."""
        return self._class_selectors(request.device_class) + request.selectors

    def _class_selectors(self, name: str) -> tuple[str, ...]:
        """Return the selectors of a DeviceClass. A driver's own class need not be known."""
        if found := self.classes.get(name):
            return found.selectors
        if name == "mig.nvidia.com":
            return "device.driver == 'gpu.nvidia.com'", "device.attributes[''].type == 'mig'"
        return (f"device.driver == '{name}'",)

    def _driver(self, request: DeviceRequest) -> str | None:
        """Return the GPU driver whose devices the request selects, or None if it is for other devices."""
        named = (found[1] for found in map(_DRIVER.fullmatch, self._selectors(request)) if found)
        return next((driver for driver in named if driver in DRA_DRIVERS), None)

    def _with_requests(self, needs: PodRequirements, claim: ResourceClaim) -> PodRequirements:
        """Return `needs` plus the GPUs and the node affinity of a claim that is not allocated yet."""
        if claim.constrained:
            needs = needs.with_unchecked("a constraint between devices")
        for request in claim.requests:
            if (driver := self._driver(request)) is None:
                needs = needs.with_unchecked("a claim for devices other than GPUs")
                continue
            needs = _selecting(needs, self._selectors(request))
            needs = self._under_taint_rules(needs, driver, request.tolerations)
            needs = needs.with_requests({DRA_PREFIX + driver: request.number or 1})
            if request.number is None:
                needs = needs.with_unchecked("a claim for all GPUs of a node")
        return needs


def _with_unknown_claim(needs: PodRequirements, reference: DeviceClaimRef) -> PodRequirements:
    """Return `needs` for a claim that cannot be read: the pod is served only for its other GPU requests."""
    if wants_gpu(needs.as_declared):
        return needs.with_unchecked("a claim for devices other than GPUs")
    name = reference.template or reference.claim
    return needs.with_blocker(
        f'it claims devices through Dynamic Resource Allocation, and "{name}" was not found. '
        f"A cluster's claims are read once a GPUVendor has gpuResourceName: {DRA_PREFIX}{DRA_DRIVERS[0]}"
    )


def _avoiding(
    needs: PodRequirements, rule: DeviceTaintRule, selectors: Iterable[str], driver: str
) -> PodRequirements:
    """Return `needs` kept off the driver's GPUs that a rule for all nodes taints through these selectors."""
    tainted, understood = list[Requirement](), True
    for selector in selectors:
        if named := _DRIVER.fullmatch(selector):
            if named[1] != driver:
                return needs
        elif kind := _TYPE.fullmatch(selector):
            if kind[1] not in ("gpu", "amdgpu"):
                return needs
        elif term := _text_term(selector) or _memory_term(selector):
            if driver != "gpu.nvidia.com":  # These terms are all about that driver's attributes.
                return needs
            tainted += term
        else:
            understood = False
    if rule.device is not None:
        return needs.with_unchecked("a DeviceTaintRule for one GPU of every node")
    if not understood or len(tainted) * len(needs.node_terms) > _MAX_TERMS:
        return needs.with_unchecked("a DeviceTaintRule's selector")
    if tainted:
        return needs.narrowed([(_negated(requirement),) for requirement in tainted])
    return needs.with_blocker(
        f'DeviceTaintRule "{rule.name}" taints the GPUs of every node, '
        f"and its request for GPUs does not tolerate {rule.taint.key}"
    )


def _negated(requirement: Requirement) -> Requirement:
    """Return the opposite of a requirement from `_text_term` or `_memory_term`."""
    if requirement.operator == MATCHES:
        return requirement._replace(operator=MISMATCHES)
    operator, step = ("Lt", 1) if requirement.operator == "Gt" else ("Gt", -1)
    return Requirement(requirement.key, operator, (str(int(requirement.values[0]) + step),))


def _selecting(needs: PodRequirements, selectors: Iterable[str]) -> PodRequirements:
    """Return `needs` narrowed to the nodes whose GPUs satisfy the selectors."""
    for selector in selectors:
        if kind := _TYPE.fullmatch(selector):
            if kind[1] not in ("gpu", "amdgpu"):
                return needs.with_blocker(f"it claims a device of type {kind[1]:.40}, and not a whole GPU")
        elif term := _text_term(selector) or _memory_term(selector):
            needs = needs.narrowed([term])
        elif not _DRIVER.fullmatch(selector):
            needs = needs.with_unchecked("a device selector")
    return needs


def _text_term(selector: str) -> tuple[Requirement, ...]:
    """Translate a selector on the product or architecture, or return () if it is not one."""
    if not (found := _TEXT.fullmatch(selector)):
        return ()
    attribute, lowered, equal, method, argument = found.groups()
    text = (argument if method else equal).replace(" ", "-")  # As in a label's value.
    if method != "matches":
        text = _ANCHORS[method].format(re.escape(text))
    elif not _is_simple_pattern(text):
        return ()
    flags = "(?i)" if lowered or attribute == "architecture" else ""
    return (Requirement(PRODUCT if attribute == "productName" else FAMILY, MATCHES, (flags + text,)),)


def _is_simple_pattern(pattern: str) -> bool:
    """Return True for a regular expression that means the same in RE2 and Python, and cannot take long."""
    word = r"[A-Za-z0-9.-]"
    shape = rf"\^?(?:{word}|\.[*+]|\({word}+(?:\|{word}+)*\))*\$?"
    cheap = len(pattern) <= 100 and sum(map(pattern.count, "*+(")) <= 3
    return cheap and re.fullmatch(shape, pattern) is not None


def _memory_term(selector: str) -> tuple[Requirement, ...]:
    """Translate a comparison of a GPU's memory, or return () if the selector is not one."""
    if not (found := _MEMORY.fullmatch(selector)):
        return ()
    try:
        mib = parse_quantity(found[2]) / 2**20
    except BadInput:
        return ()
    at_least = Requirement(MEMORY, "Gt", (str(math.ceil(mib) - 1),))
    at_most = Requirement(MEMORY, "Lt", (str(math.floor(mib) + 1),))
    terms: dict[str | None, tuple[Requirement, ...]] = {
        ">=": (at_least,),
        "<=": (at_most,),
        "==": (at_least, at_most),
        ">": (Requirement(MEMORY, "Gt", (str(math.floor(mib)),)),),
        "<": (Requirement(MEMORY, "Lt", (str(math.ceil(mib)),)),),
    }
    return terms.get({"isGreaterThan": ">", "isLessThan": "<"}.get(found[1], found[3]), ())
