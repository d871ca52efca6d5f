"""Captures every packet on the switch between `hosts`, as someone who taps the network could."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from .hosts import Hosts

# The kernel writes the packets into a ring that is larger than the capture, so none waits for this program.
TAP = """
import mmap, socket, struct, sys
SOL_PACKET, RX_RING, STATISTICS, VERSION, TPACKET_V3, EVERY_PROTOCOL = 263, 5, 6, 10, 2, 3
BLOCK, BLOCKS, FRAME, BLOCK_MS = 1 << 18, 128, 2048, 60_000
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
tap.setsockopt(SOL_PACKET, VERSION, TPACKET_V3)
layout = struct.pack("7I", BLOCK, BLOCKS, FRAME, BLOCK * BLOCKS // FRAME, BLOCK_MS, 0, 0)
tap.setsockopt(SOL_PACKET, RX_RING, layout)
ring = mmap.mmap(tap.fileno(), BLOCK * BLOCKS)
print("ready", flush=True)
sys.stdin.read()
sys.stdout.buffer.write(ring[:].rstrip(bytes(1)))
_, dropped, _ = struct.unpack("3I", tap.getsockopt(SOL_PACKET, STATISTICS, 12))
sys.exit(f"{dropped} packets were dropped" if dropped else 0)
"""


@contextlib.contextmanager
def capture(hosts: Hosts) -> Iterator[bytearray]:
    """Once the block has ended, this holds the packets one after another, with the kernel's notes between."""
    packets = bytearray()
    command = [*hosts.on_switch, sys.executable, "-IS", "-c", TAP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as tap:
        assert tap.stdout
        assert tap.stdout.readline() == b"ready\n"
        try:
            yield packets
        finally:
            packets += tap.communicate()[0]
    assert tap.returncode == 0
