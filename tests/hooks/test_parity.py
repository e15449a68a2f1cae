"""Generated stacks behave as they do in LangChain's own create_agent."""

import os
from functools import partial
from random import Random

import pytest
from langchain.agents import create_agent as stock_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import toolwire
from tests.hooks import stacks
from tests.hooks.support import HELLO, THREAD, ainvoke, attached, echo, hand_built, invoke
from toolwire.hooks import LongThreadState

SEEDS = range(int(os.environ.get("TOOLWIRE_TEST_STACKS", "60")))


def finish_turn(agent, run):
    given = HELLO
    while True:
        try:
            result = run(agent, given, THREAD)
        except stacks.PlannedError:
            given = None
            continue
        if "__interrupt__" not in result:
            return result
        given = Command(resume=f"answer to {result['__interrupt__'][0].value}")


def converse(build, run, seed):
    """Everything that hooks and the model saw, and the final state, over two turns."""
    events = []

    def is_async(label):
        # LangChain needs both forms of a wrapper. toolwire is left some with only the sync one.
        return build is stock_agent or Random(label).random() < 0.5

    agent = build(
        stacks.Model(events=events),
        [echo],
        middleware=stacks.generate(seed, events, is_async=is_async),
        state_schema=LongThreadState if seed % 3 == 0 else None,
        checkpointer=InMemorySaver(),
    )
    finish_turn(agent, run)
    result = finish_turn(agent, run)
    # After an error a shared node starts again from its first hook, so only the model is compared.
    cut = events.index(("failed",)) if ("failed",) in events else len(events)
    seen = events[:cut] + [event for event in events[cut:] if event[0] == "model"]
    result.pop("brief", None)  # invoke returns the last step that wrote, expired values and all
    return seen, stacks.view(result), stacks.view(agent.get_state(THREAD).values)


@pytest.mark.parametrize(
    "seed", [*SEEDS[:6], *(pytest.param(seed, marks=pytest.mark.sweep) for seed in SEEDS[6:])]
)
def test_same_hook_order_requests_and_state(seed):
    run = ainvoke if seed % 2 else invoke
    expected = converse(stock_agent, run, seed)
    forms = [toolwire.create_agent, hand_built, attached, partial(toolwire.create_agent, fuse=False)]
    for build in forms if seed % 5 == 0 else forms[:3]:
        assert converse(build, run, seed) == expected
