"""The formats that a test runs on: a few by default, and all of them in a sweep."""

import pytest

from toolwire.formats import format_names
from toolwire.formats.registry import resolve_format

FORMATS = [format for format in map(resolve_format, format_names()) if format.blocks]
# Between them these have every grammar, and every way of grouping calls.
_TYPICAL = {"hermes", "qwen-xml", "deepseek", "harmony", "mistral", "llama4", "gemma4", "minimax-m3"}


def swept(value, name):
    """A test's parameter for the format `name`, left to the sweep unless the format is typical."""
    return pytest.param(value, id=name, marks=() if name in _TYPICAL else pytest.mark.sweep)


every_format = pytest.mark.parametrize("format", [swept(format, format.name) for format in FORMATS])
