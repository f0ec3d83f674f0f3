"""A process that ends with work in flight finishes it, says nothing, and gives status 0."""

from itertools import product

import pytest
from queues import GPUS, run_script

NODES = ["cpu", "cpu0", "multithread2", *GPUS]


# It runs after mgrt's own handler, and so gives other threads time to trip over what that closed.
LINGERING = """
    import atexit, time
    atexit.register(time.sleep, 0.1)
"""


def run_on(device, script):
    start = f"""
        import sys, threading
        node = mgrt.CompNode({device!r})
        x = mgrt.asarray(np.eye(32 if node.backend == 'cuda' else 256, dtype="f"), device=node)
    """
    script = start.rstrip() + script
    done = run_script(script, cuda=device in GPUS, first=LINGERING, MGRT_MAX_THREADS="3")
    assert done.stderr == ""
    return done.stdout


@pytest.mark.gpu_sample
@pytest.mark.parametrize("device", NODES[1:])
def test_queued_work_and_printing_end_first(device):
    script = """
        other = "gpu0:1" if node.backend == "cuda" else "cpu1"
        say = mgrt.compile(lambda x, number: mgrt.debug.print("{}", number + (x @ x)[0, 1]))
        kept = [x.__dlpack__(), mgrt.empty((1 << 21,), device=node), x.to_device(other)]
        for number in range(20):
            x = x @ x
            say(x, number)
        kept += [node.record_event(timing=True), x @ x]
        node.add_callback(lambda: sys.stdout.write("finished"))
    """
    output = run_on(device, script)
    assert output.replace("finished", "").split() == [f"{number}.0" for number in range(20)]
    assert "finished" in output


ENDLESS = {
    "eager calls": "while True: (x @ x + 1).numpy(); started.set()",
    "queueing": "while True: x[:8] @ x; started.set()",
    "compiled calls": "while True: square(x); square(np.ones((9, 9), 'f')); started.set()",
    "one run": "endless(x, 0); started.set(); endless(x, 1 << 60)",
    "printing": "while True: say(x); started.set()",
    "compiling": "for n in range(999): mgrt.compile(lambda x: x * np.float32(n))(x); started.set()",
}


QUICK = {("cpu", "one run"), ("cpu0", "printing"), ("multithread2", "queueing")}


@pytest.mark.parametrize(
    ("device", "work"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.full)
        for pair in product(NODES, ENDLESS)
    ],
)
def test_daemon_threads_may_be_at_work(device, work):
    script = f"""
        square = mgrt.compile(lambda x: x @ x, device=node)
        say = mgrt.compile(lambda x: mgrt.debug.print("{{}}", x.sum()))
        def repeat(x, n):
            return mgrt.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] @ x), (0, x))
        endless, started = mgrt.compile(repeat), threading.Event()
        def work():
            {ENDLESS[work]}
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        started.wait()
    """
    run_on(device, script)


def test_later_exit_handlers_and_destructors_can_compute_and_print_on_cpu():
    first = """
        import atexit
        atexit.register(lambda: say(x + x))
    """
    script = """
        x, say = mgrt.ones(2), mgrt.compile(lambda x: mgrt.debug.print("{}", x.sum()))
        class Last:
            def __del__(self, x=x):
                print(float((x + x)[0]))
        last = Last()
        float((x + x)[0])
    """
    done = run_script(script, first=first)
    assert (done.stdout, done.stderr) == ("4.0\n2.0\n", "")


def test_a_flush_returns_while_another_thread_keeps_printing():
    script = """
        def chatter():
            while True:
                channel.send(lambda: time.sleep(0.001) or "", file=io.StringIO())
                started.set()
        import io, time
        from mgrt._core.printing import channel
        mgrt._core.printing.MOST_WAITING, started = 8, threading.Event()
        channel._reset()
        threading.Thread(target=chatter, daemon=True).start()
        started.wait()
        channel.send(lambda: "mine")
        mgrt.debug.flush()
        print("flushed")
    """
    assert run_on("cpu", script) == "mine\nflushed\n"
