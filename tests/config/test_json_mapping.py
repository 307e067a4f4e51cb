"""A setting that is passed on to another program gets the types that the user typed."""

import json

import pytest
import yaml
from pydantic import TypeAdapter

from mmcot_ds.config.base import JsonMapping
from mmcot_ds.config.loader import _StrictLoader


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("{a: false, b: True, c: null}", {"a": False, "b": True, "c": None}),
        ("{a: 3, b: 1e-6, c: [1, {d: -2.5}]}", {"a": 3, "b": 1e-6, "c": [1, {"d": -2.5}]}),
        (
            "{a: 'false', b: \"3\", c: 010, d: High, e: no}",
            {"a": "false", "b": "3", "c": "010", "d": "High", "e": "no"},
        ),
    ],
)
def test_unquoted_values_are_read_as_json_and_quoted_ones_stay_text(typed, expected):
    value = TypeAdapter(JsonMapping).validate_python(yaml.load(typed, _StrictLoader))
    assert json.dumps(value) == json.dumps(expected)
