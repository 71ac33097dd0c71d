"""A volume is captured at the same instant as the memory."""

from harness import wait_for
from harness.guest import connect, create, each, fork, sh, start
from harness.volumes import create_with, mounts_in, new_volume

# Each transaction keeps the sum of the balances at 0. Once told its name, it adds that and stops.
# A child, whose clock has jumped, goes on more slowly, so that 16 of them leave the host some CPU.
BANK = """
import os, random, sqlite3, time
db = sqlite3.connect("/data/bank.db")
db.execute("pragma cache_size = 8")
db.execute("create table entries (account, amount, padding)")
db.execute("create index by_account on entries (account)")
db.execute("create table names (name)")
booted = time.time() - time.monotonic()
while not os.path.exists("name"):
    with db:
        for amount in (random.randrange(1000) for _ in range(20)):
            for sign in [1, -1]:
                row = (random.random(), sign * amount, os.urandom(500))
                db.execute("insert into entries values (?, ?, ?)", row)
    open("going", "w").close()
    if time.time() - time.monotonic() > booted + 0.5:
        time.sleep(3)
with db:
    db.execute("insert into names values (?)", [open("name").read()])
"""
AUDIT = """
import sqlite3
db = sqlite3.connect("/data/bank.db")
for query in ["pragma integrity_check", "select sum(amount) from entries", "select * from names"]:
    print(*(value for (value,) in db.execute(query)))
"""


def audit(sandbox):
    """Reads the database from the disk, and not from the guest's cache."""
    sandbox.files.write("/tmp/audit.py", AUDIT)
    script = "sync; echo 3 >/proc/sys/vm/drop_caches; python3 -S /tmp/audit.py"
    return sh(sandbox, script, user="root").split()


def test_a_database_that_is_forked_under_heavy_writing_is_whole_in_each_child(server):
    volume = new_volume(server, "bank")
    parent = create(volume_mounts={"/data": volume})
    parent.files.write("bank.py", BANK)
    start(parent, "python3 -S bank.py >log 2>&1; touch done").disconnect()
    wait_for("it to write", lambda: parent.files.exists("going"))

    def finish(sandbox):
        sh(sandbox, f"printf {sandbox.sandbox_id} >next; mv next name")
        assert sh(sandbox, "until [ -e done ]; do sleep 1; done; cat log") == ""
        assert audit(sandbox) == ["ok", "0", sandbox.sandbox_id]

    children = fork(parent, 16)
    assert mounts_in(server.detail(children[0])) == {"/data": "copy"}
    each(finish, children)
    each(lambda child: child.kill(), children)
    parent.pause()
    finish(connect(parent))
    parent.kill()
    assert audit(create_with(server, ("bank", "/data", True))) == ["ok", "0", parent.sandbox_id]
