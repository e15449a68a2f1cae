import pytest

from toolwire.core.arguments import fit_to_schema

INTEGER = {"type": "integer"}
DEFINITIONS = {
    "Stay": {"type": "object", "properties": {"nights": INTEGER}},
    "Loop": {"$ref": "#/$defs/Loop"},
}


def fit(value, schema):
    args, repairs = fit_to_schema(
        {"x": value}, {"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS}
    )
    return args["x"], repairs


@pytest.mark.parametrize(
    ("value", "schema", "fitted"),
    [
        ("3", INTEGER, 3),
        (3.0, INTEGER, 3),
        ("2.5", {"type": "number"}, 2.5),
        ("false", {"type": "boolean"}, False),
        ("null", {"type": ["integer", "null"]}, None),
        ("3", {"anyOf": [INTEGER, {"type": "null"}]}, 3),
        ("2", {"enum": [1, 2]}, 2),
        (12, {"type": "string"}, "12"),
        ('["1", 2]', {"type": "array", "items": INTEGER}, [1, 2]),
        ('{"nights": "2"}', {"$ref": "#/$defs/Stay"}, {"nights": 2}),
        ({"a": "1"}, {"type": "object", "additionalProperties": INTEGER}, {"a": 1}),
    ],
)
def test_a_value_with_one_reading_is_retyped_and_recorded(value, schema, fitted):
    result, repairs = fit(value, schema)
    assert repr(result) == repr(fitted)
    assert repairs[0].startswith("read x")


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ("3", {"type": ["string", "integer"]}),
        ("3", {"anyOf": [INTEGER, {}]}),
        ("3", {}),
        ("3", {"$ref": "#/$defs/Loop"}),
        ("3.5", INTEGER),
        ("007", INTEGER),
        ("1,000", INTEGER),
        ("true", INTEGER),
        ("1", {"type": "boolean"}),
        (1.10, {"type": "string"}),
        ('{"nights": 2', {"$ref": "#/$defs/Stay"}),
        ("one", {"type": "array"}),
    ],
)
def test_any_other_value_is_left_alone(value, schema):
    assert fit(value, schema) == (value, [])
