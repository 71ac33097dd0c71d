"""Through any gateway, a client sees one large server."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException, Template
from helpers import assert_turned_away, create_on, listed, states

from harness import MIB, PATIENCE, wait_for
from harness.cli import Aenv
from harness.cluster import Part
from harness.guest import create, each, sh, start
from harness.refusals import assert_early_refusals_arrive
from harness.server import assert_refused
from harness.service import new_key

# Agrees to any upgrade, and then sends back what it gets.
ECHO = """
import socket
with socket.create_server(("", 9000)) as server:
    print("listening", flush=True)
    peer = server.accept()[0]
    peer.recv(4096)
    peer.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
    while data := peer.recv(4096):
        peer.sendall(data)
"""


def test_a_burst_is_spread_listed_in_pages_and_refused_only_when_every_node_is_full(
    cluster, gateway, tmp_path
):
    def post(number):
        body = {"templateID": "base", "timeout": 3600, "metadata": {"odd": str(number % 2)}}
        return cluster.gateways[number % 2].api.post("/sandboxes", json=body)

    before = cluster.etcd.revision()
    made = [answer.raise_for_status().json() for answer in each(post, range(12))]
    assert cluster.etcd.revision() - before == 12, "one write for each"
    assert [len(node.vmms()) for node in cluster.nodes] == [4, 4, 4]
    assert made[0]["domain"] == f"localhost:{gateway.port}"
    assert_refused(post(0), 429, "maximum number of concurrent sandboxes (capacity.max_sandboxes)")

    for order in ["asc", "desc"]:
        pages, found = Sandbox.list(limit=5, order=order), []
        while pages.has_next:
            found += [(it.started_at, it.sandbox_id) for it in pages.next_items()]
        assert found == sorted(found, reverse=order == "desc")
        assert sorted(it for _, it in found) == sorted(it["sandboxID"] for it in made)
    assert len(gateway.api.get("/sandboxes?metadata=odd%3D1").json()) == 6
    assert gateway.api.head("/v2/sandboxes").status_code == 200
    assert_refused(gateway.api.get("/v2/sandboxes?limit=0"), 400, "limit")
    ids = ",".join(it["sandboxID"] for it in made)
    latest = f"/sandboxes/metrics?sandbox_ids={ids}"
    wait_for("a sample of each", lambda: len(gateway.api.get(latest).json()["sandboxes"]) == 12)

    aenv = Aenv(gateway, tmp_path)
    nodes = {it["url"]: (it["state"], it["load"]["running"]) for it in aenv.json("nodes")}
    assert nodes == {node.url: ("ready", 4) for node in cluster.nodes}
    assert len(aenv.lines("delete", "--metadata", "odd=0")) == 6
    # This gateway has never heard of it, and etcd no longer has.
    ended = cluster.gateways[1].api.get(f"/ended-sandboxes/{made[0]['sandboxID']}")
    assert ended.json()["endReason"] == "killed"
    assert len(gateway.api.get("/ended-sandboxes").json()) == 6


def test_streams_upgrades_and_signed_urls_pass_through_a_gateway_that_knew_nothing(cluster):
    sandbox, other = create(), cluster.gateways[1]
    sandbox.files.write("large", data := bytes(range(256)) * (4 * MIB // 256))
    signed = sandbox.download_url("large").replace(cluster.gateways[0].url, other.url)
    assert httpx.get(signed, timeout=PATIENCE).content == data
    assert_refused(httpx.get(signed.replace("large", "other")), 401, "invalid signature")

    sandbox.files.write("echo.py", ECHO)
    assert next(iter(start(sandbox, "python3 -S echo.py")))[0].startswith("listening")
    with socket.create_connection(("127.0.0.1", other.port), PATIENCE) as browser:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
        browser.sendall(
            f"GET / HTTP/1.1\r\nHost: {sandbox.get_host(9000)}\r\n{upgrade}\r\n\r\n".encode()
        )
        answer = browser.makefile("rb")
        assert b" 101 " in answer.readline()
        while answer.readline().strip():
            pass
        browser.sendall(b"there and back\n")
        assert answer.readline() == b"there and back\n"


def test_a_refusal_reaches_a_client_that_is_still_sending(cluster, gateway):
    sandbox = create()
    for service in [gateway, *cluster.nodes]:
        assert_early_refusals_arrive(service, sandbox)


def test_a_signed_url_and_a_stale_location_both_wait_for_a_node_that_restarts(cluster, gateway):
    first, other = cluster.nodes[0], cluster.gateways[1]
    sandbox = create_on(first)
    sandbox.files.write("note", "kept")
    signed = sandbox.download_url("note")
    assert other.detail(sandbox)["clientID"] == first.id
    first.api.post(f"/nodes/{first.id}/drain").raise_for_status()
    second = cluster.node_of(sandbox)

    second.end()
    wait_for(
        "both to know", lambda: states(gateway)[second.id] == states(other)[second.id] != "ready"
    )
    with ThreadPoolExecutor() as pool:
        download = pool.submit(httpx.get, signed, timeout=PATIENCE)
        detail = pool.submit(other.detail, sandbox)
        second.start()
        assert (download.result().text, detail.result()["clientID"]) == ("kept", second.id)


def test_an_idempotency_key_holds_across_gateways_and_nodes(cluster, gateway):
    def post(number):
        service = [*cluster.gateways, *cluster.nodes][number % 5]
        options = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": "once"}}
        return service.api.post("/sandboxes", **options).raise_for_status().json()["sandboxID"]

    assert set(each(post, range(10))) == listed(gateway)
    assert len(listed(gateway)) == 1
    with pytest.raises(SandboxException, match="different request"):
        create(idempotency_key="once", metadata={"other": "request"})


def test_a_template_built_on_one_node_starts_on_all_and_sandboxes_of_two_compare(
    cluster, gateway, tmp_path
):
    (tmp_path / "task").write_text("built")
    recipe = Template(file_context_path=tmp_path).from_template("base").copy("task", "/opt/task")
    build = Template.build(recipe, "everywhere")
    status = f"/templates/everywhere/builds/{build.build_id}/status"
    assert cluster.gateways[1].api.get(status).json()["status"] == "ready"
    first, second, third = (create_on(node, "everywhere") for node in cluster.nodes)
    assert [sh(it, "cat /opt/task") for it in [first, second, third]] == ["built"] * 3

    second.files.write("new", "here")
    sides = {"from": first.sandbox_id, "to": second.sandbox_id, "path": "/home/user"}
    changes = gateway.api.get("/diff", params=sides).raise_for_status().json()["changes"]
    assert [(it["path"], it["kind"]) for it in changes] == [("/home/user/new", "added")]
    family = gateway.api.get("/lineage").json()
    assert len([it for it in family if it["kind"] == "sandbox"]) == 3
    assert len({it["id"] for it in family}) == len(family)


def test_the_parts_heed_only_each_other_and_no_guest_gets_their_token(cluster, gateway):
    node, scheduler = cluster.nodes[0], cluster.schedulers[0]
    assert cluster.call(node, "has", sandbox="none").json() is False
    for part, route in [(node, "has"), (scheduler, "place")]:
        assert_refused(part.api.post(f"/cluster/v1/{route}"), 401, "for the parts of the cluster")
        wrong = {"X-Aenv-Cluster-Token": "wrong"}
        assert_refused(part.api.post(f"/cluster/v1/{route}", headers=wrong), 401, "secrets")
    assert_refused(cluster.call(gateway, "has", sandbox="none"), 404, "no route")
    assert_refused(httpx.get(f"{gateway.url}/v2/sandboxes"), 401, "the API key is missing")

    sandbox = create()
    script = "import socket; peer = socket.create_server(('', 9000)); print(flush=True); "
    script += "open('heard', 'wb').write(peer.accept()[0].recv(4096))"
    next(iter(start(sandbox, f'python3 -Sc "{script}"')))
    gateway.api.get("/", headers={"Host": sandbox.get_host(9000)})
    heard = wait_for("the request", lambda: sh(sandbox, "cat heard")).lower()
    assert heard.startswith("get /") and "x-aenv" not in heard and gateway.key not in heard


def with_another_repository(node):
    node.always = node.always.replace('"team"', '"other"')
    node.configure()
    return node


def test_a_node_or_gateway_that_is_set_up_unlike_the_rest_is_refused(cluster, tmp_path, request):
    assert_turned_away(with_another_repository(cluster.new_node()), "they must all share one")
    stranger = cluster.new_node()
    stranger.key = new_key()
    assert_turned_away(stranger, "API key or cluster secret is not that of the other nodes")

    odd = Part("gateway", tmp_path, new_key(), cluster.gateways[0].settings)
    odd.spawn()
    request.addfinalizer(odd.kill)
    wait_for("it to listen", lambda: "the gateway is on" in odd.log.read_text())
    wait_for("it to see the nodes", lambda: odd.metrics()["aenv_gateway_nodes"])
    for route in ["/health", "/v2/sandboxes"]:
        assert_refused(odd.api.get(route), 503, "is not that of the nodes")


def test_a_server_that_is_turned_away_goes_on_alone_with_its_sandboxes(cluster, request):
    node = with_another_repository(cluster.new_node())
    joining = node.config.read_text()
    alone = joining.replace("\netcd =", "\n# etcd =")
    node.config.write_text(alone)
    request.addfinalizer(node.stop)
    node.start()
    sandbox = create(**node.sdk_options)
    node.end()
    node.config.write_text(joining)
    node.spawn()
    assert node.process.wait(PATIENCE) == 1
    node.config.write_text(alone)
    node.start()
    assert sh(sandbox, "echo still here") == "still here"
    sandbox.kill()


def test_a_cluster_that_all_have_left_takes_another_repository(cluster):
    wrong, right = with_another_repository(cluster.new_node()), cluster.new_node()
    for node in [wrong, right]:
        node.always = node.always.replace("[cluster]", '[cluster]\nname = "second"')
        node.configure()
    for node in [wrong, right]:
        try:
            node.start()
        finally:
            node.stop()
    assert f"joined the cluster as node {right.id}" in right.log.read_text()
    # The second time, it holds nothing.
    for _ in range(2):
        assert right.id not in cluster.gateways[0].collect(forgetNode=right.id)["otherNodes"]


def test_a_node_without_its_cluster_is_refused_and_its_sandboxes_wait(cluster):
    node = cluster.nodes[0]
    sandbox, settings = create_on(node), node.config.read_text()
    node.end()
    node.config.write_text(settings.replace("\netcd =", "\n# etcd ="))
    node.spawn()
    assert node.process.wait(PATIENCE) == 1 and "serve it with --etcd" in node.log.read_text()
    node.config.write_text(settings)
    node.spawn()
    assert sh(sandbox, "echo waited for") == "waited for"
