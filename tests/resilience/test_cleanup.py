"""Clearing up after a trainer that crashed."""

import pytest

from harness.cli import Aenv
from harness.guest import create, snapshot
from harness.server import assert_refused


def clean(server, what, **body):
    answer = server.api.post(f"/cleanup/{what}", json=body).raise_for_status().json()
    assert answer["failed"] == {}
    return answer["done"]


def test_sandboxes_are_paused_and_killed_by_filter(server, tmp_path):
    ours = [create(metadata={"run": "7"}) for _ in range(2)]
    snapshot(other := create(metadata={"run": "8"}), "other")
    derived, ids = create("other"), [it.sandbox_id for it in ours]

    def states():
        return [server.state_of(it) for it in [*ours, other, derived]]

    def would_kill(**filters):
        return clean(server, "sandboxes", action="kill", dryRun=True, **filters)

    assert would_kill(metadata={"run": "7"}) == ids
    assert would_kill(template="other") == [derived.sandbox_id]
    assert would_kill(olderThanSeconds=3600) == would_kill(state="paused") == []
    assert len(would_kill(all=True)) == 4 and states() == ["running"] * 4

    assert clean(server, "sandboxes", action="pause", metadata={"run": "7"}) == ids
    assert states() == ["paused", "paused", "running", "running"]

    aenv = Aenv(server, tmp_path)
    assert ids[0] in "".join(aenv.lines("delete", "--state", "paused", "--dry-run"))
    assert states()[0] == "paused"
    aenv.run("delete", "--state", "paused", "--metadata", "run=7")
    aenv.run("pause", "--template", "other")
    assert states() == [None, None, "running", "paused"]

    assert aenv.lines("delete", "--ended", "--metadata", "run=7") == ids
    assert server.api.get("/ended-sandboxes").json() == []


def test_snapshots_are_deleted_by_the_labels_of_their_sandboxes(server, tmp_path):
    for run in ["7", "8"]:
        snapshot(create(metadata={"run": run}), f"of-{run}")

    assert clean(server, "snapshots", all=True, dryRun=True) == ["of-7:default", "of-8:default"]
    assert clean(server, "snapshots", olderThanSeconds=3600) == []
    Aenv(server, tmp_path).run("delete", "--snapshot", "--metadata", "run=7")
    assert clean(server, "snapshots", template="base") == ["of-8:default"]
    assert server.api.get("/snapshots").json() == [] and create().is_running()


@pytest.mark.parametrize(
    ("body", "cause"),
    [({}, "all"), ({"metadata": {}}, "all"), ({"all": True, "olderThan": 60}, "olderThan")],
)
def test_an_empty_or_misspelled_filter_does_nothing(server, body, cause):
    sandbox = create()
    answer = server.api.post("/cleanup/sandboxes", json={"action": "kill", **body})
    assert_refused(answer, 400, cause)
    assert_refused(server.api.post("/cleanup/snapshots", json=body), 400, cause)
    assert server.state_of(sandbox) == "running"
