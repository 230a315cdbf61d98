"""What the readers of all workload kinds take, return and share."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from gpupool.api.fields import Json
from gpupool.errors import BadInput


class PodSet(NamedTuple):
    """The pods that a workload makes from one template."""

    role: str  # Such as "worker". It is empty for a kind that has only one template.
    template: Json
    replicas: int
    labels_of: Callable[[int], dict[str, str]] | None = None  # Gives the labels of one replica, by its index.
    exclusive: tuple[str, ...] = ()  # The topology keys by which groups of the pods get domains of their own.
    blocker: str | None = None  # Why no new node can run the pods.


class NotCounted(Exception):
    """The object's pods cannot be worked out from the files. The message says why."""


Lookup = Callable[[str, str], Json | None]  # Finds another object in the files by its kind and name.


class Context(NamedTuple):
    """What a workload's pods depend on besides its spec."""

    namespace: str
    name: str
    metadata: Json
    lookup: Lookup


Reader = Callable[[Json, Context], Iterator[PodSet]]  # Takes the object's spec.


def count_in(spec: Json, field: str, default: int) -> int:
    """Return a spec's count field, or the default if it is unset. Raises BadInput unless it is 0 or more."""
    if (count := spec.get(field)) is None:
        return default
    if type(count) is not int or count < 0:
        raise BadInput(f"{field} must be a whole number, 0 or more, without quotes")
    return count


def numbered(label: str, start: int = 0) -> Callable[[int], dict[str, str]]:
    """Return a function that gives each replica its number as this label."""
    return lambda index: {label: str(start + index)}


def overlaid(base: Json, over: Json, by_name: Collection[str] = ()) -> Json:
    """Return `base` with the fields of `over`. Maps are merged, and so are the lists in `by_name`."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = overlaid(base[key], value)
        elif key in by_name and value is not None and base.get(key):
            old, new = (
                {item.get("name") or f"{side}[{index}]": item for index, item in enumerate(items)}
                for side, items in (("base", base[key]), ("over", value))
            )
            result[key] = list(overlaid(old, new).values())
        elif value is not None:
            result[key] = value
    return result
