"""Blocking work that an async caller hands to a thread."""

import asyncio
import contextvars
import threading
import weakref

import pytest

from toolwire.client.http import in_own_thread


async def test_work_in_turn_reuses_a_thread():
    threads = {await in_own_thread(threading.current_thread) for _ in range(20)}
    assert len(threads) < 10
    assert threading.current_thread() not in threads


async def test_no_work_waits_for_a_free_thread():
    all_running = threading.Barrier(50, timeout=30)
    places = await asyncio.gather(*(in_own_thread(all_running.wait) for _ in range(50)))
    assert sorted(places) == list(range(50))


async def test_a_reused_thread_has_its_callers_context_and_passes_errors_on():
    user = contextvars.ContextVar("user")
    await in_own_thread(lambda: user.set("ada"))
    with pytest.raises(LookupError):
        await in_own_thread(user.get)
    user.set("bo")
    assert await in_own_thread(user.get) == "bo"


async def test_work_whose_caller_was_cancelled_holds_up_no_other():
    may_end, has_ended = threading.Event(), threading.Event()
    stuck = asyncio.create_task(in_own_thread(lambda: may_end.wait(30) and has_ended.set()))
    await asyncio.sleep(0)
    stuck.cancel()
    assert await in_own_thread(has_ended.is_set) is False
    may_end.set()
    assert await in_own_thread(lambda: has_ended.wait(30))
    assert stuck.cancelled()


async def test_an_idle_thread_keeps_no_result_alive():
    is_freed = threading.Event()
    weakref.finalize(await in_own_thread(set), is_freed.set)
    await asyncio.sleep(0)
    assert is_freed.wait(10)
