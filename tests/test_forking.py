"""A fork while other threads are in the middle of something."""

from queues import run_script

BUSY_THREAD = """
import os, signal, threading
entered, gate = threading.Event(), threading.Event()

def block(value):
    entered.set()
    gate.wait()
    return value

def while_blocked(work, fork, in_child):
    thread = threading.Thread(target=work)
    thread.start()
    entered.wait()
    if (child := fork()) == 0:
        signal.alarm(20)
        in_child()
        os._exit(0)
    gate.set()
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_gets_the_locks_that_other_threads_held():
    script = """
handle = mgrt.CompNode("cpu").handle
while_blocked(lambda: handle.operator(block), os.fork, lambda: handle.operator(str))
"""
    run_script(BUSY_THREAD + script)


def test_a_child_that_returns_from_a_host_call_does_not_wait_for_other_threads_runs():
    script = """
blocked = mgrt.define_host_op(block, "float32[n] -> float32[n]", name="blocked")
fork = mgrt.define_host_op(lambda x: x + os.fork(), "int64[n] -> int64[n]", name="fork")
x = mgrt.ones(3)
while_blocked(
    lambda: blocked(x), lambda: int(fork(mgrt.asarray([0]))[0]), lambda: x.__setitem__(..., 2)
)
"""
    run_script(BUSY_THREAD + script)
