"""Converts between JSON and the resource types."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

import cattrs
from cattrs.gen import make_dict_structure_fn

from gpupool.api.fields import Json, json_name
from gpupool.api.values import format_duration, format_time, parse_duration, parse_time
from gpupool.errors import BadInput

T = TypeVar("T")

_CONVERTER = cattrs.Converter(detailed_validation=False)
_CONVERTER.register_structure_hook(Decimal, lambda text, _: Decimal(text))
_CONVERTER.register_structure_hook(timedelta, lambda text, _: parse_duration(text))
_CONVERTER.register_structure_hook(date, lambda text, _: date.fromisoformat(text))
_CONVERTER.register_structure_hook(datetime, lambda text, _: parse_time(text))


@_CONVERTER.register_structure_hook_factory(is_dataclass)
def _decoder(cls: type) -> Callable[[Json, Any], Any]:
    """Return the function that decodes a dataclass from the JSON names of its fields."""
    renamed: dict[str, Any] = {name: cattrs.override(rename=key) for name, key in _names(cls)}
    return make_dict_structure_fn(cls, _CONVERTER, **renamed)


def load(cls: type[T], raw: Json) -> T:
    """Decode a stored object as `cls`, or raise BadInput. Fields that a newer version wrote are ignored."""
    try:
        return _CONVERTER.structure(raw, cls)
    except KeyError as error:
        raise BadInput(f"cannot read this {cls.__name__}: it lacks the field {error}") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise BadInput(f"cannot read this {cls.__name__}: {error}") from error


def dump(value: Any) -> Any:
    """Return the JSON of a resource or of a part of one. Unset and empty fields are left out."""
    match value:
        case str():
            return str(value)
        case Decimal():
            return f"{value:f}"
        case datetime():
            return format_time(value)
        case date():
            return value.isoformat()
        case timedelta():
            return format_duration(value)
        case tuple():
            return [dump(item) for item in value]
        case dict():
            return {key: dump(item) for key, item in value.items()}
        case _ if is_dataclass(value):
            pairs = ((key, getattr(value, name)) for name, key in _names(value.__class__))
            return {key: dump(item) for key, item in pairs if item is not None and item not in ("", (), {})}
        case _:
            return value


@cache
def _names(cls: type) -> list[tuple[str, str]]:
    """Return the Python name and the JSON name of each field of a dataclass."""
    return [(field.name, json_name(field.name)) for field in fields(cls)]


def manifest(resource: Any) -> Json:
    """Return the body that creates a resource: its kind, its spec and the metadata that a client may set."""
    kind, meta = resource.KIND, dump(resource.metadata)
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": {
            key: meta[key] for key in ("name", "labels", "annotations", "finalizers") if key in meta
        },
        "spec": dump(resource.spec),
    }


def merge_patch(old: Json, new: Json) -> Json:
    """Return the JSON merge patch from `old` to `new`. It leaves alone any field that is in neither."""
    patch: Json = {key: None for key in old if key not in new}
    for key, value in new.items():
        before = old.get(key)
        if value != before:
            nested = isinstance(value, dict) and isinstance(before, dict)
            patch[key] = merge_patch(old[key], value) if nested else value
    return patch
