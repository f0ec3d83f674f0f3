"""Threads that trace and compile at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from queues import run_script

import mgrt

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
