"""The server, and the bounds on what its peers can make it hold.

It reads raw bytes from a STREAM socket, because ZeroMQ gathers all the frames of a message before
it hands over any, however many there are. A connection costs a few queued reads and writes, one
line, and one seat at a meeting.
"""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mgrt._core.errors import Error
from mgrt.dist.extras import require
from mgrt.dist.rendezvous.messages import (
    GRACE_SECONDS,
    MAX_LINE_BYTES,
    MAX_SIZE,
    Endpoint,
    Request,
    Signer,
)

MAX_CONNECTIONS = 2 * MAX_SIZE
MAX_QUEUED = 8  # reads of 8 KiB, or answers, for each connection
SECONDS_TO_SIGN = 30.0  # how long a connection may stay without showing that it has the secret
_NAMED_RANKS = 32
_SWEEP_SECONDS = 0.02


@dataclass
class _Peer:
    signer: Signer
    deadline: float  # when it is dropped; never, once it has shown the secret
    unread: bytes = b""
    request: Request | None = None  # the one that it waits on


@dataclass
class _Meeting:
    size: int
    deadline: float = math.inf
    seats: dict[int, bytes] = field(default_factory=dict)  # each rank's connection

    def missing(self) -> str:
        absent = (rank for rank in range(self.size) if rank not in self.seats)
        named = list(islice(absent, _NAMED_RANKS))
        others = self.size - len(self.seats) - len(named)
        return f"ranks {named}" + (f" and {others} more" if others else "")


