//! Sealed layers, bare or in a tar archive: opened, stacked and read.

use std::sync::Arc;
use std::{fs, io};

use overlaybd_lite::{Error, Layer, LayerWriter, SECTOR, Source, Stack};

use crate::{Target, checksums};

pub(crate) const TARGET: Target = Target { name: "layer", run, seeds };

/// How much is read at each end of an image, and so the size of the seeds' images.
const SPAN: u64 = 32 << 10;

/// Tries a blob as it is, and again with its checksums put right.
pub(crate) fn run(input: &[u8]) -> bool {
    let mut repaired = input.to_vec();
    checksums::repair(&mut repaired);
    if repaired != input {
        let _ = open_and_read(input.to_vec());
    }
    open_and_read(repaired)
        .inspect_err(|error| assert!(matches!(error, Error::Damaged { .. }), "{error:?}"))
        .is_ok()
}

fn open_and_read(blob: Vec<u8>) -> Result<(), Error> {
    let blob_len = blob.len() as u64;
    let layer = Arc::new(Layer::open(InMemory(blob))?);
    let size = layer.size();
    assert!(layer.data_bytes() <= size);
    let single = Stack::new(size, vec![Arc::clone(&layer)])?;
    let double = Stack::new(size, vec![Arc::clone(&layer), layer])?;
    assert!(single.locate(0..size).all(|(_, place)| place.end <= blob_len));

    let len = usize::try_from(size.min(SPAN)).unwrap();
    for offset in [0].into_iter().chain(size.checked_sub(SPAN).filter(|last| *last > 0)) {
        // They start out different, so a byte that a read leaves alone shows.
        let mut whole = vec![0x55; len];
        let mut parts = vec![0xaa; len];
        single.read_at(&mut whole, offset)?;
        let (front, back) = parts.split_at_mut(len / 7);
        double.read_at(front, offset).unwrap();
        double.read_at(back, offset + front.len() as u64).unwrap();
        assert!(whole == parts, "two ways to read from {offset} disagree");
    }
    Ok(())
}

/// It panics when it is asked for bytes that it does not have.
struct InMemory(Vec<u8>);

impl Source for InMemory {
    fn name(&self) -> &str {
        "the input"
    }

    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        buf.copy_from_slice(&self.0[usize::try_from(offset).unwrap()..][..buf.len()]);
        Ok(())
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let [small, large] = samples();
    vec![archived(&small, false), archived(&small, true), small, large]
}

/// A layer with little data, and one whose data spans several blocks of a ZFile.
pub(crate) fn samples() -> [Vec<u8>; 2] {
    let text = String::from_iter((0..2000).map(|number| format!("{} ", number * number % 1009)));
    [512, 5120].map(|len| {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = LayerWriter::new(&dir, SPAN);
        writer.write(SECTOR, &text.as_bytes()[..len]).unwrap();
        writer.zero(SPAN / 2, 4 * SECTOR).unwrap();
        writer.write(SPAN - SECTOR, &[7; 512]).unwrap();
        let sealed = writer.finish().unwrap().remove(0);

        let mut layer = fs::read(sealed.path).unwrap();
        let id = sealed.id.to_string();
        while let Some(at) = layer.windows(36).position(|it| it.eq_ignore_ascii_case(id.as_bytes()))
        {
            layer[at..][..36].copy_from_slice(b"01234567-89AB-4DEF-8123-456789ABCDEF");
        }
        layer
    })
}

fn archived(layer: &[u8], with_pax: bool) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_ustar();
    if with_pax {
        let size = layer.len().to_string();
        archive.append_pax_extensions([("mtime", &b"0"[..]), ("size", size.as_bytes())]).unwrap();
    }
    header.set_size(layer.len() as u64);
    archive.append_data(&mut header, "overlaybd.commit", layer).unwrap();
    archive.into_inner().unwrap()
}
