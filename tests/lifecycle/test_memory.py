"""Memory is stored by what changed, and held once however many share it."""

import pytest
from e2b import BuildException, Template

from harness import MIB, host, wait_for
from harness.guest import ask, create, each, fork, sh, start_keeper


def test_a_snapshot_after_a_small_change_stores_a_small_layer(server, report):
    sandbox = create()
    start_keeper(sandbox)
    ask(sandbox, "len(ballast := os.urandom(1 << 20) * 64)")
    sandbox.create_snapshot()
    before = server.blobs()

    sandbox.files.write("change", "x" * 1000)
    ask(sandbox, "(change := 1)")
    snapshot = sandbox.create_snapshot()

    stored = sum(size for name, size in server.blobs().items() if name not in before)
    report(f"a snapshot after a small change stored {stored / MIB:.1f} MiB")
    assert sandbox.get_info().memory_mb == 512
    assert 0 < stored < 512 * MIB / 10
    assert ask(create(snapshot.snapshot_id), "change, len(ballast) >> 20") == "(1, 64)"


def test_sixteen_children_hold_their_parents_memory_once(server, report):
    parent = create()
    start_keeper(parent)
    checksum = ask(parent, "zlib.crc32(data := os.urandom(128 << 20))")
    old_vmms, old_files = set(server.vmms()), server.files("store")
    children = fork(parent, 16)
    vmms = set(server.vmms()) - old_vmms
    layers = server.files("store") - old_files
    assert each(lambda child: ask(child, "len(data) >> 20"), children) == ["128"] * 16
    before = host.guest_memory(vmms)

    assert each(lambda child: ask(child, "zlib.crc32(data)"), children) == [checksum] * 16

    after = host.guest_memory(vmms)
    mapped, held = after["Rss"] - before["Rss"], after["Pss"] - before["Pss"]
    wait_for(
        "the layers to leave the cache", lambda: sum(map(host.cached_bytes, layers)) < 16 * MIB
    )
    report(
        f"16 children read {mapped / MIB:.0f} MiB, and the host holds {held / MIB:.0f} MiB for it"
    )
    assert mapped > 8 * 128 * MIB, "else the host evicted it, and this measures nothing"
    assert held < 1.5 * 128 * MIB


def test_a_ublk_device_keeps_no_copy_of_what_passes_through_it(server):
    if server.disk_export != "ublk":
        pytest.skip("a disk on FUSE has no cache")
    sandbox, before = create(), host.meminfo("Buffers")
    sh(sandbox, "dd if=/dev/zero of=file bs=1M count=64 oflag=direct")
    sh(sandbox, "dd if=file of=/dev/null bs=1M iflag=direct")
    assert host.meminfo("Buffers") - before < 32 * MIB


def test_a_child_that_fills_and_frees_its_memory_changes_nothing_for_its_siblings(server, report):
    parent = create()
    start_keeper(parent)
    checksum = ask(parent, "zlib.crc32(data := os.urandom(1 << 20) * 32)")
    snapshot = parent.create_snapshot().snapshot_id
    sibling = create(snapshot)
    others = set(server.vmms())
    greedy = create(snapshot)
    (vmm,) = set(server.vmms()) - others

    # It frees the very pages in which its siblings have their data, then dirties and frees more.
    ask(greedy, "(data := None), len(filler := b'x' * (300 << 20))")
    full = host.private_bytes(vmm)
    ask(greedy, "(filler := None)")
    freed = lambda: full - host.private_bytes(vmm)
    wait_for("the balloon to give memory back", lambda: freed() > 200 * MIB)
    report(f"of 300 MiB that a guest freed, the host had {freed() / MIB:.0f} MiB back")

    for other in [parent, sibling, create(snapshot)]:
        assert ask(other, "zlib.crc32(data)") == checksum
    ask(greedy, "(checksum := zlib.crc32(data := os.urandom(1 << 20) * 32))")
    assert ask(fork(greedy, 1)[0], "checksum == zlib.crc32(data)") == "True"


def test_a_templates_warm_files_stay_cached_when_its_other_files_are_dropped(server):
    write = "mkdir hot; head -c 8M /dev/urandom | tee cold linked >hot/file; ln -s linked link"
    recipe = Template().from_template("base").run_cmd(write)
    with server.configured("[sandboxes]\nreclaim_after_seconds = 1"):
        warm = {"AENV_WARM": "/home/user/hot:link"}
        Template.build(recipe.set_envs(warm), "warm", memory_mb=512)
        sandbox = create("warm")
        cached = lambda: sh(sandbox, "fincore -bno RES hot/file linked cold").split()
        assert cached() == [str(8 * MIB), str(8 * MIB), "0"]
        (vmm,) = server.vmms()
        sh(sandbox, "cat cold >/dev/null; head -c 128M /dev/zero >large; sync")
        full = host.private_bytes(vmm)
        wait_for("its caches to be dropped", lambda: host.private_bytes(vmm) < full - 64 * MIB)
        assert cached() == [str(8 * MIB), str(8 * MIB), "0"]


def test_a_missing_warm_path_fails_only_the_build_that_names_it(server):
    def build(name, recipe):
        log = []
        Template.build(recipe, name, memory_mb=512, on_build_logs=lambda it: log.append(it.message))
        return "\n".join(log)

    with pytest.raises(BuildException, match='AENV_WARM names "/etc/\\*", which does not exist'):
        build("glob", Template().from_template("base").set_envs({"AENV_WARM": "/etc/*"}))

    parent = Template().from_template("base").run_cmd("truncate -s 300M large; seq 9 >small")
    log = build("parent", parent.set_envs({"AENV_WARM": "large:small"}))
    assert '"large" is not all in memory' in log
    assert '"small" is not all in memory' not in log

    log = build("child", Template().from_template("parent").run_cmd("rm large"))
    assert 'AENV_WARM names "large", which does not exist' in log
    assert sh(create("child"), "fincore -bno RES small").split() == ["4096"]


def test_the_memory_of_a_process_that_has_exited_goes_back_to_the_host(server):
    sandbox = create()
    sh(sandbox, "python3 -c 'import os'")
    (vmm,) = server.vmms()
    before = host.private_bytes(vmm)
    sh(sandbox, "python3 -c 'import os; os.urandom(1 << 20) * 160'")
    wait_for("the balloon", lambda: host.private_bytes(vmm) < before + 24 * MIB)
