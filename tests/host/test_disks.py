"""A guest's ublk disk on a large host with udev."""

from pathlib import Path

from system import on_system

from harness import MIB, host, wait_for
from harness.guest import connect, create, sh

# A master boot record with one partition, in bytes that ext4 leaves alone.
PARTITION = r"\0\0\0\0\x83\0\0\0\0\x08\0\0\0\x08\0\0"
WRITE_TABLE = f"""
printf '{PARTITION}' | dd of=/dev/vda bs=1 seek=446 conv=notrunc
printf '\\x55\\xaa' | dd of=/dev/vda bs=1 seek=510 conv=notrunc,fsync
"""


def only_disk():
    wait_for("other disks to go", lambda: len(list(Path("/sys/block").glob("ublkb*"))) == 1)
    return next(Path("/sys/block").glob("ublkb*"))


def test_writes_are_not_throttled_and_are_written_back_without_being_asked(service):
    assert host.meminfo("MemTotal") > 90 << 30
    sandbox = create()
    disk = only_disk()
    assert (disk / "bdi/strict_limit").read_text() == "0\n"
    assert (disk / "bdi/max_ratio").read_text() == "100\n"

    def written():
        return int((disk / "stat").read_text().split()[6]) * 512

    # The kernel itself would now leave dirty pages alone for an hour.
    expiry = Path("/proc/sys/vm/dirty_expire_centisecs")
    usual, before = expiry.read_text(), written()
    expiry.write_text("360000")
    try:
        sh(sandbox, "dd if=/dev/zero of=file bs=1M count=2 oflag=direct")
        wait_for("the write-back", lambda: written() >= before + 2 * MIB)
    finally:
        expiry.write_text(usual)


def test_the_host_reads_neither_the_partitions_nor_the_filesystem_of_a_guest(service):
    sandbox = create()
    sh(sandbox, WRITE_TABLE, user="root")
    sandbox.pause()
    connect(sandbox)
    disk = only_disk()
    on_system("udevadm", "settle")
    properties = on_system("udevadm", "info", "--query=property", f"/dev/{disk.name}")
    assert "DEVTYPE=disk" in properties
    assert "ID_FS_" not in properties and "ID_PART_" not in properties
    assert not list(disk.glob("ublkb*p*"))
    assert "dos" in on_system("blkid", "--probe", "--usages=nofilesystem", f"/dev/{disk.name}")
