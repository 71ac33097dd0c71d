//! Layers made by the writer and by imports, and read from files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use overlaybd_lite::{
    Error, FileSource, Layer, LayerId, LayerWriter, MAX_ENTRIES, SECTOR, Source, Stack,
    import_sparse,
};

use crate::reference;
use crate::support::*;

/// Returns the content of `layers` stacked on an image of `size` bytes of 0xbb.
fn on_background(size: u64, layers: &[Arc<Layer>]) -> Vec<u8> {
    let bytes = layer_bytes(size, |writer| writer.write(0, &vec![0xbb; size as usize]).unwrap());
    let background = Arc::new(Layer::open(Bytes(bytes)).unwrap());
    stack_content(&Stack::new(size, [&[background], layers].concat()).unwrap())
}

#[test]
fn adjacent_writes_share_entries_as_long_as_the_format_allows() {
    let dir = temp_dir();
    let data = pattern(1, 10 * MIB);
    let mut writer = LayerWriter::new(&dir, 10 * MIB);
    for (n, piece) in (0..).zip(data.chunks(3 * 4096)) {
        writer.write(n * 3 * PAGE, piece).unwrap();
    }
    let sealed = writer.finish().unwrap();
    assert_eq!(reference::check(&sealed[0].path), 2);
    let layers = open_all(&sealed);
    assert_eq!((layers[0].id(), layers[0].data_bytes()), (sealed[0].id, 10 * MIB));
    assert_same(&stack_content(&Stack::new(10 * MIB, layers.clone()).unwrap()), &data);
    assert!(matches!(Stack::new(MIB, layers), Err(Error::LayerTooLarge { .. })));
}

#[test]
fn the_writer_starts_a_further_layer_at_the_entry_limit() {
    let dir = temp_dir();
    let mut writer = LayerWriter::new(&dir, MIB).with_max_entries(3);
    let mut expected = vec![0xbb; MIB as usize];
    for n in 0..4 {
        let at = u64::from(n) * 3 * PAGE;
        let data = pattern(n, PAGE);
        writer.write(at, &data).unwrap();
        writer.zero(at + PAGE, PAGE).unwrap();
        expected[at as usize..][..8192].copy_from_slice(&[data, vec![0; 4096]].concat());
    }
    let sealed = writer.finish().unwrap();
    let counts: Vec<_> = sealed.iter().map(|layer| reference::check(&layer.path)).collect();
    assert_eq!(counts, [3, 3, 2]);
    assert_same(&on_background(MIB, &open_all(&sealed)), &expected);
}

#[test]
fn the_default_entry_limit_is_the_reference_readers() {
    let dir = temp_dir();
    let mut writer = LayerWriter::new(&dir, 1 << 30);
    for n in 0..=MAX_ENTRIES as u64 {
        writer.zero(2 * n * SECTOR, SECTOR).unwrap();
    }
    let [first, second] = writer.finish().unwrap().try_into().unwrap();
    assert_eq!([&first, &second].map(|layer| reference::check(&layer.path)), [1_000_000, 1]);
    Layer::open_file(first.path).unwrap();
}

#[test]
fn an_unused_dropped_or_failed_writer_leaves_no_file() {
    let dir = temp_dir();
    assert_eq!(LayerWriter::new(&dir, MIB).finish().unwrap(), []);
    let started = || {
        let mut writer = LayerWriter::new(&dir, MIB).with_max_entries(1);
        writer.write(0, &[1; 512]).unwrap();
        writer.write(PAGE, &[1; 512]).unwrap();
        assert_eq!(files(&dir).len(), 2);
        writer
    };
    drop(started());
    for (offset, len) in [(PAGE, 512), (2 * PAGE, 100), (MIB, 512)] {
        let mut writer = started();
        assert_eq!(writer.zero(offset, len).unwrap_err().raw_os_error(), libc::EINVAL);
        assert!(files(&dir).is_empty());
        assert!(matches!(writer.finish(), Err(Error::WriterFailed)));
    }
    let too_large = LayerWriter::new(&dir, u64::MAX).zero(0, 512);
    assert!(matches!(too_large, Err(Error::ImageTooLarge { .. })));
}

