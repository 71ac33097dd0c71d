//! The writable layer: its use of space, its limits, and its failures.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use overlaybd_lite::{Disk, Error, LayerWriter, MAX_LAYERS, SECTOR, Stack, merge};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::support::*;

#[test]
fn rewriting_and_discarding_never_grow_the_file() {
    let dir = temp_dir();
    let disk = empty_disk(1 << 40, &dir);
    let data = pattern(1, 8 * PAGE);
    for round in 0..500 {
        disk.write_at(&data, 1 << 39).unwrap();
        disk.write_at(&data[..512], (1 << 39) + round % 64 * SECTOR).unwrap();
        // Write to a new offset in each round, and discard it in two pieces that split a page.
        disk.write_at(&data, round * MIB).unwrap();
        disk.discard(round * MIB, 3 * SECTOR).unwrap();
        disk.discard(round * MIB + 3 * SECTOR, 61 * SECTOR).unwrap();
        let [file] = files(&dir).try_into().unwrap();
        assert_eq!(fs::metadata(file).unwrap().len(), (1 + 16) * PAGE);
    }
}

#[test]
fn sealing_keeps_the_file_and_punches_out_dead_data() {
    let dir = temp_dir();
    let disk = empty_disk(8 * MIB, &dir);
    disk.write_at(&pattern(1, 6 * MIB), 0).unwrap();
    disk.write_at(&[0xfe; 512], 0).unwrap();
    for (offset, len) in [(0, SECTOR), (MIB, 2 * MIB), (4 * MIB, 2 * MIB)] {
        disk.discard(offset, len).unwrap();
    }
    let [file] = files(&dir).try_into().unwrap();
    let inode = fs::metadata(&file).unwrap().ino();

    let [layer] = capture(&disk).try_into().unwrap();
    assert_eq!(fs::metadata(layer.name()).unwrap().ino(), inode);
    assert_eq!(layer.data_bytes(), 2 * MIB - SECTOR);
    assert!(allocated(&file) < 2 * MIB + MIB / 4);
    assert_eq!(fs::read(&file).unwrap()[4096..][..512], [0; 512]);
}

#[test]
fn entries_past_the_limit_move_to_further_layers() {
    let dir = temp_dir();
    let disk = empty_disk(10 * MIB, &dir).with_max_entries(2);
    for n in 0..5 {
        disk.write_at(&pattern(n, MIB), u64::from(n) * 2 * MIB).unwrap();
    }
    let expected = disk_content(&disk);
    let layers = capture(&disk);
    let sizes: Vec<_> = layers.iter().map(|layer| layer.data_bytes() / MIB).collect();
    assert_eq!(sizes, [2, 2, 1]);
    assert!(files(&dir).iter().map(allocated).sum::<u64>() < 6 * MIB);
    assert_same(&stack_content(&reopen(disk.size(), &layers)), &expected);
}

#[test]
fn ranges_longer_than_an_entry_survive_a_seal() {
    let dir = temp_dir();
    let disk = empty_disk(64 << 30, &dir);
    let data = pattern(1, 9 * MIB);
    disk.discard(0, disk.size()).unwrap();
    disk.write_at(&data, 33 << 30).unwrap();
    let mut buf = vec![0xee; data.len()];
    reopen(disk.size(), &capture(&disk)).read_at(&mut buf, 33 << 30).unwrap();
    assert_same(&buf, &data);
}

#[test]
fn an_unchanged_disk_adds_no_layer_and_a_dropped_one_leaves_only_sealed_files() {
    let dir = temp_dir();
    let disk = empty_disk(MIB, &dir);
    assert!(capture(&disk).is_empty() && files(&dir).is_empty());

    disk.write_at(&[1; 512], 0).unwrap();
    capture(&disk);
    let [sealed] = capture(&disk).try_into().unwrap();
    disk.write_at(&[2; 512], 0).unwrap();
    disk.freeze().unwrap();
    disk.write_at(&[3; 512], 0).unwrap();
    drop(disk);
    assert_eq!(files(&dir), [PathBuf::from(sealed.name())]);
}

