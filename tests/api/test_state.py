"""Going back to a snapshot, and seeing what comes of what and what differs."""

import json

from harness import MIB, wait_for
from harness.cli import Aenv
from harness.guest import ask, connect, create, fork, sh, start_keeper
from harness.server import assert_refused


def roll_back(server, sandbox, snapshot):
    path = f"/sandboxes/{sandbox.sandbox_id}/rollback"
    return server.api.post(path, json={"snapshotID": snapshot})


def test_a_rollback_changes_the_state_and_nothing_else_running_or_paused(server):
    sandbox = create(metadata={"kept": "yes"}, network={"allow_public_traffic": False})
    start_keeper(sandbox)
    for step in ["one", "two", "three"]:
        ask(sandbox, f"(step := '{step}')")
        sandbox.files.write(step, "")
        sandbox.create_snapshot(name=step)
    before = server.detail(sandbox)

    assert roll_back(server, sandbox, "one").status_code == 204
    assert (ask(sandbox, "step"), sh(sandbox, "ls")) == ("one", "one")
    assert sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
    assert server.detail(sandbox) == before

    sandbox.pause()
    assert roll_back(server, sandbox, "two:default").status_code == 204
    assert server.state_of(sandbox) == "paused"
    assert (ask(connect(sandbox), "step"), sh(sandbox, "ls -m")) == ("two", "one, two")

    log = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    started = [it["fields"]["command"] for it in log if it["message"] == "started"]
    assert (len(started), started[-1]) == (9, "ls -m"), "each command once"


def test_a_rollback_that_fails_leaves_the_sandbox_as_it_was(server):
    sandbox = create()
    start_keeper(sandbox)
    sandbox.create_snapshot(name="damaged")
    ask(sandbox, "(step := 'later')")
    files = json.loads((server.home / "repository/names/damaged/default.json").read_text())["files"]
    (state,) = (blob for name, blob in files.items() if name.endswith(".state"))
    wait_for("the snapshot to leave the store", lambda: not server.staged())
    (server.home / "repository/blobs" / state["sha256"]).write_bytes(bytes(2 * state["size"]))
    before = server.detail(sandbox), server.vmms()

    assert_refused(roll_back(server, sandbox, "nothing"), 404, "nothing")
    assert_refused(roll_back(server, sandbox, "damaged"), 500, ".state is damaged")
    assert ((server.detail(sandbox), server.vmms()), ask(sandbox, "step")) == (before, "later")


def test_the_tree_has_snapshots_forks_and_sandboxes_with_their_own_sizes(server, tmp_path):
    aenv, parent = Aenv(server, tmp_path), create()
    sh(parent, "head -c 20M /dev/urandom | dd of=data bs=1M iflag=fullblock oflag=direct")
    parent.create_snapshot(name="prepared")
    first, second = fork(parent, 2)
    first.pause()
    other = create()
    aenv.run("rollback", other.sandbox_id[:8], "prepared")

    family = {(it.get("names") or [it["id"]])[0]: it for it in aenv.json("tree")}
    prepared, (branch,) = (
        family["prepared:default"],
        [it for it in family.values() if it["kind"] == "fork"],
    )
    assert prepared["ownBytes"] > 20 * MIB > family[second.sandbox_id]["ownBytes"]
    assert family[other.sandbox_id]["parent"] == branch["parent"] == prepared["id"]
    assert {family[it.sandbox_id]["parent"] for it in [parent, first, second]} == {branch["id"]}

    heading, base, *rows = aenv.lines("tree")
    assert (heading.split()[0], base.split(":")[0]) == ("NAME", "base")
    drawn = [row[: heading.index("KIND")].rstrip() for row in rows]
    assert drawn == [
        "└─ prepared:default",
        "   ├─ ·",
        f"   │  ├─ {parent.sandbox_id}",
        f"   │  ├─ {first.sandbox_id}",
        f"   │  └─ {second.sandbox_id}",
        f"   └─ {other.sandbox_id}",
    ]


def test_a_diff_lists_what_differs_also_if_it_is_still_in_memory(server, tmp_path):
    aenv, sandbox = Aenv(server, tmp_path), create()
    sh(
        sandbox,
        "mkdir w w/gone; cd w; for f in same touched edited mode forged gone/f; do echo old > $f; done; ln -s same link",
    )
    sandbox.create_snapshot(name="before")
    script = """
        cd w; touch touched; echo new > edited; chmod +x mode; rm -r gone; ln -sfn edited link
        cp -p forged /tmp/was; echo new > forged; touch -r /tmp/was forged
        mkdir made; echo > "made/$NAME"
    """
    sh(sandbox, script, envs={"NAME": "a b\né"})
    expected = ["M edited", "D gone/", "D gone/f", "M link", "A made/", r"A made/a b\né", "M mode"]
    expected = [line.replace(" ", " /home/user/w/", 1) for line in expected]

    def listed(*arguments):
        return [line for line in aenv.lines("diff", *arguments) if "/w/" in line]

    assert listed("before", sandbox.sandbox_id[:8]) == expected
    sh(sandbox, "echo > w/last")
    sandbox.pause()
    thorough = listed("before", sandbox.sandbox_id, "/home/user/w", "--read-all")
    assert set(thorough) - set(expected) == {"M /home/user/w/forged", "A /home/user/w/last"}
    assert aenv.json("diff", "before", "before") == {"changes": [], "truncated": False}
    assert "no sandbox or snapshot" in aenv.complaint("diff", "before", "nothing")
    assert "neither side" in aenv.complaint("diff", "before", "base", "/nowhere")


def test_a_hostile_filesystem_harms_only_its_own_diff(server):
    def diff(sandbox):
        return server.api.get("/diff", params={"from": "base", "to": sandbox.sandbox_id})

    sandbox = create()
    sh(
        sandbox,
        "echo > zebra; name=$(printf %0250d 0); for i in {1..20}; do mkdir $name; cd $name; done",
    )
    partial = diff(sandbox).json()
    assert (partial["truncated"], partial["changes"][-1]["path"] >= "/home/user/zebra") == (
        True,
        True,
    )

    # A superblock with no checksum and billions of block groups, behind the back of its kernel.
    script = """if 1:
        import mmap, os, struct
        disk, page = os.open("/dev/vda", os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, 4096)
        os.preadv(disk, [page], 0)
        (features,) = struct.unpack_from("<I", page, 1024 + 100)
        for offset, value in [(4, 0xFFFFFFFF), (32, 1), (100, features & ~0x400)]:
            struct.pack_into("<I", page, 1024 + offset, value)
        os.pwritev(disk, [page], 0)
    """
    sh(sandbox, 'sync; python3 -c "$SCRIPT"', user="root", envs={"SCRIPT": script})
    assert_refused(diff(sandbox), 400, "cannot compare the filesystems")
    assert server.is_healthy()
