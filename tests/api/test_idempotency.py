"""A request with an Idempotency-Key takes effect once, whatever happens in between."""

import http.client
import json
import signal

from harness import PATIENCE, wait_for
from harness.guest import create, each
from harness.server import assert_refused

BASE = {"templateID": "base", "timeout": 3600}


def post(server, key, path="/v2/sandboxes", body=BASE):
    return server.api.post(path, json=body, headers={"Idempotency-Key": key})


def listed(server):
    return server.api.get("/v2/sandboxes").json()


def begin_slow_create(server, key):
    """Sends a create that needs a boot, and returns once its VM exists."""
    body = {**BASE, "memoryMB": 384}
    client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    headers = {"X-API-Key": server.key, "Idempotency-Key": key}
    client.request("POST", "/v2/sandboxes", json.dumps(body), headers)
    wait_for("its VM", server.vmms)
    return client, body


def test_repeats_get_the_first_answer_at_once_later_and_after_a_restart(server):
    answers = each(lambda _: post(server, "one"), range(8))
    server.end()
    server.start()
    answers.append(post(server, "one", "/sandboxes"))
    assert {(answer.status_code, answer.text) for answer in answers} == {(201, answers[0].text)}
    assert len(listed(server)) == 1

    other = post(server, "one", body={**BASE, "timeout": 5})
    assert_refused(other, 409, "different request")
    assert other.json()["error_code"] == "idempotency_request_mismatch"
    assert len({create(idempotency_key="two").sandbox_id for _ in range(2)}) == 1


def test_a_fork_and_a_snapshot_are_made_once(server):
    path = f"/sandboxes/{create().sandbox_id}"
    for key, verb, body in [("forked", "fork", {"count": 2}), ("saved", "snapshots", {})]:
        first, second = (post(server, key, f"{path}/{verb}", body) for _ in range(2))
        assert (first.status_code, first.json()) == (201, second.json())
    assert (len(listed(server)), len(server.api.get("/snapshots").json())) == (3, 1)
    assert_refused(post(server, "forked", "/sandboxes/other/fork", {"count": 2}), 409, "different")


def test_a_failure_leaves_its_key_free(server):
    assert post(server, "failed", body={"templateID": "missing"}).status_code == 404
    assert post(server, "failed").status_code == 201
    assert_refused(post(server, "k" * 256), 400, "Idempotency-Key")


def test_a_client_that_hung_up_gets_its_sandbox_by_asking_again(server):
    client, body = begin_slow_create(server, "hung-up")
    client.close()
    again = post(server, "hung-up", body=body).json()
    assert [sandbox["sandboxID"] for sandbox in listed(server)] == [again["sandboxID"]]


def test_a_request_that_a_crash_cut_off_is_not_silently_done_again(server):
    client, body = begin_slow_create(server, "cut-off")
    server.end(signal.SIGKILL)
    client.close()
    server.start()
    assert post(server, "cut-off", body=body).json()["error_code"] == "idempotency_outcome_unknown"
