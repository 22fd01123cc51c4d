"""The one-way ZeroMQ sockets of one process for one epoch. Nothing on them is ever unpickled."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
import zmq

Message = TypeVar("Message")

MAX_MESSAGE_BYTES = 1 << 30
_SPIN_SECONDS = 0.015
_WAKE_MILLISECONDS = 100  # how soon a blocked reader notices `stop`


class Stopped(Exception):
    """The epoch is over."""


@dataclass(frozen=True)
class Network:
    """Where a process listens: in a folder that only this user can enter, or on its node's IP."""

    folder: str | None = None
    host: str | None = None
    # For TCP, a CURVE key pair. Both halves are secret: without the public one, a stranger cannot
    # even begin the handshake.
    keys: tuple[bytes, bytes] | None = field(default=None, repr=False)


def with_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Inbox(Generic[Message]):
    """Read by one thread."""

    def __init__(self, socket: zmq.Socket[bytes], kind: Any, stopped: threading.Event) -> None:
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._stopped = stopped

    def fileno(self) -> int:
        """Turns readable when messages come, but only after `drain` has taken all earlier ones."""
        return self._socket.fileno()

    def receive(self) -> Message:
        while not self._stopped.is_set():
            try:
                return self._decoder.decode(self._socket.recv())
            except zmq.Again:
                continue
        raise Stopped

    def is_silent(self, milliseconds: int) -> bool:
        """Whether no message is here or comes in that time, and the epoch goes on."""
        has_news = zmq.zmq_poll([(self._socket, zmq.POLLIN)], milliseconds)
        return not (has_news or self._stopped.is_set())

    def spin(self) -> None:
        """Until a message is here, or for a moment. A sleeping core takes 0.1 ms to wake."""
        end = time.monotonic() + _SPIN_SECONDS
        while self.is_silent(0) and time.monotonic() < end:
            pass

    def drain(self, wait_milliseconds: int = 0) -> list[Message]:
        """Every message that is here, after waiting at most so long for the first."""
        if self._stopped.is_set():
            raise Stopped
        if wait_milliseconds:
            zmq.zmq_poll([(self._socket, zmq.POLLIN)], wait_milliseconds)
        messages = []
        try:
            while True:
                messages.append(self._decoder.decode(self._socket.recv(zmq.DONTWAIT)))
        except zmq.Again:
            return messages


class Outbox:
    """Never blocks. The steps in flight and the request queue bound what it can hold."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        with self._lock:
            if not self._socket.closed:
                self._socket.send(data)

    def close(self) -> None:
        with self._lock:
            self._socket.close()


class Channels:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._stopped = threading.Event()
        self._outboxes: list[Outbox] = []

    def inbox(self, kind: Any) -> Inbox[Any]:
        """Listen for messages of one type, or of a union of tagged types."""
        socket = self._context.socket(zmq.PULL)
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.rcvtimeo = _WAKE_MILLISECONDS
        if self._network.keys:
            socket.curve_server = True
            socket.curve_publickey, socket.curve_secretkey = self._network.keys
            host = str(self._network.host)
            socket.ipv6 = ":" in host
            socket.bind(f"tcp://{with_port(host, '*')}")
        else:
            socket.bind(f"ipc://{self._network.folder}/{secrets.token_hex(6)}")
        return Inbox(socket, kind, self._stopped)

    def outbox(self, address: str) -> Outbox:
        socket = self._context.socket(zmq.PUSH)
        socket.sndhwm = 0
        if self._network.keys:
            socket.curve_publickey, socket.curve_secretkey = self._network.keys
            socket.curve_serverkey = self._network.keys[0]
        socket.ipv6 = address.startswith("tcp://[")
        socket.connect(address)
        self._outboxes.append(Outbox(socket))
        return self._outboxes[-1]

    def stop(self) -> None:
        """Make every read raise `Stopped`. Any thread may call this."""
        self._stopped.set()

    def close(self) -> None:
        """Call this once no thread reads any more. Later sends are dropped."""
        for outbox in self._outboxes:
            outbox.close()
        self._context.destroy()
