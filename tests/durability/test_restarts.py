"""A thread outlives the process that started it."""

import signal
import time
from random import Random
from uuid import uuid4

import pytest
from langgraph.types import Command

from tests.durability.worker import START, build, config, entries, open_saver, work

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
ROUNDS = 4


@pytest.mark.sweep
def test_an_approval_is_given_in_another_process(database, processes, tmp_path):
    ledger, thread = tmp_path / "ledger", uuid4().hex

    def in_new_process(given):
        process = processes.Process(
            target=work, args=(database, ledger, thread, given), kwargs={"approval": True}
        )
        process.start()
        process.join()
        assert process.exitcode == 0
        return [entry.split()[0] for entry in entries(ledger)]

    assert in_new_process(START) == ["model"]
    assert in_new_process(APPROVE) == ["model", "tool", "model"]
    assert in_new_process(APPROVE) == ["model", "tool", "model"]  # an answer that is delivered twice


def kill_after(process, ledger, calls, delay):
    process.start()
    while len(entries(ledger)) < calls and process.is_alive():
        time.sleep(0.0005)
    time.sleep(delay)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.sweep
def test_50_kills_lose_no_finished_step(database, processes, tmp_path):
    random, cut_short = Random(0), 0
    whole = ["pay them all", *(text for n in range(ROUNDS) for text in ("", f"paid {n}")), "all paid"]
    for attempt in range(50):
        ledger, thread = tmp_path / f"ledger{attempt}", uuid4().hex
        options = {"rounds": ROUNDS, "long_thread": attempt % 2 == 1}
        process = processes.Process(
            target=work, args=(database, ledger, thread, START), kwargs=options | {"linger": True}
        )
        kill_after(process, ledger, random.randint(1, 2 * ROUNDS), random.uniform(0, 0.008))
        begun = len(entries(ledger))

        with open_saver(database) as saver:
            agent = build(saver, ledger, **options)
            stored = agent.get_state(config(thread)).values["messages"]
            agent.invoke(None, config(thread))
            final = agent.get_state(config(thread)).values

        assert len(stored) - 1 >= begun - 1  # each call but the one under way has its message
        assert final["messages"][: len(stored)] == stored
        assert [message.text for message in final["messages"]] == whole
        assert final["thread_model_call_count"] == ROUNDS + 1
        # At most one call is repeated, and a repeated tool call has the same id.
        assert len(set(entries(ledger))) == 2 * ROUNDS + 1 >= len(entries(ledger)) - 1
        cut_short += len(stored) < len(whole)
    assert cut_short > 25