#[test]
fn an_import_tells_holes_from_written_zeros() {
    let dir = temp_dir();
    let file = tempfile::tempfile().unwrap();
    let mut expected = vec![0xbb; 4 * MIB as usize];
    let mixed = [pattern(1, MIB), vec![0; 2 * 4096], pattern(2, PAGE), vec![0; 4096]].concat();
    for (offset, data) in [(PAGE, mixed), (3 * MIB, vec![0; 4096])] {
        file.write_all_at(&data, offset).unwrap();
        expected[offset as usize..][..data.len()].copy_from_slice(&data);
    }
    let layers = open_all(&import_sparse(&file, dir.path(), 4 * MIB).unwrap());
    assert_eq!(layers[0].data_bytes(), MIB + PAGE);
    assert_same(&on_background(4 * MIB, &layers), &expected);
}

#[test]
fn an_import_copes_with_a_file_of_any_length() {
    let dir = temp_dir();
    let file = tempfile::tempfile().unwrap();
    let import = |size| open_all(&import_sparse(&file, dir.path(), size).unwrap());
    assert!(import(PAGE).is_empty());

    file.write_all_at(&[7; 100], 0).unwrap();
    let expected = [vec![7; 100], vec![0; 412], vec![0xbb; 3584]].concat();
    assert_same(&on_background(PAGE, &import(PAGE)), &expected);

    file.write_all_at(&[8; 8192], 0).unwrap();
    file.write_all_at(&[9; 4096], 1 << 40).unwrap();
    assert_same(&on_background(PAGE, &import(PAGE)), &[8; 4096]);
    assert_eq!(import(2 << 40)[0].data_bytes(), 3 * PAGE);
}

#[test]
fn uncached_reads_leave_nothing_in_the_page_cache() {
    // Use the build's folder, since the usual temporary folder may be a tmpfs, whose pages cannot be evicted.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = dir.path().join("data");
    let data = pattern(1, MIB);
    fs::write(&path, &data).unwrap();
    let file = File::open(&path).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    let evicted = |source: FileSource| {
        let mut buf = [0; 10_000];
        source.read_exact_at(&mut buf, 5000).unwrap();
        assert_same(&buf, &data[5000..15_000]);
        cached_pages(&file) == 0
    };
    if cached_pages(&file) > 0 {
        return eprintln!("skipped: the filesystem of {} keeps clean pages", path.display());
    }
    let uncached = FileSource::from_file(std::fs::File::open(&path).unwrap(), "it".into(), true);
    assert!(evicted(uncached.unwrap()));
    assert!(!evicted(FileSource::open(&path).unwrap()));
}

#[expect(unsafe_code, reason = "only mincore looks at the page cache without filling it")]
fn cached_pages(file: &File) -> usize {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    let len = file.metadata().unwrap().len() as usize;
    let mut pages = vec![0; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is new and never dereferenced, and `pages` has a byte for each page.
    unsafe {
        let map = mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0);
        assert_eq!(libc::mincore(map.unwrap(), len, pages.as_mut_ptr()), 0);
        munmap(map.unwrap(), len).unwrap();
    }
    pages.iter().filter(|&&page| page & 1 == 1).count()
}

#[test]
fn an_id_is_a_lower_case_hyphenated_uuid() {
    let text = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let id: LayerId = text.to_uppercase().parse().unwrap();
    assert_eq!(id.file_name(), format!("{text}.lsmt"));
    assert_eq!(serde_json::to_value(id).unwrap(), text);
    assert_eq!(serde_json::from_value::<LayerId>(text.into()).unwrap(), id);
    assert!("../passwd".parse::<LayerId>().unwrap_err().to_string().contains("../passwd"));
}
