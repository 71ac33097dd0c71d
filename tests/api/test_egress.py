"""A sandbox's own rules for what it may reach."""

from harness.guest import connect, create, fork
from harness.world import FORBIDDEN, HOST, OTHER, PORT, PUBLIC, greetings


def reaches(sandbox, *hosts):
    return [line == f"hello {HOST}" for line in greetings(sandbox, [f"{h}/{PORT}" for h in hosts])]


def test_an_allowlist_holds_over_a_fork_a_pause_and_a_restart(server, world):
    rules = {"deny_out": ["0.0.0.0/0"], "allow_out": ["*.mirror.test"]}
    parent = create(network=rules)

    def check(sandbox):
        assert reaches(sandbox, "a.mirror.test", "other.test", OTHER) == [True, False, False]
        network = sandbox.get_info().network
        assert {name: network[name] for name in rules} == rules

    check(parent)
    check(fork(parent, 1)[0])
    parent.pause()
    check(connect(parent))
    server.end()
    server.start()
    check(parent)


def test_the_rules_change_at_run_time_and_a_child_keeps_those_of_its_birth(server, world):
    parent = create(allow_internet_access=False)
    assert reaches(parent, PUBLIC, "mirror.test") == [False, False]
    (child,) = fork(parent, 1)

    parent.update_network({"deny_out": ["203.0.113.0/24"], "allow_out": [OTHER]})
    assert reaches(parent, PUBLIC, OTHER) == [False, True]
    parent.update_network({})
    assert reaches(parent, "mirror.test", OTHER) == [True, True]
    assert reaches(child, PUBLIC, OTHER) == [False, False]


def test_only_the_operator_opens_a_private_range(server, world):
    mirror, closed, *_ = FORBIDDEN
    sandbox = create(network={"deny_out": ["0.0.0.0/0"], "allow_out": [mirror, closed]})
    assert reaches(sandbox, mirror) == [False]
    with server.configured(f'open_ranges = ["{mirror}/32"]'):
        assert reaches(sandbox, mirror, closed) == [True, False]


def test_name_servers_are_open_beside_a_name_and_the_lists_read_back_as_given(server, world):
    rules = {"deny_out": ["0.0.0.0/0", "::/0", PUBLIC], "dns_servers": [OTHER]}
    sandbox = create(network=rules)
    assert reaches(sandbox, OTHER) == [False]
    sandbox.update_network({**rules, "allow_out": ["mirror.test"]})
    assert reaches(sandbox, OTHER, PUBLIC) == [True, False]
    network = sandbox.get_info().network
    assert {name: network[name] for name in rules} == rules
