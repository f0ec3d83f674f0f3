"""The rendezvous server and its barrier, on loopback."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import mgrt
from mgrt import dist

zmq = pytest.importorskip("zmq")
HOST = "127.0.0.1"


@pytest.fixture
def server():
    with dist.create_server() as started:
        yield started


@pytest.fixture
def raw(server):
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.linger, connection.rcvtimeo = 0, 10_000
        connection.connect(f"tcp://{HOST}:{server.port}")
        yield connection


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


def test_ranks_that_do_not_fit_and_stopping(server, raw):
    raw.send_json({"size": 2, "rank": 0, "timeout": 30.0, "token": ""})
    raw.send(b"")  # its answer shows that the first has arrived
    raw.recv()
    for size, rank, message in [(2, 0, "already waiting"), (3, 1, "gave 2"), (2, 2, "no rank 2")]:
        with pytest.raises(ValueError, match=message):
            dist.group_barrier(HOST, server.port, size, rank, timeout=10)
    server.stop()
    assert raw.recv_json()["error"] == mgrt.Error.__name__


def test_garbage(server, raw):
    endless = json.dumps({"size": 2, "rank": 0, "timeout": float("nan"), "token": ""}).encode()
    for message in (b"", b"\xff\x00", b"[" * 1000, b'{"size": "2"}', endless):
        raw.send(message)
        assert raw.recv_json()["error"] == "ValueError"
    raw.send(bytes(100_000))
    assert not raw.poll(100)
    dist.group_barrier(HOST, server.port, 1, 0, timeout=10)


def test_a_port_is_busy_until_its_server_stops(server):
    with pytest.raises(OSError, match="cannot listen"):
        dist.create_server(HOST, server.port)
    server.stop()
    dist.create_server(HOST, server.port).stop()


def test_any_other_address_needs_a_secret(monkeypatch):
    monkeypatch.setattr("mgrt.dist.rendezvous._new_socket", None)  # so that nothing can listen
    with pytest.raises(ValueError, match="needs a secret"):
        dist.create_server("0.0.0.0")


def test_only_the_secret_gets_in():
    with dist.create_server(secret="right") as server:
        barrier = partial(dist.group_barrier, HOST, server.port, 1, 0)
        barrier(timeout=10, secret="right")
        for secret in ("wrong", None):
            with pytest.raises(TimeoutError, match="same secret"):
                barrier(timeout=0.01, secret=secret)