#[test]
fn bad_requests_are_refused() {
    let dir = temp_dir();
    let disk = empty_disk(MIB, &dir);
    for result in [
        disk.read_at(&mut [0; 2], MIB - 1),
        disk.read_at(&mut [0; 2], u64::MAX),
        disk.write_at(&[1; 512], MIB),
        disk.write_at(&[1; 512], 1),
        disk.write_at(&[1; 511], 0),
        disk.discard(512, u64::MAX - 511),
        disk.discard(0, 100),
    ] {
        assert_eq!(result.unwrap_err().raw_os_error(), libc::EINVAL);
    }
    let larger = Stack::new(2 * MIB, Vec::new()).unwrap();
    assert!(matches!(disk.rebase(larger), Err(Error::SizeChanged { .. })));
    let error = Disk::new(disk.lower(), dir.path().join("absent")).unwrap_err();
    assert!(error.to_string().ends_with("absent"), "{error}");
    assert_eq!(error.raw_os_error(), libc::EIO);
}

#[test]
fn a_seal_that_fails_halfway_can_be_repeated() {
    let root = temp_dir();
    let dir = root.path().join("layers");
    let away = root.path().join("away");
    fs::create_dir(&dir).unwrap();
    let disk = empty_disk(MIB, &dir).with_max_entries(1);
    disk.write_at(&pattern(1, PAGE), 0).unwrap();
    disk.freeze().unwrap();
    disk.write_at(&pattern(2, PAGE), 4 * PAGE).unwrap();
    disk.write_at(&pattern(3, PAGE), 2 * PAGE).unwrap();
    disk.freeze().unwrap();
    let expected = disk_content(&disk);

    fs::rename(&dir, &away).unwrap();
    assert!(matches!(disk.seal(), Err(Error::Write { .. })));
    assert!(disk.lower().layers().is_empty());
    assert_same(&disk_content(&disk), &expected);

    fs::rename(&away, &dir).unwrap();
    assert_same(&stack_content(&reopen(MIB, &disk.seal().unwrap())), &expected);
    assert_eq!(files(&dir).len(), 3);
}

#[test]
fn a_full_stack_takes_more_layers_after_a_merge() {
    let dir = temp_dir();
    let disk = empty_disk(MIB, &dir);
    let change = |n: usize| disk.write_at(&pattern(n as u8, PAGE), n as u64 * SECTOR).unwrap();
    for n in 0..MAX_LAYERS {
        change(n);
        capture(&disk);
    }
    for n in 0..127 {
        change(2 * n + 1);
        disk.freeze().unwrap();
    }
    change(1000);
    let expected = disk_content(&disk);
    assert!(matches!(disk.freeze(), Err(Error::TooManyFrozen { count: 127 })));
    assert!(matches!(disk.seal(), Err(Error::TooManyLayers { count: 382 })));

    let merged = open_all(&merge(disk.lower().layers(), dir.path()).unwrap());
    disk.rebase(Stack::new(MIB, merged).unwrap()).unwrap();
    assert_eq!(disk.seal().unwrap().len(), 128);
    assert_same(&stack_content(&reopen(MIB, &capture(&disk))), &expected);
}

#[test]
#[ignore = "needs root"]
fn a_full_filesystem_loses_nothing() {
    // The mount is detached at once, so it lasts only as long as `handle`, however the test ends.
    let mount_point = temp_dir();
    mount("tmpfs", mount_point.path(), "tmpfs", MountFlags::empty(), c"size=2m").unwrap();
    let handle = File::open(&mount_point).unwrap();
    unmount(mount_point.path(), UnmountFlags::DETACH).unwrap();
    let dir = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
    let ballast = dir.join("ballast");
    fs::write(&ballast, pattern(0, MIB)).unwrap();

    let disk = empty_disk(4 * MIB, &dir);
    disk.write_at(&pattern(1, MIB / 2), 0).unwrap();
    let expected = disk_content(&disk);
    let error = disk.write_at(&pattern(2, MIB), 2 * MIB).unwrap_err();
    assert_eq!(error.raw_os_error(), libc::ENOSPC);
    assert_same(&disk_content(&disk), &expected);

    let mut writer = LayerWriter::new(&dir, MIB);
    assert_eq!(writer.write(0, &pattern(3, MIB)).unwrap_err().raw_os_error(), libc::ENOSPC);
    assert_eq!(files(&dir).len(), 2, "only the ballast and the disk's file");

    // The failed write's part of the file is free for reuse. It occupies all the remaining space of the
    // filesystem.
    disk.write_at(&pattern(4, MIB / 2), 3 * MIB).unwrap();
    let expected = disk_content(&disk);
    disk.freeze().unwrap();
    assert_eq!(disk.seal().unwrap_err().raw_os_error(), libc::ENOSPC);
    assert_same(&disk_content(&disk), &expected);

    fs::remove_file(ballast).unwrap();
    assert_same(&stack_content(&reopen(4 * MIB, &disk.seal().unwrap())), &expected);
}
