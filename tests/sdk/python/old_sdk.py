"""Python SDK 2.14.0, which uses the routes without `/v2` and an RPC client that rejects new fields."""

import asyncio
import io
import os
import time
import unittest
from importlib.metadata import version
from urllib.request import urlopen

from e2b import (
    AsyncSandbox,
    CommandExitException,
    FilesystemEventType,
    FileType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)


def eventually(condition):
    """The parent process ends a wait that never does."""
    while not (value := condition()):
        time.sleep(0.1)
    return value


class OldSdk(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        assert version("e2b") == "2.14.0"
        cls.sandbox = Sandbox.create(timeout=3600, envs={"WORD": "created"})
        cls.commands, cls.files = cls.sandbox.commands, cls.sandbox.files

    def test_commands_take_a_user_a_folder_and_variables(self):
        script = "echo $USER $PWD $WORD $MORE"
        assert self.commands.run(script).stdout == "user /home/user created\n"
        result = self.commands.run(script, user="root", cwd="/tmp", envs={"MORE": "ż"})
        assert result.stdout == "root /tmp created ż\n"

    def test_commands_fail_and_time_out(self):
        with self.assertRaises(CommandExitException) as failure:
            self.commands.run("echo why >&2; exit 7")
        assert (failure.exception.exit_code, failure.exception.stderr) == (7, "why\n")
        with self.assertRaises(TimeoutException):
            self.commands.run("exec sleep infinity", timeout=1)

    def test_background_commands_are_listed_rejoined_fed_and_killed(self):
        first = self.commands.run("head -n 1", background=True, stdin=True, timeout=0)
        first.disconnect()
        assert first.pid in [process.pid for process in self.commands.list()]
        second = self.commands.connect(first.pid)
        self.commands.send_stdin(first.pid, "line\n")
        assert second.wait().stdout == "line\n"
        assert not second.kill()
        assert self.commands.run("exec sleep infinity", background=True, timeout=0).kill()

    def test_a_terminal_is_typed_into_and_resized(self):
        pty, shown = self.sandbox.pty, []
        terminal = pty.create(PtySize(rows=24, cols=80), timeout=0)
        # Until its prompt, readline can undo a resize.
        events = iter(terminal)
        while b"$ " not in b"".join(shown):
            shown.append(next(events)[2])
        pty.resize(terminal.pid, PtySize(rows=50, cols=132))
        pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.append)
        assert b"50 132" in b"".join(shown)

    def test_files_are_written_read_moved_and_removed(self):
        data = os.urandom(1 << 20)
        self.files.write("tree/a b+ż", io.BytesIO(data))
        self.files.write_files([{"path": f"tree/{name}", "data": name} for name in "yz"])
        assert self.files.rename("tree/a b+ż", "tree/moved").path == "/home/user/tree/moved"
        self.files.remove("tree/y")
        assert [entry.name for entry in self.files.list("tree")] == ["moved", "z"]
        assert b"".join(self.files.read("tree/moved", format="stream")) == data
        with urlopen(self.sandbox.download_url("tree/z")) as answer:
            assert answer.read() == b"z"
        assert not self.files.exists("tree/y")
        with self.assertRaises(NotFoundException):
            self.files.read("tree/y")

    def test_entries_with_newer_fields_are_understood(self):
        self.commands.run(
            "mkdir new; cd new; echo > file; ln -s file link; "
            "python3 -Sc \"import os; os.setxattr('file', 'user.e2b.key', b'value')\""
        )
        entries = [(entry.type, entry.symlink_target) for entry in self.files.list("new")]
        assert entries == [(FileType.FILE, None), (FileType.FILE, "/home/user/new/file")]
        assert self.files.get_info("new/link").name == "link"

    def test_a_watch_is_polled(self):
        assert self.files.make_dir("watched")
        watch = self.files.watch_dir("watched", recursive=True)
        self.files.make_dir("watched/new")
        event = eventually(watch.get_new_events)[0]
        assert (event.type, event.name) == (FilesystemEventType.CREATE, "new")
        watch.stop()

    def test_git_makes_a_repository(self):
        self.sandbox.git.init("/home/user/repository", initial_branch="trunk")
        self.files.write("repository/README", "first")
        status = self.sandbox.git.status("/home/user/repository")
        assert [file.name for file in status.file_status] == ["README"]

    def test_metrics_are_sampled(self):
        sample = eventually(self.sandbox.get_metrics)[-1]
        assert 0 < sample.mem_used < sample.mem_total

    def test_the_async_half_runs_commands_and_streams_a_watch(self):
        async def scenario():
            sandbox, events = await AsyncSandbox.connect(self.sandbox.sandbox_id), asyncio.Queue()
            await sandbox.files.make_dir("streamed")
            watch = await sandbox.files.watch_dir("streamed", events.put, timeout=0)
            assert (await sandbox.commands.run("echo hi | tee streamed/new")).stdout == "hi\n"
            assert (await events.get()).name == "new"
            await watch.stop()

        asyncio.run(scenario())

    def test_a_sandbox_is_paused_listed_resumed_snapshotted_and_times_out(self):
        sandbox = Sandbox.create(timeout=3600, metadata={"a b": "c&d"})
        sandbox.files.write("/dev/shm/trace", "memory")
        sandbox.beta_pause()
        (info,) = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"})).next_items()
        assert (info.sandbox_id, info.state) == (sandbox.sandbox_id, SandboxState.PAUSED)
        assert sandbox.connect().get_info().state == SandboxState.RUNNING

        snapshot = sandbox.create_snapshot()
        assert sandbox.list_snapshots().next_items() == [snapshot]
        # After a connect by id, this version names the sandbox to the proxy by its token alone.
        copy = Sandbox.connect(Sandbox.create(snapshot.snapshot_id).sandbox_id)
        assert copy.files.read("/dev/shm/trace") == "memory"
        assert (copy.kill(), copy.kill(), copy.is_running()) == (True, False, False)
        assert Sandbox.delete_snapshot(snapshot.snapshot_id)

        # This version always sends `autoPause: false`.
        sandbox.set_timeout(1)
        eventually(lambda: not Sandbox.list(SandboxQuery(metadata={"a b": "c&d"})).next_items())
        with self.assertRaises(NotFoundException):
            sandbox.get_info()


if __name__ == "__main__":
    unittest.main()
