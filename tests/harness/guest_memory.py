"""A frozen guest's memory as its VMM has it, beside that of the snapshot that was made of it."""

import json
import os
import socket
from pathlib import Path

from harness import MIB

PAGE = 4096
FILE_BACKED, PRESENT = 1 << 61, 1 << 63


def record_of(server, sandbox):
    """The sandbox's record, and the manifest of its head."""
    rows = json.loads((server.home / "records" / sandbox.sandbox_id).read_text())
    (head,) = (it for it in rows["snapshots"] if it["id"] == rows["record"]["head"])
    return rows["record"], head


def vmm_of(server, sandbox):
    slot = record_of(server, sandbox)[0]["placement"]["slot"]
    (pid,) = (pid for pid, folder in server.vmms().items() if folder.name == slot)
    return pid


def mapped_files(vmm):
    """For each memory file that the VMM maps, the address at which that file would begin."""
    found = {}
    for line in Path(f"/proc/{vmm}/maps").read_text().splitlines():
        addresses, _, offset, _, inode, *name = line.split(maxsplit=5)
        if name and ("/exports/" in name[0] or name[0].startswith("/memory")):
            found[inode] = int(addresses.split("-")[0], 16) - int(offset, 16)
    return found


def stored_memory(server, head):
    """Has the storage process export the snapshot's memory as a single file, and gives its path."""
    image = {"size": head["machine"]["memory_mib"] * MIB, "layers": head["memory"]}
    request = {"op": "export_memory", "name": head["id"], "image": image}
    folder = os.open(server.home / "run", os.O_PATH)
    with socket.socket(socket.AF_UNIX) as storage:
        storage.connect(f"/proc/self/fd/{folder}/storaged.sock")
        os.close(folder)
        storage.sendall(json.dumps({"version": 1, "request": request}).encode() + b"\n")
        return Path(json.loads(storage.makefile().readline())["Ok"])


def differing_pages(server, sandbox, vmm):
    """Gives those that the VMM has written, and the others, as it has them, by their offsets."""
    (start,) = set(mapped_files(vmm).values())
    written, others = {}, {}
    with (
        stored_memory(server, record_of(server, sandbox)[1]).open("rb") as stored,
        Path(f"/proc/{vmm}/mem").open("rb") as live,
        Path(f"/proc/{vmm}/pagemap").open("rb") as pagemap,
    ):
        while expected := stored.read(MIB):
            at = stored.tell() - MIB
            # Reading a page maps it, so its state is taken first.
            states = os.pread(pagemap.fileno(), MIB // PAGE * 8, (start + at) // PAGE * 8)
            found = os.pread(live.fileno(), MIB, start + at)
            for index in range(0, MIB if found != expected else 0, PAGE):
                if found[index : index + PAGE] != expected[index : index + PAGE]:
                    state = memoryview(states).cast("Q")[index // PAGE]
                    is_written = state & (PRESENT | FILE_BACKED) == PRESENT
                    (written if is_written else others)[at + index] = found[index : index + PAGE]
    return written, others
