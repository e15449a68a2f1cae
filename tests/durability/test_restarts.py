"""A thread outlives the process that started it."""

import signal
import time
from collections import Counter
from random import Random
from uuid import uuid4

import pytest
from langgraph.types import Command

from tests.durability.worker import START, approve_all, build, config, entries, open_saver, race, work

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
        options = {"rounds": ROUNDS}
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


@pytest.mark.sweep
def test_100_races_of_two_workers_run_each_approval_once(database, processes, tmp_path):
    ledger, threads = tmp_path / "ledger", [uuid4().hex for _ in range(100)]
    with open_saver(database) as saver:
        for thread in threads:
            build(saver, f"{ledger}{thread}", approval=True).invoke(START, config(thread))
        refused = processes.SimpleQueue()
        arguments = (database, ledger, threads, APPROVE, processes.Barrier(2), refused)
        workers = [processes.Process(target=race, args=arguments) for _ in range(2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert [worker.exitcode for worker in workers] == [0, 0]
        assert not refused.empty()
        for thread in threads:
            assert [entry.split()[0] for entry in entries(f"{ledger}{thread}")] == ["model", "tool", "model"]
            stored = build(saver, ledger).get_state(config(thread)).values["messages"]
            assert [message.text for message in stored] == ["pay them all", "", "paid 0", "all paid"]


@pytest.mark.sweep
def test_100_kills_repeat_no_call_without_an_approval_that_says_so(database, processes, tmp_path):
    random, warned = Random(0), 0
    whole = ["pay them all", "", "paid 0", "", "paid 1", "all paid"]
    for attempt in range(100):
        ledger, thread = tmp_path / f"ledger{attempt}", uuid4().hex
        with open_saver(database) as saver:
            agent = build(saver, ledger, approval=True, rounds=2)
            agent.invoke(START, config(thread))
            options = {"rounds": 2, "seconds": 0.003}
            process = processes.Process(
                target=approve_all, args=(database, ledger, thread, APPROVE), kwargs=options
            )
            kill_after(process, ledger, random.randint(2, 4), random.uniform(0, 0.03))
            begun = len(entries(ledger))
            stored = agent.get_state(config(thread)).values["messages"]
            state, said_again = agent.invoke(None, config(thread)), []
            while pauses := state.get("__interrupt__"):
                [action] = pauses[0].value["action_requests"]
                said_again += [action["args"]["number"]] * ("may have run" in action["description"])
                state = agent.invoke(APPROVE, config(thread))

        runs = Counter(int(entry.split()[1]) for entry in entries(ledger) if entry.startswith("tool"))
        assert all(count <= 1 + said_again.count(number) for number, count in runs.items())
        assert len(stored) >= begun  # each call but the one under way has its message
        assert state["messages"][: len(stored)] == stored
        assert [message.text for message in state["messages"]] == whole
        warned += bool(said_again)
    print(f"{warned} of 100 kills were in an approved call")
    assert warned > 5
