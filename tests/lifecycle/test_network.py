"""What a real guest can reach by default."""

import socket

from harness import host
from harness.guest import connect, create, fork
from harness.world import FORBIDDEN, HOST, PORT, PUBLIC, greetings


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
