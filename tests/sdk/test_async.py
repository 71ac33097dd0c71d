"""The newest Python SDK's async half, which has its own transport, watches and input streams."""

import asyncio
import os

import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    PtySize,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from harness import MIB, PATIENCE


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def shared(runner, sandbox):
    return runner.run(AsyncSandbox.connect(sandbox.sandbox_id))


def test_commands_run_side_by_side_fail_and_time_out(runner, shared):
    async def scenario():
        runs = (shared.commands.run("echo $N $FROM_CREATE", envs={"N": f"{n}"}) for n in range(8))
        outputs = [result.stdout for result in await asyncio.gather(*runs)]
        assert outputs == [f"{n} created\n" for n in range(8)]
        errors = []
        with pytest.raises(CommandExitException, match="code 5"):
            script = "echo $USER $PWD >&2; exit 5"
            await shared.commands.run(script, user="root", cwd="/tmp", on_stderr=errors.append)
        assert "".join(errors) == "root /tmp\n"
        with pytest.raises(TimeoutException):
            await shared.commands.run("exec sleep infinity", timeout=1)

    runner.run(scenario())


def test_an_open_input_stream_gets_an_answer_to_each_line(runner, shared):
    async def scenario():
        first = await shared.commands.run("cat", background=True, stdin=True, timeout=PATIENCE)
        await first.disconnect()
        heard = asyncio.Queue()
        cat = await shared.commands.connect(first.pid, timeout=PATIENCE, on_stdout=heard.put)
        async with shared.commands.stream_input(cat.pid, timeout=PATIENCE) as stdin:
            for line in ["one\n", "two\n"]:
                await stdin.send(line)
                assert await heard.get() == line
        assert cat.pid in [process.pid for process in await shared.commands.list()]
        await cat.close_stdin()
        assert (await cat.wait()).stdout == "one\ntwo\n"
        assert not await cat.kill()

    runner.run(scenario())


def test_a_terminal_is_typed_into_and_resized(runner, shared):
    async def scenario():
        shown, prompted = [], asyncio.Event()

        def show(data):
            shown.append(data)
            if b"$ " in b"".join(shown):
                prompted.set()

        terminal = await shared.pty.create(PtySize(24, 80), on_data=show, timeout=PATIENCE)
        # Until then, readline can undo a resize.
        await prompted.wait()
        await shared.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
        await shared.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        assert (await terminal.wait()).exit_code == 0
        assert b"50 132" in b"".join(shown)

    runner.run(scenario())


def test_files_are_streamed_both_ways_and_managed(runner, shared, folder):
    files, data = shared.files, os.urandom(MIB)

    async def twice():
        yield data
        yield data

    async def scenario():
        await files.write(f"{folder}/a b", twice(), gzip=True, metadata={"kind": "random"})
        await files.write_files([{"path": f"{folder}/{name}", "data": name} for name in "yz"])
        await files.rename(f"{folder}/a b", f"{folder}/ż")
        await files.remove(f"{folder}/y")
        entries = [(entry.name, entry.size) for entry in await files.list(folder)]
        assert entries == [("z", 1), ("ż", 2 * MIB)]
        assert (await files.get_info(f"{folder}/ż")).metadata == {"kind": "random"}
        stream = await files.read(f"{folder}/ż", format="stream")
        assert b"".join([chunk async for chunk in stream]) == data * 2
        with pytest.raises(FileNotFoundException):
            await files.read(f"{folder}/y")

    runner.run(scenario())


def test_a_watch_pushes_events_as_they_happen(runner, shared, folder):
    async def scenario():
        events = asyncio.Queue()
        watch = await shared.files.watch_dir(folder, events.put, timeout=PATIENCE)
        await shared.commands.run("mkdir new", cwd=folder)
        created = await events.get()
        await shared.files.remove(f"{folder}/new")
        seen = [(event.type, event.name) for event in [created, await events.get()]]
        assert seen == [(FilesystemEventType.CREATE, "new"), (FilesystemEventType.REMOVE, "new")]
        await watch.stop()

    runner.run(scenario())


def test_a_sandbox_is_created_paused_forked_snapshotted_and_killed(runner, shared):
    async def scenario():
        async with await AsyncSandbox.create(timeout=3600, metadata={"half": "async"}) as parent:
            await parent.files.write("/dev/shm/trace", "memory")
            assert await parent.pause()
            pages = AsyncSandbox.list(SandboxQuery(metadata={"half": "async"}))
            assert [info.state for info in await pages.next_items()] == [SandboxState.PAUSED]
            await parent.connect(timeout=3600)
            (child,) = await parent.fork()
            assert await child.files.read("/dev/shm/trace") == "memory"
            snapshot = await child.create_snapshot()
            assert await child.list_snapshots().next_items() == [snapshot]
            assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
            assert await child.kill()
        assert not await parent.is_running()
        with pytest.raises(SandboxNotFoundException):
            await parent.set_timeout(60)
        while not (samples := await shared.get_metrics()):
            await asyncio.sleep(0.2)
        assert samples[-1].mem_total > samples[-1].mem_used > 0

    runner.run(scenario())
