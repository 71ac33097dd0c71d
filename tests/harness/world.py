"""The internet, private networks and a resolver, played by a namespace that this file makes."""

import os
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from harness import host
from harness.guest import sh

HOST, PUBLIC, OTHER = "203.0.113.1", "203.0.113.10", "203.0.113.20"
FORBIDDEN = ["10.9.9.9", "172.16.9.9", "192.168.9.9", "100.64.9.9", "169.254.9.9"]
PORT = 8080
# Takes connections, and neither answers nor closes them.
SILENT_PORT = 8081


class Server(socketserver.TCPServer):
    allow_reuse_address = True


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(f"hello {self.client_address[0]}\n".encode())


class Resolver(socketserver.BaseRequestHandler):
    """Names with `other` in them are the other public host, those with `private` a private one, and
    all else is the first.
    """

    def address_for(self, question):
        if b"private" in question:
            return FORBIDDEN[0]
        return OTHER if b"other" in question else PUBLIC

    def handle(self):
        query, channel = self.request
        question = query[12 : query.index(0, 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, wants_ipv4, 0, 0, 0, 0])
        address = self.address_for(question)
        record = bytes([0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]) + socket.inet_aton(address)
        channel.sendto(header + question + record * wants_ipv4, self.client_address)


def make_outside():
    """Moves this thread to a new namespace that has every outside address, and listens there."""
    host.check(host.libc.unshare(host.NEW_NET))
    host.run(
        "ip", "link", "add", "outside", "type", "veth", "peer", "world", "netns", str(os.getpid())
    )
    for address in [f"{PUBLIC}/24", f"{OTHER}/24", *FORBIDDEN]:
        host.run("ip", "address", "add", address, "dev", "outside")
    host.run("ip", "link", "set", "outside", "up")
    return Server(("", PORT), Greeter), socket.create_server(("", SILENT_PORT))


@contextmanager
def make_world():
    """Gives an executor whose thread is outside."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        *services, silent = thread.submit(make_outside).result()
        stack.enter_context(silent)
        host.run("ip", "address", "add", f"{HOST}/24", "dev", "world")
        host.run("ip", "link", "set", "world", "up")
        for address in FORBIDDEN:
            host.run("ip", "route", "add", address, "via", PUBLIC)
        services += [Server(("", PORT), Greeter)]
        services += [socketserver.UDPServer(("127.0.0.1", 53), Resolver)]
        for service in services:
            threading.Thread(target=stack.enter_context(service).serve_forever).start()
            stack.callback(service.shutdown)
        # Before the outside's listener closes, after which the link goes in its own time.
        stack.callback(host.run, "ip", "link", "delete", "world")
        yield thread


def greetings(sandbox, targets):
    """What each `host/port` says to the guest, or `refused`."""
    script = (
        'for to in $TARGETS; do read -r line < "/dev/tcp/$to" || line=refused; echo $line; done'
    )
    return sh(sandbox, script, envs={"TARGETS": " ".join(targets)}).splitlines()
