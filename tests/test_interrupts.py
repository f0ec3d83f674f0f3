"""Ctrl-C during a wait, a run or a destructor."""

import pytest
from queues import run_script

INTERRUPTED_WAITS = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
node = mgrt.CompNode("{node}")
host = np.int64([0, 1])
good, bad = mgrt.asarray(host, device=node), mgrt.asarray(host + 5, device=node)
look_up = mgrt.compile(lambda at: mgrt.take(np.int64([1, 0]), at, axis=0), device=node)
executable = look_up.executable(good)
executable(good), executable(host), node.synchronize()

def flood():
    while True:
        executable(good)

gate = threading.Event()
node.add_callback(gate.wait)  # so each wait ends only if it is interrupted
result, failing, untouched = executable(good)[0], executable.execute(bad), np.int64([9, 9])
waits = [
    node.synchronize,
    node.record_event().synchronize,
    failing.wait,
    executable.wait,
    result.numpy,
    lambda: np.asarray(result),
    lambda: bool(result[0]),
    lambda: executable(host, out=untouched),
    flood,
]
for wait in waits:
    try:
        delay = 0.3 if wait is flood else 0.02
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
        wait()
        os._exit(1)
    except KeyboardInterrupt:
        pass
gate.set()
try:
    executable.wait()
    os._exit(2)
except IndexError:
    pass
assert result.numpy().tolist() == executable(host)[0].tolist() == [1, 0]
assert untouched.tolist() == [9, 9]
"""


@pytest.mark.parametrize("node", ["cpu0", "multithread2"])
def test_ctrl_c_ends_every_wait_and_loses_neither_results_nor_errors(node):
    run_script(INTERRUPTED_WAITS.format(node=node))


def test_ctrl_c_in_a_run_that_another_thread_waits_for_reaches_both():
    run_script("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        state, stop = mgrt.zeros((512, 512)), threading.Event()
        write = mgrt.compile(lambda: state.__setitem__(..., state @ state @ state))
        write(), state + 1

        def read():
            while not stop.is_set():
                state + 1

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        for _ in range(5):
            try:
                threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
                for _ in range(1000):
                    write()
                os._exit(1)
            except KeyboardInterrupt:
                pass
        stop.set()
        reader.join()
    """)


def test_a_destructor_does_not_swallow_ctrl_c():
    run_script("""
        import _thread, operator, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lent = [mgrt.asarray(np.ones(3), device="cpu0", copy=False)]
        try:
            list(map(operator.call, [_thread.interrupt_main, lent.clear]))
            raise SystemExit("it was lost")
        except KeyboardInterrupt:
            assert not lent
    """)
