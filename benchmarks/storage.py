"""The size of a thread of `LongThreadState`, and the time to open it, beside LangChain's create_agent.

LangChain's agent writes gigabytes at 2,000 rounds. Its saver here counts the bytes of each checkpoint and
keeps only the latest, which is all that it reads to open a thread.
"""

from langchain.agents import create_agent as stock_agent
from langgraph.checkpoint.sqlite import SqliteSaver

import toolwire
from benchmarks.hooks import STOCK, Caller, echo, sqlite_saver, stored_bytes
from benchmarks.measure import Row, in_turns, show
from toolwire.hooks import LongThreadState

THREAD = {"configurable": {"thread_id": "1"}, "recursion_limit": 100_000}


class CountingSaver(SqliteSaver):
    dropped = 0

    def put(self, config, checkpoint, metadata, new_versions):
        with self.cursor() as cursor:
            query = "DELETE FROM checkpoints RETURNING LENGTH(checkpoint) + LENGTH(metadata)"
            self.dropped += sum(size for (size,) in cursor.execute(query))
        return super().put(config, checkpoint, metadata, new_versions)


def compare(rounds):
    with sqlite_saver() as own_saver, sqlite_saver() as other:
        stock_saver = CountingSaver(other.conn)
        own = toolwire.create_agent(
            Caller(rounds=rounds), [echo], state_schema=LongThreadState, checkpointer=own_saver
        )
        stock = stock_agent(Caller(rounds=rounds), [echo], checkpointer=stock_saver)
        for agent in (own, stock):
            agent.invoke({"messages": "go"}, THREAD, durability="sync")
            assert len(agent.get_state(THREAD).values["messages"]) == 2 * rounds + 2
        stock_size = stock_saver.dropped + stored_bytes(stock_saver)
        yield Row(f"{rounds:,} rounds", "MB stored", stored_bytes(own_saver) / 1e6, {STOCK: stock_size / 1e6})
        own_time, stock_time = in_turns([lambda: own.get_state(THREAD), lambda: stock.get_state(THREAD)], 7)
        yield Row(f"{rounds:,} rounds", "CPU ms to open", own_time * 1000, {STOCK: stock_time * 1000})


def run():
    return [row for rounds in (20, 200, 2000) for row in compare(rounds)]


if __name__ == "__main__":
    show(run())
