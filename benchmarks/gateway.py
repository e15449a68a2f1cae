"""`toolwire serve` beside LiteLLM's proxy and forge's. The client and the server share this process."""

import asyncio
import json
import time
from functools import partial
from statistics import median

import httpx2

from benchmarks import gateway_upstream as replies
from benchmarks import payloads
from benchmarks.gateway_proxies import KEY, MODEL, VLLM_MODEL, proxies_before
from benchmarks.gateway_wire import has_suite, wire_rows
from benchmarks.measure import Row, show

TURNS, REQUESTS, LARGE_REQUESTS, SHORT = 5, 40, 20, 10
DELTAS, FIRST_TOKENS = 2000, 100
STREAMS, RUNS = 500, 5
_TLS = httpx2.create_ssl_context()  # Or each of 500 clients would make its own.


def new_client():
    headers = {"authorization": f"Bearer {KEY}"}
    return httpx2.AsyncClient(headers=headers, timeout=120, verify=_TLS, trust_env=False)


def request(**fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": "Go."}], **fields}


async def read_call(client, url):
    response = await client.post(f"{url}/chat/completions", json=request(tools=payloads.TOOLS))
    [call] = response.raise_for_status().json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"content": "".join(payloads.words(SHORT))}


async def read_text(client, url, deltas, on_text=lambda: None, **fields):
    pieces = []
    async with client.stream("POST", f"{url}/chat/completions", json=request(stream=True, **fields)) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {}
            assert "error" not in event, (url, event)
            if event.get("choices") and (piece := event["choices"][0]["delta"].get("content")):
                pieces.append(piece)
                on_text()
    assert "".join(pieces).split() == "".join(payloads.words(deltas)).split()


async def cpu_seconds(proxy, work):
    start = proxy.cpu_seconds()
    await work(proxy.url)
    # A proxy may go on working after its reply, to log it.
    while True:
        spent = proxy.cpu_seconds()
        await asyncio.sleep(0.05)
        if proxy.cpu_seconds() == spent:
            return spent - start


async def cpu_row(case, unit, scale, proxies, work):
    turns = [{name: await cpu_seconds(p, work) for name, p in proxies.items()} for _ in range(TURNS)]
    return row(case, unit, {name: scale * median(turn[name] for turn in turns) for name in proxies})


def row(case, unit, figures):
    return Row(case, unit, figures.pop("toolwire"), figures)


async def request_row(upstream, proxies, client):
    async def ask(url):
        for _ in range(REQUESTS):
            await read_call(client, url)

    upstream.reply = replies.call(SHORT)
    return await cpu_row("a request that gets a short call", "ms CPU", 1e3 / REQUESTS, proxies, ask)


async def large_request_rows(upstream, proxies, client):
    """As a coding agent sends it with every turn. The reply's call is validated against its tool."""

    async def ask(path, body, url):
        for _ in range(LARGE_REQUESTS):
            response = await client.post(
                url + path, content=body, headers={"content-type": "application/json"}
            )
            assert "w009" in response.raise_for_status().text, response.text

    upstream.reply, rows = replies.call(SHORT), []
    for api, path, model in (("chat", "/chat/completions", MODEL), ("messages", "/messages", VLLM_MODEL)):
        body = json.dumps({"model": model, "stream": True, **payloads.agent_turn(api)}).encode()
        case, work = f"{api}: a request of 100,000 tokens with 50 tools", partial(ask, path, body)
        rows.append(await cpu_row(case, "ms CPU", 1e3 / LARGE_REQUESTS, proxies, work))
    return rows


async def delta_rows(upstream, proxies, client):
    async def one_by_one(url):
        arrived = asyncio.Semaphore(0)
        upstream.reply = replies.paced_text(DELTAS, lambda _: arrived.acquire())
        await read_text(client, url, DELTAS, arrived.release, tools=payloads.TOOLS)

    async def together(url):
        upstream.reply = replies.text(DELTAS)
        await read_text(client, url, DELTAS, tools=payloads.TOOLS)

    return [
        await cpu_row(f"{DELTAS:,} text deltas, {how}", "µs CPU a delta", 1e6 / DELTAS, proxies, work)
        for how, work in (("one by one", one_by_one), ("all at once", together))
    ]


async def first_token_row(upstream, proxies, client):
    async def seconds(url):
        times = [time.perf_counter()]
        await read_text(client, url, SHORT, lambda: times.append(time.perf_counter()))
        await asyncio.sleep(0.02)  # Or what one proxy does after its reply would delay the next.
        return times[1] - times[0]

    upstream.reply, added = replies.text(SHORT), {name: [] for name in proxies}
    for _ in range(FIRST_TOKENS):
        direct = await seconds(upstream.url)
        for name, proxy in proxies.items():
            added[name].append(await seconds(proxy.url) - direct)
    return row("time added to the first token", "ms", {name: 1e3 * median(added[name]) for name in added})


async def open_streams(upstream, url):
    """The server goes on only once all are open, so a proxy that queues them never finishes."""
    all_open = asyncio.Barrier(STREAMS)
    upstream.reply = replies.paced_text(SHORT, lambda number: asyncio.sleep(0) if number else all_open.wait())

    async def read():
        async with new_client() as client:
            await read_text(client, url, SHORT, tools=payloads.TOOLS)

    await asyncio.gather(*(read() for _ in range(STREAMS)))


async def stream_rows(upstream, proxies):
    seconds, megabytes = ({name: [] for name in proxies} for _ in range(2))
    for _ in range(RUNS):
        for name, proxy in proxies.items():
            seconds[name].append(await cpu_seconds(proxy, partial(open_streams, upstream)))
            megabytes[name].append(proxy.megabytes())
    last = {name: sizes[-1] for name, sizes in megabytes.items()}
    early = {f"{name} after run 2": sizes[1] for name, sizes in megabytes.items()}
    case = f"{STREAMS} open streams of {SHORT} deltas"
    return [
        row(case, "s CPU", {name: median(own) for name, own in seconds.items()}),
        row(f"the same, memory after run {RUNS}", "MB", last | early),
    ]


async def measure():
    async with replies.Upstream().serving() as upstream, new_client() as client:
        with proxies_before(upstream.url) as proxies:
            streaming = {name: proxy for name, proxy in proxies.items() if name != "forge"}
            costs = [
                await request_row(upstream, proxies, client),
                *await large_request_rows(upstream, streaming, client),
                *await delta_rows(upstream, streaming, client),
                await first_token_row(upstream, proxies, client),
                *await stream_rows(upstream, streaming),
            ]
            # Last, so that nothing a proxy learns from a broken reply changes its costs.
            return [*await wire_rows(upstream, proxies), *costs]


def run():
    if not has_suite():
        print("Skipped the gateway's benchmark: the conformance suite's folder is not on PYTHONPATH.")
        return []
    return asyncio.run(measure())


if __name__ == "__main__":
    show(run())
