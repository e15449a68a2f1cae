"""What every benchmark shares: the clock and the table."""

import gc
import time
from dataclasses import dataclass
from importlib import import_module
from statistics import median

from rich.console import Console
from rich.table import Table


@dataclass
class Row:
    """One case: toolwire's figure, and its peers' from the same run."""

    case: str
    unit: str
    toolwire: float
    peers: dict[str, float]


def cpu_seconds(fn):
    gc.collect()
    start = time.process_time()
    fn()
    return time.process_time() - start


def in_turns(fns, turns, measure=cpu_seconds):
    """The median time of each of `fns`. They take turns, so that a machine that slows down slows them all.

    The least time would let one lucky run of one side set the ratio.
    """
    times = [[measure(fn) for fn in fns] for _ in range(turns)]
    return [median(own) for own in zip(*times, strict=True)]


def figure(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def show(rows):
    table = Table("case", "unit", "toolwire", "beside", "its figure", "its ÷ toolwire's")
    for row in rows:
        own = [row.case, row.unit, figure(row.toolwire)]
        for name, value in row.peers.items():
            table.add_row(*own, name, figure(value), figure(value / row.toolwire) if row.toolwire else "")
            own = ["", "", ""]
        if not row.peers:
            table.add_row(*own)
    Console(markup=False, width=150).print(table)


def run_named(benchmark):
    return import_module(f"benchmarks.{benchmark}").run()
