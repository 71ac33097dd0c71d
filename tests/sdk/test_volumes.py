"""Volumes and their files through the SDK."""

import asyncio
import io
import os

import pytest
from e2b import AsyncVolume, NotFoundException, Volume, VolumeException, VolumeFileType

from harness import MIB
from harness.guest import create, each, sh


def paths(volume, folder="/", depth=None):
    return [entry.path for entry in volume.list(folder, depth)]


def test_a_volume_is_created_found_and_destroyed(server):
    volume = Volume.create("My_data-1")
    assert [(it.volume_id, it.name) for it in Volume.list()] == [(volume.volume_id, "My_data-1")]
    assert Volume.get_info(volume.volume_id).name == "My_data-1"
    assert paths(Volume.connect(volume.volume_id)) == []
    with pytest.raises(VolumeException, match="already"):
        Volume.create("My_data-1")

    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)
    Volume.create("My_data-1")
    with pytest.raises(NotFoundException):
        volume.list("/")


def test_files_are_written_described_changed_and_removed(server):
    volume, odd = Volume.create("data"), "/a b&c=d%25/ż?#"
    made = volume.make_dir(odd, force=True)
    assert (made.type, made.path, made.mode, made.uid) == (
        VolumeFileType.DIRECTORY,
        odd,
        0o777,
        9090,
    )
    content = os.urandom(3 * MIB + 1)
    written = volume.write_file(f"{odd}/file", io.BytesIO(content), uid=5, gid=6, mode=0o640)
    assert (written.size, written.uid, written.gid, written.mode) == (len(content), 5, 6, 0o640)
    assert volume.get_info(f"{odd}/file") == written
    assert volume.read_file(f"{odd}/file", format="bytes") == content
    assert b"".join(volume.read_file(f"{odd}/file", format="stream")) == content

    with pytest.raises(VolumeException, match="exists"):
        volume.write_file(f"{odd}/file", "other")
    with pytest.raises(NotFoundException):
        volume.write_file("/missing/file", "other")
    volume.write_file(f"{odd}/file", "", force=True)
    assert volume.read_file(f"{odd}/file") == ""
    assert volume.update_metadata(odd, mode=0o700).mode == 0o700
    assert paths(volume, depth=3) == ["/a b&c=d%25", odd, f"{odd}/file"]
    volume.remove("/a b&c=d%25")
    assert not volume.exists(odd) and paths(volume) == []


def test_writes_that_come_at_once_are_all_kept_however_many_layers_they_make(server):
    volume, names = Volume.create("data"), [f"/{number:02}" for number in range(20)]
    for batch in range(0, len(names), 4):
        each(lambda name: volume.write_file(name, name), names[batch : batch + 4])
    assert paths(volume) == names
    assert sh(create(volume_mounts={"/data": volume}), "cat /data/*") == "".join(names)


def test_two_sandboxes_use_a_volume_one_after_the_other(server):
    async def main():
        volume = await AsyncVolume.create("data")
        await volume.write_file("/count", "1")
        for _ in range(2):
            sandbox = create(volume_mounts={"/mnt/data": "data"})
            assert [it["path"] for it in sandbox.get_info().volume_mounts] == ["/mnt/data"]
            sh(sandbox, "echo $(($(cat /mnt/data/count) + 1)) >/mnt/data/count")
            sandbox.kill()
        return await volume.read_file("/count")

    assert asyncio.run(main()) == "3\n"
