"""Time and peak memory at ten times the size, beside ten times the figure at the usual size."""

import tracemalloc

from benchmarks import clients, payloads
from benchmarks.measure import Row, in_turns, show


def long_reply(make_stream):
    def prepare(size):
        model = clients.chat_toolwire(make_stream(size)).bind_tools(payloads.TOOLS)
        return lambda: model.invoke("Go.")

    return prepare


def long_history(size):
    model, messages = clients.chat_toolwire(payloads.text_stream(1)), payloads.history(size)
    return lambda: model.invoke(messages)


def many_tools(size):
    model, tools = clients.chat_toolwire(payloads.text_stream(1)), payloads.tool_list(size)
    return lambda: model.bind_tools(tools).invoke("Go.")


CASES = {
    "argument deltas": (long_reply(payloads.call_stream), 5000),
    "text deltas": (long_reply(payloads.text_stream), 5000),
    "messages": (long_history, 400),
    "tools": (many_tools, 100),
}


def peak_megabytes(fn):
    tracemalloc.start()
    fn()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run():
    rows = []
    for name, (prepare, size) in CASES.items():
        runs = [prepare(size), prepare(10 * size)]
        milliseconds = [1000 * seconds for seconds in in_turns(runs, 11)]
        for unit, (usual, large) in (("ms CPU", milliseconds), ("MB", map(peak_megabytes, runs))):
            rows.append(Row(f"{10 * size:,} {name}", unit, large, {f"10 × {size:,}": 10 * usual}))
    return rows


if __name__ == "__main__":
    show(run())
