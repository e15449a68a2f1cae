import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.durability.worker import hold_lock
from tests.support.databases import execute
from toolwire import UsageError
from toolwire.hooks import ThreadBusyError, ThreadLock


@pytest.fixture
def thread():
    return f"../{uuid4()}/线程"


def test_a_second_holder_is_refused_and_other_threads_are_free(database, thread):
    with ThreadLock(database, thread), ThreadLock(database, f"{thread}2"):
        for wait in (0, 0.1):
            with pytest.raises(ThreadBusyError, match="in use"), ThreadLock(database, thread, wait=wait):
                pass
    with pytest.raises(KeyError), ThreadLock(database, thread):
        raise KeyError
    with ThreadLock(database, thread):
        pass


def test_waiting_workers_take_turns(database, thread):
    events = []

    def work(number):
        with ThreadLock(database, thread, wait=None):
            events.append(number)
            time.sleep(0.01)
            events.append(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert events[::2] == events[1::2]
    assert len(events) == 8


async def test_tasks_take_turns_and_a_cancelled_one_holds_nothing(database, thread):
    events = []

    async def work(number):
        async with ThreadLock(database, thread, wait=30):
            events.append(number)
            await asyncio.sleep(0.01)
            events.append(number)

    cancelled = asyncio.create_task(work("cancelled"))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.gather(*map(work, range(3)))
    assert events[::2] == events[1::2]
    assert sorted(events) == [0, 0, 1, 1, 2, 2]


@pytest.mark.sweep
def test_a_killed_holder_leaves_no_lock(database, processes, thread):
    held = processes.Event()
    holder = processes.Process(target=hold_lock, args=(database, thread, held))
    holder.start()
    try:
        assert held.wait(60)
        with pytest.raises(ThreadBusyError), ThreadLock(database, thread):
            pass
    finally:
        holder.kill()
    with ThreadLock(database, thread, wait=30):
        holder.join()


async def test_a_refused_lock_can_be_tried_again_at_once(database, thread):
    lock = ThreadLock(database, thread)
    with ThreadLock(database, thread):
        for _ in range(2):
            with pytest.raises(ThreadBusyError):
                await lock.__aenter__()


def test_both_forms_of_a_postgres_address_share_their_locks(postgres_url, thread):
    from psycopg.conninfo import make_conninfo

    keywords = make_conninfo(postgres_url, application_name="worker")
    with ThreadLock(postgres_url, thread), pytest.raises(ThreadBusyError):
        ThreadLock(keywords, thread).__enter__()


def test_a_pooler_is_refused(pgbouncer_url, thread):
    with pytest.raises(UsageError, match="pooler such as PgBouncer"):
        ThreadLock(pgbouncer_url, thread).__enter__()


def test_a_lock_outlasts_the_servers_timeouts(postgres_url, thread):
    from psycopg.conninfo import make_conninfo

    timeouts = "-c idle_session_timeout=300 -c idle_in_transaction_session_timeout=300"
    with ThreadLock(make_conninfo(postgres_url, options=timeouts), thread):
        time.sleep(0.6)
        query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
        assert execute(postgres_url, query)[0][0] >= 1


def test_two_paths_to_one_file_share_their_locks(tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "threads.db")
    with ThreadLock(tmp_path / "threads.db", 7), pytest.raises(ThreadBusyError):
        ThreadLock(tmp_path / "link.db", "7").__enter__()


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UsageError, match="postgresql://"):
        ThreadLock("redis://127.0.0.1", "t")
    lock = ThreadLock(tmp_path / "threads.db", "t")
    with lock, pytest.raises(UsageError, match="new one for each run"):
        lock.__enter__()
