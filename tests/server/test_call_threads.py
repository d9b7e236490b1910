import threading

from psgpu.server.port import call_threads
from psgpu.server.port.call_threads import CallThreads
from tests.running import wait_until


def threads_named(name):
    return sum(thread.name == name for thread in threading.enumerate())


def test_a_crowd_gets_threads_up_to_the_limit_and_they_end_after_it(monkeypatch):
    monkeypatch.setattr(call_threads, "_IDLE_SECONDS", 0.05)
    pool = CallThreads(20, "crowd")
    go = threading.Event()
    futures = [pool.submit(lambda number: go.wait() and number, number) for number in range(50)]
    assert threads_named("crowd") == 20
    go.set()
    assert [future.result(30) for future in futures] == list(range(50))
    wait_until(lambda: threads_named("crowd") == 0)
    assert pool.submit(int, "7").result(30) == 7


def test_a_call_waits_for_a_thread_when_the_system_gives_no_more():
    pool = CallThreads(20, "scarce")
    go = threading.Event()
    pool.submit(go.wait)
    usual = threading.stack_size(1 << 50)  # no system can start such a thread
    try:
        waiting = pool.submit(int, "7")
    finally:
        threading.stack_size(usual)
    assert threads_named("scarce") == 1
    go.set()
    assert waiting.result(30) == 7
