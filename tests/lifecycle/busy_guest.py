"""Runs in a guest. It keeps the balloon, the disk and its own memory busy, and checks what it reads.

Each connection sends a number of MiB to write anew, and gets "ok" if all of its data is still right.
"""

import mmap
import os
import socket
import threading
import time
import zlib

MIB = 1 << 20
BLOCKS = 64


def fill(index):
    data[index * MIB : (index + 1) * MIB] = (block := os.urandom(4096) * 256)
    sums[index] = zlib.crc32(block)


def read_the_disk():
    """Each read goes to another page, which nothing writes again for a long while."""
    descriptor = os.open("blocks", os.O_RDONLY | os.O_DIRECT)
    size = 64 << 10
    for turn in range(1 << 60):
        target = memoryview(read_buffer)[turn * size % len(read_buffer) :][:size]
        number = turn % 251
        os.preadv(descriptor, [target], number * size)
        if target != bytes([number]) * size:
            problems.append(f"read {turn} is wrong")
        time.sleep(0.005)


def take_and_free():
    while True:
        with mmap.mmap(-1, 8 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            time.sleep(0.2)
        time.sleep(2.2)


with open("blocks", "wb") as blocks:
    blocks.writelines(bytes([number]) * (64 << 10) for number in range(251))
    os.fsync(blocks.fileno())
data, read_buffer = (mmap.mmap(-1, mib * MIB, flags=mmap.MAP_PRIVATE) for mib in [BLOCKS, 16])
sums, problems = {}, []
server = socket.create_server(("", 7000))
for work in [read_the_disk, take_and_free]:
    threading.Thread(target=work, daemon=True).start()
print("listening", flush=True)
while True:
    with server.accept()[0] as peer:
        for index, expected in sums.items():
            if zlib.crc32(memoryview(data)[index * MIB : (index + 1) * MIB]) != expected:
                problems.append(f"block {index} is wrong")
        for index in range(int(peer.makefile().readline())):
            fill(index)
        peer.sendall((", ".join(problems) or "ok").encode())
