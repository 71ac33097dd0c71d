"""A hostname allows that hostname, and not its neighbours at the same address."""

import signal

import pytest
from guest_side import await_refusal, curl, exchanges, only, refusals

from harness import MIB, host, wait_for
from harness.guest import connect, create, fork, sh, start
from harness.web import ECHO_PORT, H2_PORT
from harness.world import FORBIDDEN, OTHER, PORT, PUBLIC

MIRROR, ANSWERS = "mirror.cdn.test", "answers.cdn.test"
OK, FORBIDDEN_LINE = "HTTP/1.1 200 OK", "HTTP/1.1 403 Forbidden"


def get(host):
    return f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"


def test_a_neighbour_is_refused_by_http_and_by_tls_on_any_port(server, web):
    sandbox = create(network=only(MIRROR))
    sandbox.files.write("ca.pem", web.authority.read_text())
    for scheme, port in [("http", 80), ("http", 8000), ("https", 443), ("https", 8443)]:
        fetch = f"--cacert ca.pem --resolve {ANSWERS}:{port}:{PUBLIC} {scheme}://"
        allowed, neighbour = curl(sandbox, *(f"{fetch}{it}:{port}" for it in [MIRROR, ANSWERS]))
        assert allowed.startswith(MIRROR)
        reason = f"a connection to {ANSWERS}:{port} was refused: that name is not allowed"
        assert neighbour == ("refused" if scheme == "https" else f"AgentENV: {reason}")
        await_refusal(server, sandbox, reason)
    assert curl(sandbox, f"-k -H 'Host: {ANSWERS}' https://{PUBLIC}") == ["refused"]
    await_refusal(server, sandbox, "its TLS names no server")
    assert all(host.startswith(MIRROR) for (host,) in web.take("Host"))


def test_no_way_to_write_a_request_gets_it_to_a_neighbour(server, web):
    sandbox = create(network=only(MIRROR))
    tricks = [
        ["\r\n" + get(ANSWERS)],
        ["GE", get(ANSWERS)[2:]],
        [get(ANSWERS).replace("GET ", "GET\t")],
        [get(f"{MIRROR}\r\nHost: {ANSWERS}")],
        [get(MIRROR).replace("/", f"http://{ANSWERS}/", 1)],
        [f"GET http://{ANSWERS}/\r\n\r\n"],
        ["GET / HTTP/1.0\r\n\r\n"],
        [f"GET /\r\nHost: {ANSWERS}\r\n\r\n"],
        [get(PUBLIC)],
        [f"CONNECT {MIRROR}:80 HTTP/1.1\r\nHost: {MIRROR}\r\n\r\n"],
    ]
    answers = exchanges(sandbox, *((MIRROR, 8000, *pieces) for pieces in tricks))
    assert OK not in answers and web.requests == []
    assert exchanges(sandbox, (MIRROR, 80, "\0" + get(ANSWERS))) == ["refused"]

    # An honest request may come in pieces too.
    assert exchanges(sandbox, (MIRROR, 80, "GE", get(MIRROR.upper() + ".")[2:])) == [OK]
    both = curl(sandbox, f"{MIRROR} --next -s -H 'Host: {ANSWERS}' {MIRROR}")
    assert both == [
        f"{MIRROR} 0AgentENV: a request for {ANSWERS} was refused on a connection to {MIRROR}"
    ]
    h2 = f"--http2-prior-knowledge {MIRROR}:{H2_PORT}"
    allowed, neighbour = curl(sandbox, h2, f"{h2} -H 'Host: {ANSWERS}'")
    assert allowed == f"h2 {MIRROR}:{H2_PORT}" and "not allowed" in neighbour
    # An upgrade to HTTP/2 would hide the requests after it.
    assert curl(sandbox, f"--http2 {MIRROR}") == [f"{MIRROR} 0"]
    assert not any(ANSWERS in str(request.headers) for request in web.requests)


