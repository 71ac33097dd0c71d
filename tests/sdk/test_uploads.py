"""An upload leaves a file with its old content or with one whole new one."""

import gzip
import http.client
import os
import socket
from contextlib import closing
from urllib.parse import quote

import pytest
from e2b import SandboxException

from harness import MIB, PATIENCE
from harness.guest import each, sh

OLD = b"old content\n" * 750
# The guest's agent holds a small upload in memory, and a large one on the disk.
SIZES = [2000, 3 * MIB]


@pytest.fixture
def path(sandbox, folder):
    sandbox.files.write(f"{folder}/file", OLD)
    return f"{folder}/file"


def read(sandbox, path):
    return bytes(sandbox.files.read(path, format="bytes", request_timeout=PATIENCE))


def upload(server, sandbox, path, body, length=None, **headers):
    """Gives the status, if there is one. With a `length`, the body stops short of that."""
    headers |= sandbox.connection_config.sandbox_headers
    headers |= {"Content-Type": "application/octet-stream", "Content-Length": length or len(body)}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)) as client:
        client.request("POST", f"/files?username=user&path={quote(path)}", body, headers)
        if length:
            client.sock.shutdown(socket.SHUT_WR)
        try:
            return client.getresponse().status
        except ConnectionError:
            return None


@pytest.mark.parametrize("size", SIZES)
def test_one_that_is_cut_off_or_does_not_decode_changes_nothing(
    running_server, sandbox, folder, path, size
):
    server, new = running_server[0], os.urandom(size)
    for target in [path, f"{folder}/new"]:
        assert upload(server, sandbox, target, new, length=size + 1) != 200
        encoding = {"Content-Encoding": "gzip"}
        assert upload(server, sandbox, target, gzip.compress(new)[:-100], **encoding) == 400
    assert read(sandbox, path) == OLD
    assert sh(sandbox, f"ls -A {folder}") == "file"


@pytest.mark.parametrize("size", [900_000, 3 * MIB])
def test_one_that_fills_the_disk_changes_nothing(sandbox, folder, size):
    sh(sandbox, f"mount -t tmpfs -o size=512k,mode=777 small {folder}", user="root")
    sandbox.files.write(f"{folder}/file", OLD)
    for name in ["file", "new"]:
        with pytest.raises(SandboxException, match="space"):
            sandbox.files.write(f"{folder}/{name}", bytes(size))
    assert read(sandbox, f"{folder}/file") == OLD
    assert sh(sandbox, f"ls -A {folder}") == "file"


def test_of_several_at_once_one_is_left_whole(sandbox, path):
    contents = [bytes([number]) * (MIB // 2 * number) for number in range(1, 7)]
    for _ in range(3):
        each(lambda it: sandbox.files.write(path, it, request_timeout=PATIENCE), contents)
        assert contents.count(read(sandbox, path)) == 1


@pytest.mark.parametrize("size", SIZES)
def test_the_file_keeps_its_mode_and_its_links(sandbox, folder, path, size):
    sh(sandbox, "chmod 750 file; ln file hard; ln -s file soft", cwd=folder)
    sandbox.files.write(f"{folder}/soft", new := os.urandom(size))
    assert read(sandbox, f"{folder}/hard") == new
    facts = sh(sandbox, "stat -c '%a %U %h %F' file soft", cwd=folder).splitlines()
    assert facts == ["750 user 2 regular file", "777 user 1 symbolic link"]

    sandbox.files.write(f"{folder}/new", new)
    assert sh(sandbox, "stat -c '%a %U' new", cwd=folder) == "644 user"
