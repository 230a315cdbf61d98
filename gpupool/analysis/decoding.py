"""Decodes thousands of objects of one kind, for a command that someone is waiting for.

`codec.load` inspects the type of every field of every object. Here each type is inspected once.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import EnumMeta
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from gpupool.api.codec import load
from gpupool.api.fields import Json, json_name
from gpupool.api.values import parse_duration, parse_time
from gpupool.errors import BadInput

T = TypeVar("T")
Decoder = Callable[[Any], Any]

_SCALARS: dict[type, Decoder] = {
    **dict.fromkeys((str, int, bool), lambda value: value),
    Decimal: Decimal,
    timedelta: parse_duration,
    datetime: parse_time,
    date: date.fromisoformat,
}


def load_all(cls: type[T], raws: Iterable[Json]) -> list[T]:
    """Return what `codec.load` returns for each object, or raise the same error."""
    decode, objects = _decoder(cast(Hashable, cls)), []
    for raw in raws:
        try:
            objects.append(decode(raw))
        except (BadInput, ArithmeticError, AttributeError, TypeError, ValueError):
            objects.append(load(cls, raw))  # It accepts the odd object, or says what is wrong with it.
    return objects


@cache
def _decoder(hint: Any) -> Decoder:
    """Return a function that turns JSON into a value of this type. Raises TypeError for an unknown type."""
    if hint in _SCALARS:
        return _SCALARS[hint]
    if isinstance(hint, EnumMeta):
        return hint
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        parts = {json_name(field.name): (field.name, _decoder(hints[field.name])) for field in fields(hint)}
        return lambda raw: hint(
            **{part[0]: part[1](value) for key, value in raw.items() if (part := parts.get(key))}
        )
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType and arguments[1:] == (NoneType,):
        present = _decoder(arguments[0])
        return lambda raw: None if raw is None else present(raw)
    if origin is tuple and arguments[1:] == (...,):
        item = _decoder(arguments[0])
        return lambda raw: tuple(map(item, raw))
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda raw: {key: entry(value) for key, value in raw.items()}
    raise TypeError(f"there is no decoder for {hint}")
