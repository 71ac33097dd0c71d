"""For how long paused sandboxes are kept, and the operator's defaults."""

from datetime import datetime, timedelta

from harness import wait_for
from harness.guest import create


def test_a_paused_sandbox_is_deleted_when_its_retention_ends(server):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}"

    def retain(seconds):
        body = {"pausedRetentionSeconds": seconds}
        assert server.api.put(f"{path}/paused-retention", json=body).status_code == 204

    retain(7200)
    assert server.api.get(path).json()["expiresAt"] is None
    sandbox.pause()
    detail = server.api.get(path).json()
    paused, expires = (datetime.fromisoformat(detail[name]) for name in ["endAt", "expiresAt"])
    assert expires - paused == timedelta(hours=2)

    assert server.api.put(f"{path}/paused-retention", json={}).status_code == 400
    retain(1)
    wait_for("the deletion", lambda: server.state_of(sandbox) is None)


def test_the_operators_defaults_apply_only_where_the_creator_is_silent(server):
    def settings(**body):
        created = server.api.post("/v2/sandboxes", json={"templateID": "base", **body}).json()
        detail = server.api.get(f"/sandboxes/{created['sandboxID']}").json()
        return detail["lifecycle"]["onTimeout"], detail["pausedRetentionSeconds"]

    assert settings() == ("pause", None)
    with server.configured('[sandboxes]\non_timeout = "kill"\npaused_retention_seconds = 86400'):
        assert settings() == ("kill", 86400)
        assert settings(autoPause=True, pausedRetentionSeconds=None) == ("pause", None)
