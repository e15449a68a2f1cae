"""200 threads at once on four processes, with Postgres and Redis, beside LangChain's create_agent.

Run `source .ci/services` first. The model answers at once, so this measures the runtime and its stores.
"""

import asyncio
import multiprocessing
import operator
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median
from typing import Annotated
from uuid import uuid4

from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import AgentState, ModelCallLimitMiddleware, before_model
from langchain.tools import ToolRuntime
from langgraph.cache.redis import RedisCache
from langgraph.runtime import get_runtime

import toolwire
from benchmarks.measure import Row, show
from toolwire.middleware import MessageQuota, ResponseCache, WordGuard

PROCESSES, THREADS, REPEATS = 4, 200, 5
BUILDERS = {"toolwire": toolwire.create_agent, "langchain create_agent": stock_agent}


@dataclass
class Context:
    user: str


class State(AgentState):
    visitors: Annotated[list[str], operator.add]


@before_model(state_schema=State)
def sign_in(state, runtime):
    return {"visitors": [runtime.context.user]}


def balance(runtime: ToolRuntime[Context]) -> str:
    """Give the user's balance."""
    return f"balance of {runtime.context.user}"


async def model(messages, tools):
    """Every user's first request is the same, and only the scope keeps the replies to it apart."""
    yield f"for {get_runtime(Context).context.user}"
    if messages[-1]["role"] == "user":
        delta = {"tool_calls": [{"index": 0, "function": {"name": "balance", "arguments": "{}"}}]}
        yield {"choices": [{"delta": delta, "finish_reason": "tool_calls"}]}


async def take_turns(builder, postgres_url, redis_url, turns):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from redis import Redis

    async with AsyncPostgresSaver.from_conn_string(postgres_url) as saver:
        cache = RedisCache(Redis.from_url(redis_url))
        agent = BUILDERS[builder](
            toolwire.ChatToolwire.from_stream(model),
            [balance],
            middleware=[
                WordGuard(["password"]),
                MessageQuota(100),
                ModelCallLimitMiddleware(thread_limit=4),
                sign_in,
                ResponseCache(cache, ttl=600, scope=lambda request: request.runtime.context.user),
            ],
            context_schema=Context,
            checkpointer=saver,
        )
        return await asyncio.gather(
            *(
                agent.ainvoke(
                    {"messages": "my balance?"},
                    {"configurable": {"thread_id": thread}},
                    context=Context(user),
                    durability="sync",  # toolwire's default, which LangChain's agent has to match
                )
                for thread, user in turns
            )
        )


def work(*args):
    return asyncio.run(take_turns(*args))


class Fleet(ExitStack):
    """Four worker processes."""

    def __init__(self, postgres_url, redis_url):
        from langgraph.checkpoint.postgres import PostgresSaver

        super().__init__()
        with PostgresSaver.from_conn_string(postgres_url) as saver:
            saver.setup()
        self._urls = (postgres_url, redis_url)
        spawn = multiprocessing.get_context("spawn")
        self._workers = [self.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(PROCESSES)]

    def serve(self, turns, *, builder="toolwire", shift=0):
        """Take every `(thread, user)` turn at once. `shift` moves each to another process."""
        shares = [
            self._workers[(index + shift) % PROCESSES].submit(
                work, builder, *self._urls, turns[index::PROCESSES]
            )
            for index in range(PROCESSES)
        ]
        states = [None] * len(turns)
        for index, share in enumerate(shares):
            states[index::PROCESSES] = share.result()
        return states

    def cpu_seconds(self):
        return sum(worker.submit(time.process_time).result() for worker in self._workers)


def new_turns(count=THREADS):
    return [(uuid4().hex, uuid4().hex) for _ in range(count)]


def run():
    urls = [os.environ.get(f"TOOLWIRE_TEST_{name}_URL") for name in ("POSTGRES", "REDIS")]
    if not all(urls) or not find_spec("psycopg"):
        print("workers: skipped. It needs the postgres extra, and `source .ci/services`.", file=sys.stderr)
        return []
    rates, cpu = ({builder: [] for builder in BUILDERS} for _ in range(2))
    with Fleet(*urls) as fleet:
        fleet.serve(new_turns(PROCESSES))  # the processes start and import
        for builder in [*BUILDERS] * REPEATS:
            spent, started = fleet.cpu_seconds(), time.perf_counter()
            fleet.serve(new_turns(), builder=builder)
            rates[builder].append(THREADS / (time.perf_counter() - started))
            cpu[builder].append((fleet.cpu_seconds() - spent) * 1000 / THREADS)
    rates, cpu = ({builder: median(values) for builder, values in taken.items()} for taken in (rates, cpu))
    case = f"{THREADS} threads, {PROCESSES} processes, Postgres and Redis"
    return [
        Row(case, "turns a second (more is better)", rates.pop("toolwire"), rates),
        Row(case, "worker CPU ms a turn", cpu.pop("toolwire"), cpu),
    ]


if __name__ == "__main__":
    show(run())
