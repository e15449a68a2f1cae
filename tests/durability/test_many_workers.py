from uuid import uuid4

from benchmarks.workers import Fleet, new_turns
from tests.durability.worker import entries, open_saver, serve_through_pooler


def check(turns, states, *, turn, cached):
    for (_, user), state in zip(turns, states, strict=True):
        exchange = ["my balance?", f"for {user}", f"balance of {user}", f"for {user}"]
        assert [message.text for message in state["messages"]] == exchange * turn
        assert state["visitors"] == [user] * 2 * turn
        assert {"cache_hit" in m.response_metadata for m in state["messages"] if m.type == "ai"} == {cached}


def test_five_workers_finish_behind_pgbouncer_with_a_pool_of_five(
    postgres_url, pgbouncer_url, processes, tmp_path
):
    with open_saver(postgres_url) as saver:
        saver.setup()
    shares, together = [[uuid4().hex for _ in range(3)] for _ in range(5)], processes.Barrier(5)
    workers = [
        processes.Process(
            target=serve_through_pooler, args=(pgbouncer_url, tmp_path / "ledger", share, together)
        )
        for share in shares
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(90)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * 5
    for thread in (thread for share in shares for thread in share):
        assert [entry.split()[0] for entry in entries(tmp_path / f"ledger{thread}")] == [
            "model",
            "tool",
            "model",
        ]


def test_200_threads_on_four_processes_see_nothing_of_each_other(postgres_url, redis_url):
    turns = new_turns()
    same_users = [(uuid4().hex, user) for _, user in turns]
    with Fleet(postgres_url, redis_url) as fleet:
        check(turns, fleet.serve(turns), turn=1, cached=False)
        check(turns, fleet.serve(turns, shift=1), turn=2, cached=False)
        check(same_users, fleet.serve(same_users, shift=2), turn=1, cached=True)
