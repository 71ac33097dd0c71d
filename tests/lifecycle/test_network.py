"""What a real guest can reach. The world around it is a namespace that this file makes."""

import os
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness import host
from harness.guest import connect, create, fork, sh

HOST, PUBLIC = "203.0.113.1", "203.0.113.10"
FORBIDDEN = ["10.9.9.9", "172.16.9.9", "192.168.9.9", "100.64.9.9", "169.254.9.9"]
PORT = 8080


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(f"hello {self.client_address[0]}\n".encode())


class Resolver(socketserver.BaseRequestHandler):
    """Every name is the public host."""

    def handle(self):
        query, channel = self.request
        question = query[12 : query.index(0, 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, wants_ipv4, 0, 0, 0, 0])
        record = bytes([0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]) + socket.inet_aton(PUBLIC)
        channel.sendto(header + question + record * wants_ipv4, self.client_address)


def make_outside():
    """Moves this thread to a new namespace that has every outside address, and listens there."""
    host.check(host.libc.unshare(host.NEW_NET))
    host.run(
        "ip", "link", "add", "outside", "type", "veth", "peer", "world", "netns", str(os.getpid())
    )
    for address in [f"{PUBLIC}/24", *FORBIDDEN]:
        host.run("ip", "address", "add", address, "dev", "outside")
    host.run("ip", "link", "set", "outside", "up")
    return socketserver.TCPServer(("", PORT), Greeter)


@pytest.fixture(scope="module")
def world():
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        services = [thread.submit(make_outside).result()]
        stack.callback(host.run, "ip", "link", "delete", "world")
        host.run("ip", "address", "add", f"{HOST}/24", "dev", "world")
        host.run("ip", "link", "set", "world", "up")
        for address in FORBIDDEN:
            host.run("ip", "route", "add", address, "via", PUBLIC)
        services += [socketserver.TCPServer(("", PORT), Greeter)]
        services += [socketserver.UDPServer(("127.0.0.1", 53), Resolver)]
        for service in services:
            threading.Thread(target=stack.enter_context(service).serve_forever).start()
            stack.callback(service.shutdown)
        yield


def greetings(sandbox, targets):
    """What each `host/port` says to the guest, or `refused`."""
    script = (
        'for to in $TARGETS; do read -r line < "/dev/tcp/$to" || line=refused; echo $line; done'
    )
    return sh(sandbox, script, envs={"TARGETS": " ".join(targets)}).splitlines()


def test_a_guest_reaches_the_internet_by_name_through_nat_in_every_life(server, world):
    parent = create()
    targets, expected = [f"{PUBLIC}/{PORT}", f"mirror.test/{PORT}"], [f"hello {HOST}"] * 2
    assert greetings(parent, targets) == expected
    assert greetings(fork(parent, 1)[0], targets) == expected
    parent.pause()
    assert greetings(connect(parent), targets) == expected
    server.end()
    server.start()
    assert greetings(parent, targets) == expected


def test_a_guest_reaches_neither_the_host_nor_private_ranges_nor_another_guest(server, world):
    for address in [HOST, *FORBIDDEN]:
        with socket.create_connection((address, PORT), timeout=60) as control:
            assert control.recv(5) == b"hello", "the host itself does reach it"
    sandbox, _neighbour = create(), create()
    routes = host.run("ip", "route", "show", "proto", "174").splitlines()
    guests = [route.split()[0] for route in routes if " dev aenv" in route]
    assert len(guests) == 2

    targets = [f"{address}/{PORT}" for address in [HOST, "169.254.77.1", *FORBIDDEN]]
    targets += [f"169.254.77.1/{server.port}", *(f"{address}/49983" for address in guests)]
    assert greetings(sandbox, targets) == ["refused"] * len(targets)