def test_a_greeting_of_ssh_opens_a_web_port_only_if_the_server_speaks_ssh(server, web):
    sandbox = create(network=only(MIRROR))
    assert exchanges(sandbox, (MIRROR, 80, "SSH-2.0-x\r\n" + get(ANSWERS))) == ["refused"]
    assert exchanges(sandbox, (MIRROR, ECHO_PORT, "SSH-2.0-x\r\n")) == ["SSH-2.0-x"]
    assert web.requests == []


def test_a_connection_from_another_source_address_is_not_let_past_the_relay(server, web):
    sandbox = create(network={"deny_out": [PUBLIC], "allow_out": [MIRROR]})
    curl(sandbox, MIRROR)
    web.requests.clear()
    add = "ip address add 169.254.77.0/32 dev lo"
    neighbour = f"--max-time 10 --interface 169.254.77.0 -H 'Host: {ANSWERS}' {PUBLIC}"
    sh(sandbox, add, user="root")
    assert curl(sandbox, neighbour) == ["refused"] and web.requests == []


def test_a_client_that_closes_its_half_still_gets_the_answer(server, web):
    program = f"""import socket
peer = socket.create_connection(("{MIRROR}", 80))
peer.sendall({get(MIRROR).encode()!r})
peer.shutdown(socket.SHUT_WR)
print(peer.makefile().readline())"""
    sandbox = create(network=only(MIRROR))
    assert sh(sandbox, 'python3 -Sc "$PROGRAM"', envs={"PROGRAM": program}) == OK


def test_a_connection_goes_to_the_address_of_its_name(server, web):
    elsewhere = "other.cdn.test"
    sandbox = create(network=only("*.cdn.test"))
    curl(sandbox, MIRROR)
    pinned = (f"-k --resolve {elsewhere}:{it}:{PUBLIC}" for it in [80, 443])
    curl(sandbox, f"{next(pinned)} http://{elsewhere}", f"{next(pinned)} https://{elsewhere}")
    assert [request.address for request in web.requests] == [PUBLIC, OTHER, OTHER]

    private = "private.cdn.test"
    assert curl(sandbox, f"-k --resolve {private}:443:{PUBLIC} https://{private}") == ["refused"]
    await_refusal(
        server, sandbox, f"{private} ({FORBIDDEN[0]}) was refused: its address is private"
    )


def test_other_protocols_large_bodies_and_websockets_pass(server, web):
    sandbox = create(network=only(MIRROR))
    upgrade = get(f"{MIRROR}\r\nConnection: upgrade\r\nUpgrade: websocket")
    assert exchanges(
        sandbox, (MIRROR, PORT), (MIRROR, ECHO_PORT, "ping"), (MIRROR, ECHO_PORT, "\0\1")
    ) == ["hello 203.0.113.1\n", "ping", "\0\1"]
    script = f"""exec 3<>/dev/tcp/{MIRROR}/80; printf %s "$REQUEST" >&3
        while read -r line <&3 && [ "$line" != $'\\r' ]; do :; done; echo quiet >&3; cat <&3"""
    assert sh(sandbox, script, envs={"REQUEST": upgrade}) == "QUIET"

    (web.files / "large").write_bytes(bytes(32 * MIB))
    for url in [f"http://{MIRROR}", f"-k https://{MIRROR}"]:
        assert sh(
            sandbox, f"curl -s -o large {url}/files/large; curl -s -T large -X POST {url}/up"
        ) == (f"{MIRROR} {32 * MIB}")


def test_the_log_says_once_what_was_refused_and_why(server, web):
    sandbox = create(allow_internet_access=False)
    curl(sandbox, *[ANSWERS, PUBLIC, f"{FORBIDDEN[0]}:81"] * 2)
    await_refusal(server, sandbox, FORBIDDEN[0])
    assert refusals(server, sandbox) == [
        f"a lookup of {ANSWERS} was refused: that name is not allowed",
        f"a connection to {PUBLIC}:80 was refused: its address is denied",
        (
            f"a connection to {FORBIDDEN[0]}:81 was refused: its address is private or the host's, "
            "and only the operator can open it"
        ),
    ]
    assert server.detail(sandbox)["sound"]


