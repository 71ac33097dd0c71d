"""What users can see of a sandbox's past, and operators of the server's."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import MIB, wait_for
from harness.guest import connect, create, fork, sh
from harness.server import assert_refused


def log_of(server, sandbox, **filters):
    answer = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs", params=filters)
    return answer.raise_for_status().json()["logs"]


def story_of(server, sandbox):
    entries = log_of(server, sandbox)
    return [f"{it['message']} {it['fields'].get('command', '')}".strip() for it in entries]


def test_metrics_follow_the_guest_and_outlast_a_pause(server):
    sandbox = create()
    before = sandbox.get_metrics()[-1]
    sh(sandbox, "fallocate -l 1G big; fallocate -l 200M /dev/shm/big")
    after = sandbox.get_metrics()[-1]
    assert after.disk_used - before.disk_used >= 1024 * MIB
    # Either may include 128 MiB of free pages that the balloon is reporting.
    assert before.mem_used < 200 * MIB < after.mem_used
    assert (after.cpu_count, 400 * MIB < after.mem_total <= 512 * MIB) == (1, True)
    assert 0 < after.cpu_used_pct <= 100

    sandbox.pause()
    path = f"/sandboxes/{sandbox.sandbox_id}/metrics"
    series = server.api.get(path).json()
    assert server.api.get(path, params={"end": series[0]["timestampUnix"] - 1}).json() == []
    assert server.api.get(path, params={"start": series[0]["timestampUnix"]}).json() == series
    assert_refused(server.api.get(path, params={"start": 2, "end": 1}), 400, "start is after end")
    latest = server.api.get(f"/sandboxes/metrics?sandbox_ids=nobody,{sandbox.sandbox_id}").json()
    assert latest == {"sandboxes": {sandbox.sandbox_id: series[-1]}}


def test_metrics_gather_while_nobody_asks(server):
    with server.configured("[sandboxes]\nmetrics_interval_seconds = 1"):
        sandbox = create()
        for _ in range(2):
            # Each request adds one sample itself.
            counts = [len(sandbox.get_metrics())]
            wait_for(
                "a sample that nobody asked for",
                lambda seen=counts: (
                    seen.append(len(sandbox.get_metrics())) or seen[-1] > seen[-2] + 1
                ),
            )
            sandbox.pause()
            connect(sandbox)


def test_the_log_has_each_event_once_over_a_pause_a_restart_and_a_boot(server):
    sandbox = create()
    sh(sandbox, "echo one", envs={"KEY": "a secret"})
    (child,) = fork(sandbox, 1)
    sandbox.pause()
    story = ["created", "started echo one", "exited echo one", "captured for a fork", "paused"]
    assert story_of(server, sandbox) == story

    sh(connect(sandbox), "echo two")
    story += ["resumed", "started echo two", "exited echo two"]
    assert sorted(story_of(server, sandbox)) == sorted(story)
    server.end()
    server.start()
    sandbox.pause(mode="filesystem")
    sh(connect(sandbox), "echo three")
    story += ["paused", "booted from its disk", "started echo three", "exited echo three"]
    assert sorted(story_of(server, sandbox)) == sorted(story)

    (birth,) = log_of(server, child)
    assert birth["fields"] == {"logger": "lifecycle", "parent": sandbox.sandbox_id}
    assert "a secret" not in json.dumps(log_of(server, sandbox))
    (last,) = log_of(server, sandbox, search="three", direction="backward", limit=1)
    assert (last["fields"]["exit_code"], last["fields"]["output"]) == ("0", "three\n")
    assert log_of(server, sandbox, level="warn") == []


def test_a_pause_is_in_the_log_as_soon_as_it_shows(server):
    sandbox = create()
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(sandbox.pause)
        while server.state_of(sandbox) == "running" and not pausing.done():
            continue
        assert story_of(server, sandbox) == ["created", "paused"]


def test_a_flood_from_the_guest_arrives_in_pages_and_leaves_the_nodes_entries(server):
    sandbox = create()
    flood = 'dmesg -n 1; for n in {1..400}; do echo "<3>$n $TEXT" > /dev/kmsg; done'
    # The kernel's own buffer holds little more than one of these.
    for _ in range(3):
        sh(sandbox, flood, user="root", envs={"TEXT": "x" * 200})
    first, *rest = log_of(server, sandbox)
    assert (first["message"], len(rest), rest[-1]["message"]) == ("created", 1000, "exited")


def test_prometheus_gets_a_histogram_for_each_step(server):
    def scrape():
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {(it.name, *sorted(it.labels.values())): it.value for it in samples}

    before = scrape()
    sandbox = create()
    sh(sandbox, "true")
    fork(sandbox, 1)[0].kill()
    sandbox.create_snapshot()
    sandbox.pause()
    after = scrape()

    def added(name, *labels):
        key = (f"aenv_{name}_seconds_count", *sorted(labels))
        return after[key] - before.get(key, 0)

    for operation in ["create", "fork", "kill", "snapshot", "pause"]:
        assert added("operation", operation, "ok") == 1
    for step in ["queue", "network", "export_memory", "export_disk", "vmm", "greet"]:
        assert added("step", step) == 2
    assert [added("step", step) for step in ["freeze", "store", "sync"]] == [3, 3, 1]
    assert added("step", "commit") >= 1
    assert added("http_request", "POST", "/sandboxes/{id}/pause", "204") == 1
    assert added("http_request", "any", "proxy", "2xx") >= 1
    assert (after["aenv_sandboxes", "running"], after["aenv_sandboxes", "paused"]) == (0, 1)


def test_the_json_log_ties_what_happened_to_a_request_and_a_sandbox(server):
    with server.configured(top='log_format = "json"'):
        start = server.log.stat().st_size
        created = server.api.post("/v2/sandboxes", json={"templateID": "base"})
        sandbox = created.json()
        path = f"/sandboxes/{sandbox['sandboxID']}/pause"
        paused = server.api.post(path, headers={"X-Request-Id": "step-7"})
        text = server.log.read_bytes()[start:].decode()

    def ids(message):
        lines = (json.loads(line) for line in text.splitlines())
        (line,) = (line for line in lines if line["message"].startswith(message))
        return [line["spans"][0]["request_id"], line["spans"][1]["sandbox_id"]]

    assert ids("created") == [created.headers["X-Request-Id"], sandbox["sandboxID"]]
    assert ids("paused") == ["step-7", sandbox["sandboxID"]]
    assert '"mode":"full"' in text
    assert paused.headers["X-Request-Id"] == "step-7"
    assert server.key not in text
    assert sandbox["envdAccessToken"] not in text
