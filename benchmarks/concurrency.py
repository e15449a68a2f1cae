"""500 async streams at once on loopback, ten times over. The server and each client have a process."""

import asyncio
import gc
import multiprocessing
import re
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import psutil
from langchain_openai import ChatOpenAI

from benchmarks import payloads
from benchmarks.measure import Row, show
from toolwire import ChatToolwire

STREAMS, DELTAS, RUNS = 500, 50, 10
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def serve(listener):
    """Answers only once all the streams are open, so a client that queues them never finishes."""
    pieces = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*payloads.text_stream(DELTAS), b"")]

    async def main():
        all_open = asyncio.Barrier(STREAMS)

        async def answer(reader, writer):
            try:
                while head := await reader.readuntil(b"\r\n\r\n"):
                    await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                    writer.write(HEAD)
                    await all_open.wait()
                    for piece in pieces:
                        writer.write(piece)
                        await asyncio.sleep(0)
            except (asyncio.IncompleteReadError, ConnectionError):
                writer.close()

        await (await asyncio.start_server(answer, sock=listener, backlog=2 * STREAMS)).serve_forever()

    asyncio.run(main())


def measure(kind, url):
    """The median CPU seconds of a run, and the resident megabytes after each."""
    model = kind(model="m", base_url=url, api_key="k", timeout=120)
    expected = "".join(payloads.words(DELTAS))

    async def read():
        return "".join([chunk.content async for chunk in model.astream("Go.")])

    async def main():
        seconds, megabytes = [], []
        for _ in range(RUNS):
            start = time.process_time()
            assert await asyncio.gather(*(read() for _ in range(STREAMS))) == [expected] * STREAMS
            seconds.append(time.process_time() - start)
            gc.collect()
            megabytes.append(psutil.Process().memory_info().rss / 1e6)
        return median(seconds), megabytes

    return asyncio.run(main())


def run():
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=2 * STREAMS) as listener:
        server = context.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                (own, own_memory), (peer, peer_memory) = pool.map(
                    measure, (ChatToolwire, ChatOpenAI), [url] * 2
                )
        finally:
            server.terminate()
    memory = {"toolwire after run 2": own_memory[1], "ChatOpenAI": peer_memory[-1]}
    return [
        Row(f"{STREAMS} async streams of {DELTAS} deltas", "s CPU", own, {"ChatOpenAI": peer}),
        Row(f"the same, memory after run {RUNS}", "MB", own_memory[-1], memory),
    ]


if __name__ == "__main__":
    show(run())
