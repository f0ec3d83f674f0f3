"""The rendezvous server and its barrier, on loopback."""

import json
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest

import mgrt
from mgrt import dist
from mgrt.dist.rendezvous import client
from mgrt.dist.rendezvous.messages import MAX_LINE_BYTES, Endpoint, Request, Signer

pytest.importorskip("zmq")
HOST = "127.0.0.1"


@pytest.fixture
def server():
    with dist.create_server() as started:
        yield started


class Peer:
    """A connection that may say anything."""

    def __init__(self, server):
        self.socket = socket.create_connection((HOST, server.port), timeout=30)
        self.file = self.socket.makefile("rb")
        self.greeting = self.file.readline()
        self.signer = Signer(None, self.greeting)

    def ask(self, **changes):
        request = {"name": "the barrier", "size": 2, "rank": 0, "timeout": 60.0, "data": ""}
        line = self.signer.sign(request | changes)
        self.socket.sendall(line)
        return line

    def answer(self):
        return json.loads(self.signer.verify(self.file.readline()))

    def is_dropped(self):
        with suppress(ConnectionError):
            return self.file.readline() == b""
        return True

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def connected():
            peer = Peer(server)
            stack.callback(peer.close)
            return peer

        yield connected


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("rounds", [100, pytest.param(10_000, marks=pytest.mark.full)])
def test_no_rank_gets_through_early(server, rounds):
    reached = [0] * 4

    def run(rank):
        rng = random.Random(rank)
        for number in range(1, rounds + 1):
            if rng.random() < 0.1:
                time.sleep(rng.random() / 2000)
            reached[rank] = number
            dist.group_barrier(HOST, server.port, 4, rank, timeout=30)
            assert min(reached) >= number

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))


def test_a_time_out_names_the_missing_and_leaves_the_server_usable(server):
    with pytest.raises(TimeoutError, match=r"ranks \[0, 2\]"):
        dist.group_barrier(HOST, server.port, 3, 1, timeout=0.05)
    dist.group_barrier(HOST, server.port, 1, 0, timeout=10)


def test_ranks_that_do_not_fit_and_stopping(server, connect):
    first = connect()
    first.ask()
    wait_until(lambda: server._meetings)
    for size, rank, message in [(2, 0, "already waiting"), (3, 1, "gave 2"), (2, 2, "no rank 2")]:
        with pytest.raises(ValueError, match=message):
            dist.group_barrier(HOST, server.port, size, rank, timeout=10)
    server.stop()
    assert first.answer()["error"] == mgrt.Error.__name__


def test_a_rank_that_was_killed_while_it_waited_no_longer_counts(server):
    code = f"import mgrt; mgrt.dist.group_barrier({HOST!r}, {server.port}, 2, 1)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            wait_until(lambda: server._meetings)
        finally:
            process.kill()
    wait_until(lambda: not server._peers)
    with pytest.raises(TimeoutError, match=r"ranks \[1\]"):
        dist.group_barrier(HOST, server.port, 2, 0, timeout=0.05)


def test_meetings_are_apart_and_share_the_data_of_rank_zero(server):
    requests = [Request(name, 2, rank, 30.0, f"{name}{rank}") for rank in (1, 0) for name in "ab"]
    with ThreadPoolExecutor(4) as pool:
        shared = pool.map(partial(client.meet, Endpoint(HOST, server.port, None)), requests)
    assert list(shared) == ["a0", "b0", "a0", "b0"]


def test_bad_requests_get_an_answer(connect):
    peer = connect()
    for change in [{"size": "2"}, {"size": 10**30}, {"timeout": float("nan")}, {"name": [[]]}]:
        peer.ask(**change)
        assert peer.answer()["error"] == "ValueError"


@pytest.mark.parametrize(
    "garbage",
    [b"\n", b"\xff\x00 {}\n", b"[" * MAX_LINE_BYTES, b"\x01\x01x" * 100_000],
    ids=["empty", "unsigned", "long", "endless frames"],
)
def test_garbage_ends_its_connection(server, connect, garbage):
    peer = connect()
    with suppress(ConnectionError):
        peer.socket.sendall(garbage)
    assert peer.is_dropped()
    dist.group_barrier(HOST, server.port, 1, 0, timeout=10)
    assert len(server._peers) == 1


def test_a_request_cannot_be_replayed(connect):
    first, second = connect(), connect()
    line = first.ask(size=1)
    assert first.answer() == {"data": ""}
    for peer in (first, second):
        peer.socket.sendall(line)
        assert peer.is_dropped()


def test_a_connection_has_one_seat(server, connect):
    peer = connect()
    peer.ask(name="one")
    wait_until(lambda: server._meetings)
    peer.ask(name="two")
    assert peer.is_dropped() and not server._meetings


def test_connections_are_limited_and_silent_ones_dropped(server, connect, monkeypatch):
    monkeypatch.setattr("mgrt.dist.rendezvous.server.MAX_CONNECTIONS", 2)
    peers = [connect() for _ in range(3)]
    assert [bool(peer.greeting) for peer in peers] == [True, True, False]
    peers[0].close()
    wait_until(lambda: len(server._peers) == 1 and not server._unclosed)
    monkeypatch.setattr("mgrt.dist.rendezvous.server.SECONDS_TO_SIGN", 0.1)
    silent = connect()
    assert silent.greeting and silent.is_dropped()


def test_a_server_may_start_after_its_clients_and_again(server):
    barrier = partial(dist.group_barrier, HOST, server.port, 1, 0)
    barrier(timeout=10)
    server.stop()
    with pytest.raises(TimeoutError, match="is a rendezvous server there"):
        barrier(timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(barrier, timeout=30)
        with dist.create_server(HOST, server.port):
            waiting.result()


def test_connections_to_stopped_servers_are_closed():
    for _ in range(4):
        with dist.create_server() as server:
            dist.group_barrier(HOST, server.port, 1, 0, timeout=10)
    assert len(client._idle) == 1


@pytest.mark.full
def test_a_peer_that_does_not_read_its_answers_is_dropped(server, connect):
    peer, data = connect(), "x" * 800
    with suppress(ConnectionError):
        peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wait_until(lambda: server._peers)
        (theirs,) = server._peers.values()
        while server._peers:
            peer.ask(size=1, data=data)
            peer.signer.sign({"data": data})  # the answer is known without reading it
            while server._peers and theirs.signer._last != peer.signer._last:
                time.sleep(0)
    wait_until(lambda: server._unclosed)
    peer.close()
    wait_until(lambda: not server._unclosed)


def test_a_port_is_busy_until_its_server_stops(server):
    with pytest.raises(OSError, match="cannot listen"):
        dist.create_server(HOST, server.port)
    server.stop()
    dist.create_server(HOST, server.port).stop()


def test_any_other_address_needs_a_secret(monkeypatch):
    monkeypatch.setattr("zmq.Context", None)  # so that nothing can listen
    with pytest.raises(ValueError, match="needs a secret"):
        dist.create_server("0.0.0.0")


def test_only_the_secret_gets_in():
    with dist.create_server(secret="right") as server:
        barrier = partial(dist.group_barrier, HOST, server.port, 1, 0)
        barrier(timeout=10, secret="right")
        for secret in ("wrong", None):
            with pytest.raises(mgrt.Error, match="same secret"):
                barrier(timeout=10, secret=secret)


def test_an_unknown_host_is_named(monkeypatch):
    def fail(name):
        raise socket.gaierror(socket.EAI_NONAME, "not known")

    monkeypatch.setattr(socket, "gethostbyname", fail)
    with pytest.raises(OSError, match="address for 'localhost': not known"):
        dist.create_server("localhost")
