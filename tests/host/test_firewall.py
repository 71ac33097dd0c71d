"""Guests stay online and isolated beside Docker, and through a reload of the host's firewall."""

from system import on_system, systemctl

from harness import wait_for
from harness.guest import create, sh, start
from harness.world import HOST, PORT, PUBLIC, greetings

TARGETS = [f"{PUBLIC}/{PORT}", f"{HOST}/{PORT}"]
# Tries the host without a pause, and notes each attempt and each success.
KNOCK = f"while :; do : </dev/tcp/{HOST}/{PORT} && echo >>reached; echo >>tries; done 2>/dev/null"


def assert_online_and_isolated(sandbox):
    wait_for("its way out", lambda: greetings(sandbox, TARGETS[:1]) != ["refused"])
    outside, own_host = greetings(sandbox, TARGETS)
    assert outside.startswith("hello") and own_host == "refused"


def docker_drops():
    return "-P FORWARD DROP" in on_system("iptables", "-S", "FORWARD")


def test_docker_can_start_before_or_after_the_server_and_stop_leaves_its_rules(service, world):
    assert docker_drops()
    assert_online_and_isolated(create())

    systemctl("stop", "aenv-sandboxes")
    assert "aenv" not in on_system("nft", "list", "ruleset").lower() and docker_drops()

    systemctl("stop", "docker.socket", "docker")
    on_system("nft", "flush", "ruleset")
    on_system("sysctl", "net.ipv4.ip_forward=0")
    systemctl("start", "aenv")
    assert_online_and_isolated(sandbox := create())
    systemctl("start", "docker")
    assert docker_drops()
    assert_online_and_isolated(sandbox)
    assert_online_and_isolated(create())


def test_a_flush_of_the_ruleset_never_opens_the_host_and_creates_go_on(service, world):
    sandbox = create()
    start(sandbox, KNOCK)

    def await_knocks():
        before = sh(sandbox, "touch tries; wc -l <tries")
        wait_for("more tries", lambda: int(sh(sandbox, "wc -l <tries")) > int(before) + 5)

    # The second time no server is there to put its table back.
    for then in [["is-active", "aenv"], ["stop", "aenv"]]:
        await_knocks()
        systemctl(*then)
        on_system("nft", "flush", "ruleset")
        systemctl("start", "aenv")
        await_knocks()
        assert not sandbox.files.exists("reached")
    sh(sandbox, "pkill -f dev/tc[p] || true")
    assert_online_and_isolated(sandbox)
    assert_online_and_isolated(create())
