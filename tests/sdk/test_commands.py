"""Commands and terminals, through the newest Python SDK."""

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)

from harness import PATIENCE, wait_for
from harness.guest import sh, start

AWKWARD = "a b 'c' \"d\" $e \\ % + \n żółć 🦀"


def start_with_stdin(sandbox, script):
    return sandbox.commands.run(script, background=True, stdin=True, timeout=PATIENCE)


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def read_until(events, wanted):
    """All that a terminal shows up to `wanted`."""
    shown = b""
    while wanted not in shown:
        shown += next(events)[2]
    return shown


def test_output_comes_by_stream_to_the_callbacks_and_the_result(sandbox):
    out, err = [], []
    result = sandbox.commands.run(
        "echo one; echo two >&2; echo three", on_stdout=out.append, on_stderr=err.append
    )
    assert (result.stdout, result.stderr, result.exit_code) == ("one\nthree\n", "two\n", 0)
    assert ("".join(out), "".join(err)) == (result.stdout, result.stderr)


def test_a_failure_carries_its_status_and_output(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "echo so far; echo why >&2; exit 7")
    result = failure.value
    assert (result.exit_code, result.stdout, result.stderr) == (7, "so far\n", "why\n")


def test_long_output_keeps_its_characters_and_other_bytes_are_replaced(sandbox):
    assert sh(sandbox, "yes 🦀é | head -n 50000") == "\n".join(["🦀é"] * 50000)
    assert sh(sandbox, r"printf 'a\377b'") == "a\ufffdb"


def test_a_commands_variables_go_over_the_sandboxs_for_that_command_alone(sandbox):
    script = 'printf "%s|" "$FROM_CREATE" "$REPLACED" "$E2B_SANDBOX_ID"'
    assert sh(sandbox, script, envs={"REPLACED": AWKWARD}) == (
        f"created|{AWKWARD}|{sandbox.sandbox_id}|"
    )
    assert sh(sandbox, "echo $REPLACED") == "created"


def test_the_user_and_the_folder_can_be_chosen(sandbox):
    script = "echo $(id -un) $HOME $PWD"
    assert sh(sandbox, script) == "user /home/user /home/user"
    assert sh(sandbox, script, user="root") == "root /root /root"
    assert sh(sandbox, script, cwd="/tmp") == "user /home/user /tmp"
    assert sh(sandbox, "sudo id -un") == "root"
    with pytest.raises(AuthenticationException, match="stranger"):
        sh(sandbox, "true", user="stranger")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sh(sandbox, "true", cwd="/nowhere")


def test_a_background_command_is_listed_until_it_is_killed(sandbox):
    command = start(sandbox, "exec sleep infinity")
    (listed,) = [process for process in sandbox.commands.list() if process.pid == command.pid]
    assert (listed.cmd, listed.args[-1]) == ("/bin/bash", "exec sleep infinity")
    assert command.kill()
    with pytest.raises(CommandExitException) as death:
        command.wait()
    assert death.value.exit_code == -1
    assert command.pid not in pids(sandbox)
    assert not sandbox.commands.kill(command.pid)


def test_a_command_outlives_its_client_and_is_found_again_by_pid(sandbox):
    first = start_with_stdin(sandbox, 'read -r line; echo "got $line"')
    first.disconnect()
    second = sandbox.commands.connect(first.pid, timeout=PATIENCE)
    second.send_stdin("this\n")
    assert second.wait().stdout == "got this\n"
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_stdin_takes_text_bytes_and_streams_until_it_is_closed(sandbox):
    command = start_with_stdin(sandbox, "od -An -tx1")
    command.send_stdin("é")
    command.send_stdin(b"\0\xff")
    sandbox.commands.stream_input(command.pid, [b"a", b"b"])
    command.close_stdin()
    assert command.wait().stdout.split() == ["c3", "a9", "00", "ff", "61", "62"]
    assert sh(sandbox, "wc -c") == "0", "without `stdin`, input is at its end"


def test_a_command_is_killed_at_its_timeout(sandbox):
    script = "exec sleep 999d"
    with pytest.raises(TimeoutException):
        sandbox.commands.run(script, timeout=3)
    wait_for("it to end", lambda: all(script not in it.args for it in sandbox.commands.list()))


def test_a_terminal_has_its_size_and_can_be_resized_and_rejoined(sandbox):
    size, options = PtySize(rows=24, cols=80), {"cwd": "/tmp", "envs": {"WORD": "set"}}
    terminal = sandbox.pty.create(size, user="root", timeout=PATIENCE, **options)
    # It waits in `read`, since readline can undo a resize that comes just before a prompt.
    line = b'echo "$USER $PWD $WORD $TERM $(stty size)" $((6*7)).; read\n'
    sandbox.pty.send_stdin(terminal.pid, line)
    assert b"root /tmp set xterm-256color 24 80 42." in read_until(iter(terminal), b" 42.")
    terminal.disconnect()

    again, shown = sandbox.pty.connect(terminal.pid, timeout=PATIENCE), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.stream_input(terminal.pid, [b"\n", b"stty size; ", b"exit 3\n"])
    with pytest.raises(CommandExitException) as ending:
        again.wait(on_pty=shown.append)
    assert ending.value.exit_code == 3
    assert b"50 132" in b"".join(shown)


def test_ctrl_c_ends_a_terminals_job_and_kill_ends_the_terminal(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    events = iter(terminal)
    # The job itself says that it runs, since a shell can lose a signal that comes before its `exec`.
    sandbox.pty.send_stdin(terminal.pid, b"cat - /dev/tty <<<$((6*7)).\n")
    read_until(events, b"42.")
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    read_until(events, b"$ ")
    sandbox.pty.send_stdin(terminal.pid, b"echo status $? $((6*7)).\n")
    assert b"status 130 42." in read_until(events, b" 42.")
    assert sandbox.pty.kill(terminal.pid)
    wait_for("the terminal to end", lambda: terminal.pid not in pids(sandbox))
    assert not sandbox.pty.kill(terminal.pid)
