"""One of everything that a user can store, made by one release and checked under another."""

import os
from pathlib import Path

from e2b import Template

from harness import wait_for
from harness.cli import Aenv
from harness.guest import ask, connect, create, doom, fork, sh, snapshot, start_keeper


def run_release(service, release):
    """Has its next start be one of the release."""
    service.bin = release / "bin"
    service.variables = {"AENV_ASSETS": str(release / "assets")}


def switch_release(service):
    """As the install script does it: only the server ends, and today's starts in its place."""
    assert service.end() == 0
    service.bin, service.variables = Path(os.environ["AENV_BIN"]), {}
    service.spawn()


def upgrade(service):
    switch_release(service)
    wait_for("it to be ready", service.is_healthy)


def holding(secret, **options):
    """A sandbox with `secret` in a file, and in a process's memory."""
    sandbox = create(metadata={"kind": secret}, envs={"KIND": secret}, **options)
    sandbox.files.write("file", secret)
    start_keeper(sandbox)
    ask(sandbox, f"(secret := {secret!r})")
    return sandbox


def assert_holds(sandbox, secret):
    assert (ask(sandbox, "secret"), sh(sandbox, "cat file; echo $KIND")) == (secret, secret * 2)


def assert_forks(sandbox, check):
    """It goes on too, as it was."""
    (child,) = fork(sandbox, 1)
    check(child)
    child.kill()
    check(sandbox)


class Stock:
    """`service` is a server or a gateway, which the SDK is pointed at."""

    def __init__(self, service, image, folder):
        self.service, self.image = service, image
        self.running = holding("running")
        (self.child,) = fork(self.running, 1)
        ask(self.child, "(mark := 'child')")
        snapshot(self.running, "saved:v1")
        self.paused, self.disk_only = holding("paused"), holding("disk")
        self.pause_again()

        start = "echo started >/tmp/started; exec sleep infinity"
        recipe = Template().from_template("base").set_envs({"FROM": "build"})
        Template.build(recipe.set_start_cmd(start, "test -s /tmp/started"), "built", memory_mb=512)
        Aenv(service, folder).run("pull", image)

        self.killed, self.lost = holding("killed"), holding("lost")
        self.killed.kill()
        self.lost.pause()
        doom(connect(self.lost), "echo c >/proc/sysrq-trigger")
        self.endings = {it: service.ending(it) for it in [self.killed, self.lost]}
        self.lists = self.read_lists()

    def pause_again(self):
        self.paused.pause()
        self.disk_only.pause(mode="filesystem")
        for sandbox in [self.paused, self.disk_only]:
            wait_for("its commit", lambda it=sandbox: self.stage_of(it) == "committed")

    def stage_of(self, sandbox):
        return self.service.detail(sandbox)["snapshotStage"]

    def read_lists(self):
        def listed(path, *fields):
            items = self.service.api.get(path).raise_for_status().json()
            return sorted([str(item[field]) for field in fields] for item in items)

        return {
            "sandboxes": listed("/v2/sandboxes", "sandboxID", "state", "metadata", "startedAt"),
            "snapshots": listed("/snapshots", "snapshotID"),
            "templates": listed("/templates", "templateID"),
            "endings": listed("/ended-sandboxes", "sandboxID", "endReason", "endedAt"),
        }

    def check_records(self):
        assert self.read_lists() == self.lists
        for sandbox, then in self.endings.items():
            now = self.service.ending(sandbox)
            assert {key: now[key] for key in then} == then

    def check_sandboxes(self):
        """Leaves each in the state that it was in."""
        for sandbox in [self.running, self.child]:
            assert_forks(connect(sandbox), lambda it: assert_holds(it, "running"))
        assert ask(self.child, "mark") == "child"
        self.running.pause()
        assert_holds(connect(self.running), "running")
        assert_forks(connect(self.paused), lambda it: assert_holds(it, "paused"))

        def has_file_alone(sandbox):
            assert sh(sandbox, "cat file; pgrep -f 'keeper[.]py' || true") == "disk"

        assert_forks(connect(self.disk_only), has_file_alone)
        self.pause_again()

    def check_templates(self):
        for name, script, expected in [
            ("saved:v1", "cat file; pgrep -cf 'keeper[.]py'", "running1"),
            ("built", "cat /tmp/started; pgrep -cx sleep", "started\n1"),
            (self.image, "echo $FROM", "image"),
            ("base", "echo new", "new"),
        ]:

            def check(sandbox, script=script, expected=expected):
                assert sh(sandbox, script) == expected

            assert_forks(sandbox := create(name), check)
            sandbox.kill()

    def check_restore(self):
        assert self.service.restore(self.lost).status_code == 201
        assert_holds(self.lost, "lost")