def test_only_a_sandbox_whose_policy_needs_a_relay_has_one_and_that_has_no_privileges(server, web):
    for network in [{}, only(PUBLIC), {"allow_out": [MIRROR]}]:
        assert curl(create(network=network), f"-H 'Host: {ANSWERS}' {PUBLIC}") == [f"{ANSWERS} 0"]
    sandbox = create(network=only(MIRROR))
    assert server.relays() == []

    job = start(sandbox, f"curl -sN {MIRROR}/slow")
    next(iter(job))
    (relay,) = server.relays()
    status = host.status_of(relay)
    assert (set(status["Uid"]), int(*status["CapEff"], 16)) == ({"65534"}, 0)
    assert host.run("ls", "-A", f"/proc/{relay}/root/") == ""
    sandbox.kill()
    wait_for("the relay to end", lambda: relay not in host.processes())


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_connections_outlive_the_server_and_new_ones_wait_for_the_next(server, web, how):
    sandbox = create(network=only(MIRROR))
    script = f"""curl -sN {MIRROR}/slow >plain & curl -skN https://{MIRROR}/slow >secure; wait
        curl -s --resolve {MIRROR}:80:{PUBLIC} {MIRROR} >later; touch done"""
    sandbox.files.write("script", script)
    sh(sandbox, "setsid bash script &>/dev/null &")
    wait_for("both requests", lambda: len(web.requests) == 2)
    server.end(how)
    web.may_finish.set()
    server.start()
    wait_for("the script", lambda: sandbox.files.exists("done"))
    assert sh(sandbox, "cat plain secure later") == f"first\nlast\nfirst\nlast\n{MIRROR} 0"
    assert server.detail(sandbox)["sound"]


def test_a_new_policy_cuts_the_connections_to_the_names_that_it_drops(server, web):
    sandbox = create(network=only(MIRROR, ANSWERS))
    fetch = lambda name: f"curl -skN https://{name}/slow >{name}; echo $? >>{name}"
    sh(
        sandbox,
        f"for it in '{fetch(MIRROR)}' '{fetch(ANSWERS)}'; do setsid sh -c \"$it\" &>/dev/null & done",
    )
    wait_for("both answers", lambda: sh(sandbox, "cat *.test; true") == "first\nfirst")
    server.end()
    server.start()
    sandbox.update_network(only(MIRROR))
    web.may_finish.set()
    wait_for("their ends", lambda: not sh(sandbox, "pgrep -f '^sh -c curl'; true"))
    assert sh(sandbox, f"cat {MIRROR} {ANSWERS}").split() == ["first", "last", "0", "first", "56"]


def test_a_child_and_a_resumed_sandbox_are_held_to_their_names(server, web):
    parent = create(network=only(MIRROR))
    curl(parent, MIRROR)
    (child,) = fork(parent, 1)
    parent.pause()
    for sandbox in [child, connect(parent)]:
        answers = exchanges(sandbox, (MIRROR, 80, get(MIRROR)), (MIRROR, 80, get(ANSWERS)))
        assert answers == [OK, FORBIDDEN_LINE]


def test_a_relay_that_dies_is_an_incident_and_is_replaced(server, web):
    sandbox = create(network=only(MIRROR))
    next(iter(start(sandbox, f"curl -sN {MIRROR}/slow")))
    host.kill(server.relays())
    incidents = wait_for("the incident", lambda: server.detail(sandbox).get("incidents"))
    assert [it["kind"] for it in incidents] == ["relay_crash"]
    assert curl(sandbox, MIRROR) == [f"{MIRROR} 0"]
