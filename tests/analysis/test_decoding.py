"""`load_all` agrees with `codec.load`."""

from dataclasses import fields, is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import EnumMeta
from typing import get_args, get_origin, get_type_hints

import pytest

from gpupool.analysis import decoding
from gpupool.api.claim import GPUNodeClaim
from gpupool.api.codec import load
from gpupool.api.fields import json_name
from gpupool.errors import BadInput

BARE = {"metadata": {"name": "a"}, "spec": {"vendor": "aws", "instanceType": "one"}}
SCALARS = {
    str: "text",
    int: 3,
    bool: True,
    Decimal: "1.50",
    timedelta: "1h30m",
    datetime: "2026-08-11T11:00:00+02:00",
    date: "2026-08-11",
}


def filled(hint):
    """Return JSON of this type in which every field is set, and one that a newer version wrote."""
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        return {json_name(field.name): filled(hints[field.name]) for field in fields(hint)} | {"newer": 1}
    if isinstance(hint, EnumMeta):
        return list(hint)[-1].value
    if get_origin(hint) is dict:
        return {"key": filled(get_args(hint)[1])}
    if get_origin(hint) is tuple:
        return [filled(get_args(hint)[0])] * 2
    return filled(get_args(hint)[0]) if get_args(hint) else SCALARS[hint]


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(BARE, id="only the required fields"),
        pytest.param(filled(GPUNodeClaim), id="every field"),
        pytest.param(BARE | {"status": {"endedAt": None, "price": None}}, id="optional fields are null"),
    ],
)
def test_a_claim_is_the_same_without_the_slow_decoder(raw, monkeypatch):
    monkeypatch.delattr(decoding, "load")
    assert repr(decoding.load_all(GPUNodeClaim, [raw])) == repr([load(GPUNodeClaim, raw)])


def test_an_odd_claim_is_left_to_the_slow_decoder():
    raw = BARE | {"metadata": {"name": "a", "labels": None}}
    assert decoding.load_all(GPUNodeClaim, [raw]) == [load(GPUNodeClaim, raw)]


@pytest.mark.parametrize(
    "status",
    [
        pytest.param({"price": {"asOf": "2026-08-11"}}, id="a missing field"),
        pytest.param({"gpus": {"count": "many"}}, id="not a number"),
        pytest.param({"launchedAt": "noon"}, id="not a time"),
        pytest.param({"phase": "Asleep"}, id="an unknown phase"),
    ],
)
def test_a_bad_claim_gets_the_same_error(status):
    with pytest.raises(BadInput) as slow:
        load(GPUNodeClaim, BARE | {"status": status})
    with pytest.raises(BadInput) as fast:
        decoding.load_all(GPUNodeClaim, [BARE, BARE | {"status": status}])
    assert str(fast.value) == str(slow.value)
