"""Run the benchmarks, or those that are named; write their tables into the docs, and draw the chart."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.chart import draw
from benchmarks.measure import run_named, show
from benchmarks.page import write_table

NAMES = [
    "chat",
    "history",
    "formats",
    "templates",
    "hooks",
    "storage",
    "scale",
    "concurrency",
    "workers",
    "startup",
    "providers",
    "gateway",
    "recording",
]


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {unknown.pop()!r}. Choose from {', '.join(NAMES)}.")
    # A process for each, so that none pays for what another has loaded.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            if rows := pool.submit(run_named, name).result():
                show(rows)
                write_table(name, rows)
    draw()


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