class Server:
    """Serves one group, on a thread of its own, until `stop()` or the end of a `with` block."""

    def __init__(self, endpoint: Endpoint) -> None:
        zmq, address = require("zmq"), endpoint.address
        if not (endpoint.secret or endpoint.is_loopback):
            raise ValueError(f"listening on {address}, which is not loopback, needs a secret")
        where = f"tcp://{endpoint.host}:{endpoint.port}"
        self._zmq, self._secret = zmq, endpoint.secret
        # A context of its own, as only destroying that waits until the port is free.
        self._socket = zmq.Context().socket(zmq.STREAM)
        self._socket.linger, self._socket.hwm = 0, MAX_QUEUED
        try:
            self._socket.bind(where)
        except zmq.ZMQError as error:
            self._socket.context.destroy()
            problem = f"cannot listen on {address}:{endpoint.port}: {error}"
            raise OSError(error.errno, problem) from None
        self.address, self.port = address, int(self._socket.last_endpoint.rpartition(b":")[2])
        self._peers: dict[bytes, _Peer] = {}
        self._unclosed: set[bytes] = set()  # dropped, but with no room to queue the hang-up
        self._meetings: dict[str, _Meeting] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mgrt rendezvous", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Frees the port. Ranks that are waiting get an error."""
        self._stopping.set()
        self._thread.join()

    def wait_until_serving(self, count: int, timeout: float) -> None:
        """Returns when no more than so many connections are left, or after the time-out."""
        deadline = time.monotonic() + timeout
        while len(self._peers) > count and time.monotonic() < deadline:
            time.sleep(_SWEEP_SECONDS)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _serve(self) -> None:
        next_sweep = 0.0
        while not self._stopping.is_set():
            if self._socket.poll(1000 * _SWEEP_SECONDS):
                self._receive(*self._socket.recv_multipart())
            if time.monotonic() > next_sweep:
                self._sweep(time.monotonic())
                next_sweep = time.monotonic() + _SWEEP_SECONDS
        for name in list(self._meetings):
            self._end(name, _complaint(Error("the rendezvous server was stopped")))
        self._socket.context.destroy(linger=int(1000 * GRACE_SECONDS))

    def _sweep(self, now: float) -> None:
        for name, meeting in list(self._meetings.items()):
            if now > meeting.deadline:
                problem = TimeoutError(f"{name} timed out without {meeting.missing()}")
                self._end(name, _complaint(problem))
        overdue = [sender for sender, peer in self._peers.items() if now > peer.deadline]
        for sender in (*overdue, *self._unclosed):
            self._drop(sender)

    # Connections

    def _receive(self, sender: bytes, data: bytes) -> None:
        """No data means that a connection has begun or ended."""
        peer = self._peers.get(sender)
        if peer is None:
            if not data and sender not in self._unclosed:
                self._greet(sender)
            return
        line, newline, rest = (peer.unread + data).partition(b"\n")
        if not data or rest or peer.request or len(line) >= MAX_LINE_BYTES:
            self._drop(sender)  # it has left, spoken out of turn, or said too much
        elif not newline:
            peer.unread = line
        elif (text := peer.signer.verify(line)) is None:
            self._drop(sender)
        else:
            peer.unread, peer.deadline = b"", math.inf
            try:
                self._admit(sender, _parse(text))
            except ValueError as error:
                self._answer(sender, _complaint(error))

    def _greet(self, sender: bytes) -> None:
        greeting = secrets.token_hex(16).encode() + b"\n"
        has_room = len(self._peers) + len(self._unclosed) < MAX_CONNECTIONS
        if has_room and self._send(sender, greeting):
            deadline = time.monotonic() + SECONDS_TO_SIGN
            self._peers[sender] = _Peer(Signer(self._secret, greeting), deadline)
        else:
            self._drop(sender)

    def _answer(self, receiver: bytes, answer: dict[str, str]) -> None:
        if not self._send(receiver, self._peers[receiver].signer.sign(answer)):
            self._drop(receiver)

    def _send(self, receiver: bytes, data: bytes) -> bool:
        try:
            self._socket.send_multipart([receiver, data], self._zmq.DONTWAIT)
        except self._zmq.ZMQError:  # it has gone, or does not read
            return False
        return True

    def _drop(self, sender: bytes) -> None:
        peer = self._peers.pop(sender, None)
        if peer and peer.request:
            meeting = self._meetings[peer.request.name]
            del meeting.seats[peer.request.rank]
            if not meeting.seats:
                del self._meetings[peer.request.name]
        self._unclosed.discard(sender)
        try:
            self._socket.send_multipart([sender, b""], self._zmq.DONTWAIT)
        except self._zmq.ZMQError as error:
            if error.errno == self._zmq.EAGAIN:
                self._unclosed.add(sender)

    # Meetings

    def _admit(self, sender: bytes, request: Request) -> None:
        name, size, rank = request.name, request.size, request.rank
        meeting = self._meetings.setdefault(name, _Meeting(size))
        if size != meeting.size:
            raise ValueError(f"the size is {size}, but the ranks that wait gave {meeting.size}")
        if rank in meeting.seats:
            raise ValueError(f"another process is already waiting as rank {rank}")
        meeting.seats[rank], self._peers[sender].request = sender, request
        meeting.deadline = min(meeting.deadline, time.monotonic() + request.timeout)
        if len(meeting.seats) == size:
            first = self._peers[meeting.seats[0]].request
            assert first is not None
            self._end(name, {"data": first.data})

    def _end(self, name: str, answer: dict[str, str]) -> None:
        for receiver in self._meetings.pop(name).seats.values():
            self._peers[receiver].request = None
            self._answer(receiver, answer)


def create_server(
    address: str = "127.0.0.1", port: int = 0, *, secret: str | None = None
) -> Server:
    """Starts a server. Port 0 picks a free one, which is the result's `port`."""
    return Server(Endpoint(address, port, secret))


def _parse(text: bytes) -> Request:
    message: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        message = json.loads(text)
    match message:
        case {
            "name": str(name),
            "size": int(size),
            "rank": int(rank),
            "timeout": float(timeout),
            "data": str(data),
        }:
            return Request(name, size, rank, timeout, data)
    raise ValueError("that is not a request for this server")


def _complaint(error: Exception) -> dict[str, str]:
    return {"error": type(error).__name__, "message": str(error)}
