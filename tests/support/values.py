"""Strategies for JSON values."""

from hypothesis import strategies as st

TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from("{}[]\"\\':,\n"), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.dictionaries(TEXTS, VALUES, min_size=1, max_size=3)
