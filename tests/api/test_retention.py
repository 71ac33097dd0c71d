"""For how long paused sandboxes are kept, and the operator's defaults."""

from datetime import UTC, datetime, timedelta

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


def test_the_maximum_lifetime_bounds_those_created_under_it_running_or_paused(server):
    older = create()
    with server.configured("[sandboxes]\nmax_lifetime_seconds = 600"):
        sandbox = create()
        end = sandbox.get_info().end_at
        sandbox.set_timeout(7200)
        assert sandbox.get_info().end_at == end < datetime.now(UTC) + timedelta(seconds=600)
        sandbox.pause()
        assert sandbox.get_info().paused_expires_at == end
    with server.configured("[sandboxes]\nmax_lifetime_seconds = 1"):
        brief = create()
        wait_for("its end", lambda: server.state_of(brief) is None)
        assert (server.state_of(older), server.state_of(sandbox)) == ("running", "paused")


def test_a_paused_or_ended_sandbox_ages_from_its_pause_or_its_end(server):
    def is_selected(since, **selection):
        """However slow the host, it must not count as 4 s old until 4 s after `since`."""
        body = {"olderThanSeconds": 4, "dryRun": True, **selection}
        done = server.api.post("/cleanup/sandboxes", json=body).raise_for_status().json()["done"]
        assert not done or datetime.now(UTC) - since >= timedelta(seconds=4)
        return done == [sandbox.sandbox_id]

    now, sandbox = datetime.now(UTC), create()
    wait_for("it to age", lambda: is_selected(now, action="kill"))
    now = datetime.now(UTC)
    sandbox.pause()
    wait_for("its pause to age", lambda: is_selected(now, action="kill", state="paused"))
    now = datetime.now(UTC)
    sandbox.kill()
    wait_for("its ending to age", lambda: is_selected(now, action="forget"))
