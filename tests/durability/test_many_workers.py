from uuid import uuid4

from benchmarks.workers import Fleet, new_turns


def check(turns, states, *, turn, cached):
    for (_, user), state in zip(turns, states, strict=True):
        exchange = ["my balance?", f"for {user}", f"balance of {user}", f"for {user}"]
        assert [message.text for message in state["messages"]] == exchange * turn
        assert state["visitors"] == [user] * 2 * turn
        assert {"cache_hit" in m.response_metadata for m in state["messages"] if m.type == "ai"} == {cached}


def test_200_threads_on_four_processes_see_nothing_of_each_other(postgres_url, redis_url):
    turns = new_turns()
    same_users = [(uuid4().hex, user) for _, user in turns]
    with Fleet(postgres_url, redis_url) as fleet:
        check(turns, fleet.serve(turns), turn=1, cached=False)
        check(turns, fleet.serve(turns, shift=1), turn=2, cached=False)
        check(same_users, fleet.serve(same_users, shift=2), turn=1, cached=True)
