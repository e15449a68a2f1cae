"""Keeps the plain test run short."""

from zlib import crc32

import pytest


def sweep_half_of_the_variants(item):
    """A test that runs on several kinds of agent, each sync and async, takes one of the two for each kind.

    The other half are marked as sweeps. The test's name decides which half, so both get plain runs.
    """
    indices = getattr(getattr(item, "callspec", None), "indices", {})
    kind = indices.get("build", indices.get("chat"))
    if (
        kind is not None
        and "run" in indices
        and (kind + indices["run"] + crc32(item.originalname.encode())) % 2
    ):
        item.add_marker(pytest.mark.sweep)
