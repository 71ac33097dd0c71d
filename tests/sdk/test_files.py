"""Files, watches, signed URLs and git, through the newest Python SDK."""

import io
import os
from datetime import UTC, datetime

import httpx
import pytest
from e2b import FileNotFoundException, FilesystemEventType, FileType, InvalidArgumentException

from harness import MIB, PATIENCE, wait_for
from harness.guest import sh

NAMES = ["two words", 'it\'s "quoted"', "new\nline", "100%25 + more", "żółć 🦀", "a&b=c?d#e"]


@pytest.fixture
def files(sandbox):
    return sandbox.files


def test_a_write_makes_parents_and_replaces_what_was_there(files, folder):
    path = f"{folder}/new/note.txt"
    written = files.write(path, "a long first version")
    assert (written.name, written.path, written.type) == ("note.txt", path, FileType.FILE)
    files.write(path, "short é")
    assert files.read(path) == "short é"
    assert files.read(path.removeprefix("/home/user/")) == "short é"
    files.write(path, "")
    assert files.read(path) == ""


@pytest.mark.parametrize("options", [{}, {"gzip": True}, {"use_octet_stream": True}], ids=str)
def test_bytes_and_streams_arrive_unchanged(files, folder, options):
    data = os.urandom(MIB) + bytes(MIB)
    files.write(f"{folder}/bytes", data, **options)
    files.write(f"{folder}/stream", io.BytesIO(data), **options)
    assert files.read(f"{folder}/stream", format="bytes", gzip="gzip" in options) == data
    assert b"".join(files.read(f"{folder}/bytes", format="stream")) == data


@pytest.mark.parametrize("together", [False, True], ids=["one by one", "together"])
def test_awkward_names_arrive_unchanged(files, folder, together):
    entries = [{"path": f"{folder}/{name}", "data": name} for name in NAMES]
    written = files.write_files(entries) if together else [files.write(**one) for one in entries]
    assert [entry.name for entry in written] == NAMES
    assert [entry.name for entry in files.list(folder)] == sorted(NAMES)
    assert [files.read(entry["path"]) for entry in entries] == NAMES


