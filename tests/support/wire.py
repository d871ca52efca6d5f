"""Just enough ZMTP and ps-lite to play a node, well or badly, towards one that a test has started."""

import socket
import struct
from collections.abc import Sequence

from .cluster import DEADLINE_SECONDS, LOOPBACK

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
MORE, LONG, COMMAND = 1, 2, 4
ADD_NODE, BARRIER = 2, 3
SERVER, WORKER, SCHEDULER = 0, 1, 2
DENSE, ROWS = 0, 1

Fields = dict[int, int | bytes]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def protobuf(fields: Fields) -> bytes:
    return b"".join(
        varint(tag << 3) + varint(value)
        if isinstance(value, int)
        else varint(tag << 3 | 2) + varint(len(value)) + value
        for tag, value in fields.items()
    )


def prefix(flags: int, length: int) -> bytes:
    return bytes([flags, length]) if length < 256 else struct.pack(">BQ", flags | LONG, length)


def frame(payload: bytes, flags: int = 0) -> bytes:
    return prefix(flags, len(payload)) + payload


def hello(node: int | None = None, *, extended: bool = True, nonce: bytes = b"") -> bytes:
    """The greeting and READY of a dialler that claims the id `node`."""
    properties = {b"Socket-Type": b"DEALER", b"Identity": b"ps%d" % node if node else b""}
    if extended:
        properties[b"X-Kvscope"] = b"\0\1" + bytes(8)
    if nonce:
        properties[b"X-Kvscope-Nonce"] = nonce
    listed = (bytes([len(name)]) + name + struct.pack(">I", len(v)) + v for name, v in properties.items())
    return GREETING + frame(b"\x05READY" + b"".join(listed), COMMAND)


def command(head: int, body: bytes = b"") -> bytes:
    return frame(protobuf({1: head, 2: body, 4: 1, 6: 1, 7: 0, 8: 0}))


def request_start(kind: int, keys: Sequence[int], *, push: bool) -> bytes:
    """A float32 push or pull, up to its values."""
    header = protobuf({1: kind, 4: 1, 5 if push else 12: 1, 7: 0, 8: 0})
    return frame(header, MORE) + frame(struct.pack(f"<{len(keys)}Q", *keys), MORE)


def push(kind: int, keys: Sequence[int], values: bytes) -> bytes:
    return request_start(kind, keys, push=True) + frame(values, MORE) + frame(struct.pack("<i", len(values)))


def pull(kind: int, keys: Sequence[int]) -> bytes:
    return request_start(kind, keys, push=False) + frame(b"")


def registration(role: int, port: int, workers: int, servers: int) -> bytes:
    control = protobuf({1: ADD_NODE, 2: protobuf({1: role, 3: LOOPBACK.encode(), 4: port})})
    return frame(protobuf({3: control, 100: protobuf({6: workers, 7: servers})}))


def barrier(group: int) -> bytes:
    return frame(protobuf({3: protobuf({1: BARRIER, 3: group}), 4: 1, 7: 0}))


class Link(socket.socket):
    """A connection to a port on loopback, or from the socket `fileno` to one in that socket's namespace."""

    def __init__(
        self, port: int, opening: bytes = b"", host: str = LOOPBACK, fileno: int | None = None
    ) -> None:
        super().__init__(fileno=fileno)
        self.settimeout(DEADLINE_SECONDS)
        try:
            self.connect((host, port))
            self.sendall(opening)
        except OSError:
            self.close()
            raise

    def take(self, count: int) -> bytes:
        taken = bytearray()
        while len(taken) < count:
            if not (piece := self.recv(count - len(taken))):
                raise EOFError("the node closed the connection")
            taken += piece
        return bytes(taken)

    def handshake(self) -> bytes:
        """Reads the node's greeting and READY."""
        return self.take(len(GREETING)) + self.message()[0]

    def message(self) -> list[bytes]:
        """The frames of the next message."""
        frames, flags = [], MORE
        while flags & MORE:
            flags = self.take(1)[0]
            frames.append(self.take(int.from_bytes(self.take(8 if flags & LONG else 1))))
        return frames

    def until_closed(self) -> bytes:
        """All that the node says before it closes the connection, which it must."""
        said = b""
        try:
            while piece := self.recv(1 << 16):
                said += piece
        except ConnectionResetError:
            pass
        return said
