"""What recording costs the gateway, and how `toolwire compare` grows with a recording."""

import asyncio
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gateway_upstream as replies
from benchmarks import payloads
from benchmarks.gateway import SHORT, new_client, read_call
from benchmarks.gateway_proxies import MODEL, toolwire_before
from benchmarks.measure import Row, show

TURNS, REQUESTS, LARGE_REQUESTS, EXCHANGES = 40, 50, 10, 100_000


async def gateway_rows(recording):
    upstream = replies.Upstream()
    upstream.reply = replies.call(SHORT)
    large = json.dumps({"model": MODEL, "stream": True, **payloads.agent_turn("chat")}).encode()

    async def ask_short(client, url):
        for _ in range(REQUESTS):
            await read_call(client, url)

    async def ask_large(client, url):
        for _ in range(LARGE_REQUESTS):
            headers = {"content-type": "application/json"}
            (await client.post(f"{url}/chat/completions", content=large, headers=headers)).raise_for_status()

    cases = [
        ("a request that gets a short call", REQUESTS, ask_short),
        ("a request of 100,000 tokens with 50 tools", LARGE_REQUESTS, ask_large),
    ]
    async with upstream.serving(), new_client() as client:
        with (
            toolwire_before(upstream.url, "--record", str(recording)) as recorded,
            toolwire_before(upstream.url) as plain,
        ):
            return [
                await cost_row(f"gateway: {case}", count, recorded, plain, partial(ask, client))
                for case, count, ask in cases
            ]


async def cost_row(case, count, recorded, plain, work):
    """The difference is small, so the two take many short turns, and the machine's drift hits both alike."""
    for proxy in (recorded, plain):
        await work(proxy.url)
    before = recorded.cpu_seconds(), plain.cpu_seconds()
    for _ in range(TURNS):
        for proxy in (recorded, plain):
            await work(proxy.url)
    scale = 1000 / (TURNS * count)
    without = {"without recording": scale * (plain.cpu_seconds() - before[1])}
    return Row(case, "ms CPU", scale * (recorded.cpu_seconds() - before[0]), without)


def report_cost(exchange, count, path):
    """The CPU seconds and the peak megabytes of a report on so many copies of one exchange."""
    with path.open("w") as file:
        file.writelines(json.dumps(exchange | {"id": f"req_{number}"}) + "\n" for number in range(count))
    command = [sys.executable, "-m", "toolwire", "compare", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert json.load(process.stdout)["models"][MODEL]["clean"] == count
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def run():
    with TemporaryDirectory() as folder:
        recording, copies = Path(folder, "gateway.jsonl"), Path(folder, "copies.jsonl")
        rows = asyncio.run(gateway_rows(recording))
        with recording.open() as file:
            exchange = json.loads(file.readline())
        seconds, megabytes = report_cost(exchange, EXCHANGES, copies)
        tenth_seconds, tenth_megabytes = report_cost(exchange, EXCHANGES // 10, copies)
    case = f"a report on {EXCHANGES:,} exchanges"
    return [
        *rows,
        Row(case, "s CPU", seconds, {f"10 × {EXCHANGES // 10:,}": 10 * tenth_seconds}),
        Row(case, "MB", megabytes, {f"on {EXCHANGES // 10:,}": tenth_megabytes}),
    ]


if __name__ == "__main__":
    show(run())
