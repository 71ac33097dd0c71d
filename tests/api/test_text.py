"""Names, arguments and variables reach the guest as they were given, and bytes come back so."""

import shlex

import httpx
import pytest
from e2b import CommandExitException, FilesystemEventType, PtySize

from harness import PATIENCE, wait_for
from harness.guest import create, sh

NAMES = [
    " two  spaces ",
    'it\'s "quoted"',
    "line\nbreak\r\n",
    "100% a%20b %2F%41%",
    "a+b&c=d?e#f;g",
    "é e\u0301 日本語 🦀",
    "$HOME `id` * back\\slash\\",
    "-rf",
]
ALL = "".join(NAMES)

# A form cannot tell these from its own escapes, but every other way of naming a file can.
UNFIT_FOR_FORMS = ["%22 %0A %0D", "tab\tbell\a"]


def on_disk(sandbox, folder):
    """Each file's name and content, as the guest's own tools see them."""
    script = 'for f in *; do printf "%s\\0%s\\0" "$f" "$(<"./$f")"; done'
    words = sandbox.commands.run(script, cwd=folder, timeout=PATIENCE).stdout.split("\0")[:-1]
    return dict(zip(words[::2], words[1::2], strict=True))


def test_file_names_arrive_unchanged_by_every_kind_of_upload(server):
    sandbox = create()
    files = sandbox.files

    def by_signed_url(path, data):
        url = sandbox.upload_url(path, use_signature_expiration=3600)
        answer = httpx.post(url, files={"file": data.encode()}, timeout=PATIENCE)
        return answer.raise_for_status().json()[0]["path"]

    expected = {name: f"<{name}>" for name in NAMES + UNFIT_FOR_FORMS}
    for kind, upload in {
        "form": lambda path, data: files.write(path, data).path,
        "body": lambda path, data: files.write(path, data, use_octet_stream=True).path,
        "signed": by_signed_url,
    }.items():
        folder = f"/tmp/{kind}{ALL}"
        for name, data in expected.items():
            assert upload(f"{folder}/{name}", data) == f"{folder}/{name}"
        assert on_disk(sandbox, folder) == expected

    for name, data in expected.items():
        assert files.read(f"{folder}/{name}") == data
        assert httpx.get(sandbox.download_url(f"{folder}/{name}"), timeout=PATIENCE).text == data

    folder = f"/tmp/several{ALL}"
    entries = [{"path": f"{folder}/{name}", "data": expected[name]} for name in NAMES]
    assert [written.name for written in files.write_files(entries)] == NAMES
    assert on_disk(sandbox, folder) == {name: expected[name] for name in NAMES}


def test_file_names_are_listed_inspected_renamed_watched_and_removed_unchanged(server):
    sandbox, names, folder = create(), NAMES + UNFIT_FOR_FORMS, f"/tmp/{ALL}"
    files = sandbox.files
    assert files.make_dir(folder)
    watcher = files.watch_dir(folder)
    sh(sandbox, shlex.join(["touch", "--", *names]), cwd=folder)
    assert {(entry.name, entry.path) for entry in files.list(folder)} == {
        (name, f"{folder}/{name}") for name in names
    }

    created = []

    def saw_all():
        events = watcher.get_new_events()
        created.extend(event.name for event in events if event.type == FilesystemEventType.CREATE)
        return len(created) >= len(names)

    wait_for("the watcher's events", saw_all)
    assert created == names

    for name in names:
        assert files.get_info(f"{folder}/{name}").name == name
        assert files.rename(f"{folder}/{name}", f"{folder}/{name * 2}").name == name * 2
    assert on_disk(sandbox, folder) == {name * 2: "" for name in names}
    for name in names:
        files.remove(f"{folder}/{name * 2}")
    assert files.list(folder) == []


def test_arguments_variables_directories_and_input_arrive_unchanged(server):
    sandbox = create(envs={"OF_SANDBOX": ALL})
    sandbox.files.make_dir(f"/tmp/{ALL}")
    script = f'printf "%s\\0" {shlex.join(NAMES)} "$OF_SANDBOX" "$OF_COMMAND" "$PWD"; cat'
    options = {"envs": {"OF_COMMAND": ALL}, "cwd": f"/tmp/{ALL}", "stdin": True}
    command = sandbox.commands.run(script, background=True, timeout=0, **options)
    [listed] = sandbox.commands.list()
    assert (listed.args[-1], listed.envs, listed.cwd) == (script, options["envs"], options["cwd"])
    command.send_stdin(ALL)
    command.close_stdin()
    assert command.wait().stdout.split("\0") == [*NAMES, ALL, ALL, f"/tmp/{ALL}", ALL]


def test_bytes_that_are_not_utf8_break_nothing(server):
    sandbox, every_byte = create(), bytes(range(256))
    sandbox.files.write("bytes", every_byte)
    with pytest.raises(CommandExitException) as failed:
        sh(sandbox, r"cat bytes; printf 'cut \303' >&2; exit 3")
    assert failed.value.stdout == every_byte.decode(errors="replace")
    assert (failed.value.stderr, failed.value.exit_code) == ("cut \ufffd", 3)

    terminal, shown = sandbox.pty.create(PtySize(24, 80), timeout=0), []
    sandbox.pty.send_stdin(terminal.pid, b"stty raw; exec cat bytes\n")
    terminal.wait(on_pty=shown.append)
    assert b"".join(shown).endswith(every_byte)

    sh(sandbox, r"mkdir odd; touch odd/$'a\377' odd/b")
    assert [entry.name for entry in sandbox.files.list("odd")] == ["a\ufffd", "b"]
    sandbox.files.remove("odd")
    assert not sandbox.files.exists("odd")


def test_a_given_path_outlasts_the_login_profile(server):
    ours, usual = f"/opt/{NAMES[1]} $x", "/usr/bin:/bin"
    sandbox = create(envs={"PATH": f"{ours}:{usual}"})
    for user in ["user", "root"]:
        assert sh(sandbox, "printenv PATH", user=user) == f"{ours}:{usual}"
    assert sh(sandbox, "printenv PATH", envs={"PATH": usual}) == usual
    assert "AENV" not in sh(sandbox, "env")

    terminal, shown = sandbox.pty.create(PtySize(24, 80), timeout=0), []
    sandbox.pty.send_stdin(terminal.pid, b"exec printenv PATH\n")
    terminal.wait(on_pty=shown.append)
    assert f"{ours}:{usual}\r\n".encode() in b"".join(shown)

    sandbox.files.write("/etc/profile.d/tool.sh", 'PATH="/tool:$PATH"', user="root")
    assert sh(sandbox, "printenv PATH") == f"/tool:{ours}:{usual}"
