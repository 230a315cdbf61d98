"""A ResourceSlice, trimmed to the whole GPUs that a DRA driver publishes for one node, and the
DeviceTaintRules by which an administrator takes GPUs out of use.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from sys import intern
from typing import NamedTuple, Self

from gpupool.api.fields import Json
from gpupool.api.gpu_resources import DRA_DRIVERS, DRA_PREFIX
from gpupool.api.node import Node
from gpupool.api.template import Effect, Taint
from gpupool.api.values import parse_quantity

PRODUCT, MEMORY, FAMILY = (f"nvidia.com/gpu.{name}" for name in ("product", "memory", "family"))
_KEEPS_PODS_OFF = (Effect.NO_SCHEDULE, Effect.NO_EXECUTE)


class DeviceTaintRule(NamedTuple):
    """A rule that taints the devices of a driver, a pool of devices and a name. None stands for any."""

    name: str
    taint: Taint
    driver: str | None
    pool: str | None  # The GPU drivers name it after the node. A rule without one covers new nodes too.
    device: str | None
    device_class: str | None = None  # Only Kubernetes 1.34 has this field and the next.
    expressions: tuple[str, ...] = ()  # In CEL. A device must satisfy all of them.

    @classmethod
    def from_json(cls, raw: Json) -> Self | None:
        """Decode a rule, or return None if it keeps no pod off a device."""
        selector, taint = raw["spec"].get("deviceSelector"), raw["spec"]["taint"]
        if selector is None or taint.get("effect") not in _KEEPS_PODS_OFF:
            return None
        return cls(
            raw["metadata"]["name"],
            Taint(key=taint["key"], value=taint.get("value") or "", effect=Effect(taint["effect"])),
            driver=selector.get("driver"),
            pool=selector.get("pool"),
            device=selector.get("device"),
            device_class=selector.get("deviceClassName"),
            expressions=tuple(found["cel"]["expression"] for found in selector.get("selectors") or ()),
        )

    def surely_selects(self, driver: str) -> bool:
        """Return True if no CEL has to be evaluated to see that the rule is for this driver's GPUs."""
        return not self.expressions and {self.driver, self.device_class} <= {None, driver}


class ResourceSlice(NamedTuple):
    node_name: str
    driver: str
    pool: str
    generation: int
    gpus: tuple[str, ...]  # Their names.
    labels: dict[str, str]  # What GPU feature discovery would say of these GPUs.

    @classmethod
    def from_json(cls, raw: Json) -> Self | None:
        """Decode a slice of a GPU driver, and return None for any other."""
        spec = raw["spec"]
        if spec["driver"] not in DRA_DRIVERS or not spec.get("nodeName"):
            return None
        gpus = list(filter(_is_usable_gpu, spec.get("devices") or ()))
        labels = _labels(gpus[0]) if gpus and spec["driver"] == "gpu.nvidia.com" else {}
        pool, names = spec["pool"], tuple(intern(gpu["name"]) for gpu in gpus)
        return cls(spec["nodeName"], spec["driver"], pool["name"], pool["generation"], names, labels)

    def count_gpus(self, rules: Sequence[DeviceTaintRule]) -> int:
        """Return how many of its GPUs no rule for this pool of devices has tainted.

        A rule for all pools takes no GPU away, since a replacement for the node would be no better. Nor does
        one that only may select the GPUs, since a node that lacks GPUs is repaired.
        """
        tainted = {
            rule.device for rule in rules if rule.pool == self.pool and rule.surely_selects(self.driver)
        }
        return 0 if None in tainted else len(set(self.gpus) - tainted)


def _is_usable_gpu(device: Json) -> bool:
    """Return True for a whole GPU that has no taint. A driver taints a GPU that is sick."""
    tainted = any(taint.get("effect") in _KEEPS_PODS_OFF for taint in device.get("taints") or ())
    return _text(device, "type") in ("", "gpu", "amdgpu") and not tainted


def _text(device: Json, attribute: str) -> str:
    return str((device.get("attributes") or {}).get(attribute, {}).get("string", ""))


def _labels(device: Json) -> dict[str, str]:
    memory = (device.get("capacity") or {}).get("memory", {}).get("value")
    found = {
        PRODUCT: _text(device, "productName").replace(" ", "-"),
        FAMILY: _text(device, "architecture").replace(" ", "-").lower(),
        MEMORY: str(int(parse_quantity(memory)) // 2**20) if memory else "",
    }
    return {key: value for key, value in found.items() if value}


def with_devices(node: Node, slices: Sequence[ResourceSlice], rules: Sequence[DeviceTaintRule] = ()) -> Node:
    """Return the Node with the GPUs of its slices as an allocatable resource, as a device plugin's are."""
    newest = {(found.driver, found.pool): found.generation for found in sorted(slices, key=lambda s: s[:4])}
    gpus, labels = Counter[str](), dict[str, str]()
    for found in slices:
        if found.generation == newest[found.driver, found.pool]:
            gpus[DRA_PREFIX + found.driver] += found.count_gpus(rules)
            labels |= found.labels
    others = {name: amount for name, amount in node.allocatable.items() if not name.startswith(DRA_PREFIX)}
    return replace(node, allocatable=others | gpus, labels=labels | node.labels)