def test_an_entry_tells_its_owner_mode_time_and_link(sandbox, files, folder):
    files.write(f"{folder}/file", "12345", user="root")
    sh(
        sandbox,
        "chmod 640 file; touch -d @1700000000 file; ln -s file link",
        cwd=folder,
        user="root",
    )
    info = files.get_info(f"{folder}/file")
    assert (info.type, info.size, info.owner, info.group) == (FileType.FILE, 5, "root", "root")
    assert (info.mode, info.permissions) == (0o640, "-rw-r-----")
    assert info.modified_time == datetime.fromtimestamp(1_700_000_000, UTC)
    link = files.get_info(f"{folder}/link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, f"{folder}/file")
    assert (files.get_info(folder).type, files.get_info(folder).owner) == (FileType.DIR, "user")


def test_folders_are_made_listed_moved_and_removed(files, folder):
    def listing(depth):
        return [entry.path.removeprefix(f"{folder}/") for entry in files.list(folder, depth)]

    assert files.make_dir(f"{folder}/a/b")
    assert not files.make_dir(f"{folder}/a/b")
    files.write(f"{folder}/a/b/file", "moved")
    assert (listing(1), listing(3)) == (["a"], ["a", "a/b", "a/b/file"])
    assert files.rename(f"{folder}/a/b", f"{folder}/c/d").path == f"{folder}/c/d"
    assert files.read(f"{folder}/c/d/file") == "moved"
    files.remove(f"{folder}/c")
    assert (files.exists(f"{folder}/a"), files.exists(f"{folder}/c")) == (True, False)


def test_a_wrong_path_is_an_error_of_its_kind(files, folder):
    for call in [files.read, files.get_info, files.list, files.watch_dir]:
        with pytest.raises(FileNotFoundException, match="missing"):
            call(f"{folder}/missing")
    with pytest.raises(FileNotFoundException, match="missing"):
        files.rename(f"{folder}/missing", f"{folder}/other")
    with pytest.raises(InvalidArgumentException, match="directory"):
        files.read(folder)


def test_metadata_follows_its_file_until_the_next_write(files, folder):
    metadata = {"origin": "a test", "step": "1"}
    assert files.write(f"{folder}/a", "data", metadata=metadata).metadata == metadata
    files.rename(f"{folder}/a", f"{folder}/b")
    assert [entry.metadata for entry in files.list(folder)] == [metadata]
    files.write(f"{folder}/b", "data", metadata={"step": "2"})
    assert files.get_info(f"{folder}/b").metadata == {"step": "2"}


def test_a_watch_reports_each_change_in_order(sandbox, files, folder):
    files.make_dir(f"{folder}/deep")
    watch, events = files.watch_dir(folder, recursive=True, include_entry=True), []

    def has_seen(name):
        events.extend(watch.get_new_events())
        return events and events[-1].name == name

    sh(sandbox, "cd deep; echo > a; chmod 600 a; mv a b; rm b; mkdir ../last", cwd=folder)
    wait_for("the last event", lambda: has_seen("last"))
    watch.stop()
    kind = FilesystemEventType
    assert list(dict.fromkeys((event.type, event.name) for event in events)) == [
        (kind.CREATE, "deep/a"),
        (kind.WRITE, "deep/a"),
        (kind.CHMOD, "deep/a"),
        (kind.RENAME, "deep/a"),
        (kind.CREATE, "deep/b"),
        (kind.REMOVE, "deep/b"),
        (kind.CREATE, "last"),
    ]
    assert events[-1].entry.type == FileType.DIR


def test_a_watch_follows_a_folder_through_its_renames(sandbox, files, folder):
    files.make_dir(f"{folder}/0")
    watch, names = files.watch_dir(folder, recursive=True), set()

    def has_seen_the_end():
        names.update(event.name for event in watch.get_new_events())
        return "end" in names

    script = """
import os
for n in range(1, 51):
    os.rename(str(n - 1), str(n))
    open(f"{n}/file-{n}", "w").close()
os.mkdir("end")
"""
    sh(sandbox, 'python3 -Sc "$SCRIPT"', cwd=folder, envs={"SCRIPT": script})
    wait_for("the last event", has_seen_the_end)
    watch.stop()
    assert {f"{n}/file-{n}" for n in range(1, 51)} <= names


def test_a_signed_url_allows_one_operation_on_one_file_for_a_time(sandbox, files, folder):
    path = f"{folder}/a b+ż"
    upload = sandbox.upload_url(path, user="root", use_signature_expiration=3600)
    with httpx.Client(timeout=PATIENCE) as anyone:
        anyone.post(upload, files={"file": b"signed"}).raise_for_status()
        assert files.get_info(path).owner == "root"
        assert anyone.get(sandbox.download_url(path)).content == b"signed"
        assert anyone.get(upload).status_code == 401
        other = httpx.URL(sandbox.download_url(path)).copy_set_param("path", "/etc/passwd")
        assert anyone.get(other).status_code == 401
        late = anyone.get(sandbox.download_url(path, use_signature_expiration=-3600))
        assert (late.status_code, late.json()["message"]) == (401, "signature is already expired")


def test_a_commit_is_pushed_and_cloned_with_git(sandbox, files, folder):
    git, remote, work = sandbox.git, f"{folder}/remote.git", f"{folder}/my work"
    git.init(remote, bare=True, initial_branch="main")
    git.init(work, initial_branch="main")
    files.write(f"{work}/README", "first")
    git.add(work)
    assert [(file.name, file.staged) for file in git.status(work).file_status] == [("README", True)]
    git.commit(work, "It's a start", author_name="Ada", author_email="ada@aenv.test")
    git.remote_add(work, "origin", remote)
    git.push(work, remote="origin", branch="main")
    git.clone(remote, f"{folder}/copy")
    assert files.read(f"{folder}/copy/README") == "first"
    assert git.branches(f"{folder}/copy").current_branch == "main"
