"""Threads that trace and compile at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from queues import run_script

import mgrt
from mgrt._core.forking import compiler_lock

X = np.float32([1, 2, 3])


def test_a_slow_trace_holds_up_only_the_callers_of_its_function():
    started, gate = threading.Barrier(2), threading.Barrier(2)

    @mgrt.compile
    def slow(x):
        started.wait(30)
        gate.wait(30)
        return x + 1

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(slow, X)
        started.wait(30)
        second = pool.submit(slow, X)  # were it to trace too, it would wait at the barriers
        assert mgrt.compile(lambda x: x * 2)(X)[0] == 2
        gate.wait(30)
        assert first.result()[0] == second.result()[0] == 2


def test_a_child_can_compile_what_another_thread_was_tracing_at_the_fork():
    run_script("""
        import os, threading
        parent, started, gate = os.getpid(), threading.Barrier(2), threading.Barrier(2)

        @mgrt.compile
        def function(x):
            if os.getpid() == parent:
                started.wait(), gate.wait()
            return x + 1

        thread = threading.Thread(target=function, args=[np.float32([1])])
        thread.start()
        started.wait()
        if (child := os.fork()) == 0:
            os._exit(int(function(np.float32([1]))[0] != 2))
        gate.wait()
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_long_compilation_gives_way_between_its_kernels(monkeypatch):
    """The first lowers no further until the second, which needs the lock, has been compiled."""
    lowering, second_done = threading.Event(), threading.Event()
    give_way = compiler_lock.give_way

    def dawdle():
        while threading.current_thread() is not threading.main_thread() and not second_done.wait(0):
            lowering.set()
            give_way()

    monkeypatch.setattr(compiler_lock, "give_way", dawdle)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(mgrt.compile(lambda x: x + 1), X)
        assert lowering.wait(30)
        assert mgrt.compile(lambda x: x * 2)(X)[0] == 2
        second_done.set()
        assert first.result()[0] == 2
