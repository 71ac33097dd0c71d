"""Runs in a guest, and keeps the same pages in memory, on the disk and in the page cache.

`PUT /N` makes write number N. `GET /` gives the checksum of each page in each of the three.
"""

import json
import mmap
import os
import random
import zlib
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

PORT, PAGES, PAGE = 7000, 8, 32 << 10


def page(number):
    """What write `number` puts in page `number % PAGES`. Each starts as that of write 0."""
    return random.Random(number).randbytes(PAGE) if number else bytes(PAGE)


class Ledger(BaseHTTPRequestHandler):
    timeout = 60

    def do_PUT(self):
        number = int(self.path[1:])
        start = number % PAGES * PAGE
        self.server.memory[start : start + PAGE] = self.server.buffer[:] = page(number)
        for file in self.server.files:
            os.pwrite(file, self.server.buffer, start)
        self.answer(None)

    def do_GET(self):
        starts = range(0, PAGES * PAGE, PAGE)
        sums = [[zlib.crc32(self.server.memory[at : at + PAGE]) for at in starts]]
        sums += [[self.checksum(file, at) for at in starts] for file in self.server.files]
        self.answer(sums)

    def checksum(self, file, start):
        os.preadv(file, [self.server.buffer], start)
        return zlib.crc32(self.server.buffer)

    def answer(self, value):
        body = json.dumps(value)
        self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


if __name__ == "__main__":
    server = TCPServer(("", PORT), Ledger)
    server.memory, server.buffer = bytearray(PAGES * PAGE), mmap.mmap(-1, PAGE)
    flags = {"direct": os.O_DIRECT, "cached": 0}
    server.files = [os.open(name, os.O_CREAT | os.O_RDWR | more) for name, more in flags.items()]
    for opened in server.files:
        os.ftruncate(opened, PAGES * PAGE)
    print("listening", flush=True)
    server.serve_forever()
