//! Checks each requirement that overlaybd's own reader has of a layer, using none of this crate's code.

use std::fs;
use std::path::Path;

pub(crate) fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}

/// Panics unless the layer at `path` meets every requirement. Returns its number of index entries.
pub(crate) fn check(path: &Path) -> u64 {
    let file = fs::read(path).unwrap();
    let trailer_offset = file.len() - 4096;
    let header = &file[..4096];
    let trailer = &file[trailer_offset..];
    let id = path.file_stem().unwrap().to_str().unwrap().to_uppercase();
    for record in [header, trailer] {
        assert_eq!(hex::encode(&record[..8]), "4c534d5400010200");
        assert_eq!(hex::encode(&record[8..24]), "657e63d29444084ca2d2c8ec4fcfae8a");
        assert_eq!(record[24..28], 390u32.to_le_bytes());
        assert_eq!(&record[56..93], format!("{id}\0").as_bytes());
        assert_eq!(&record[93..130], b"00000000-0000-0000-0000-000000000000\0");
        assert_eq!(record[130..134], [0, 0, 1, 1]);
        assert_eq!(record[134..], [0; 4096 - 134]);
    }
    assert_eq!(header[28..32], [0b111, 0, 0, 0], "a sealed data file's header");
    assert_eq!(trailer[28..32], [0b110, 0, 0, 0], "a sealed data file's trailer");

    let [index_offset, count, size] = [32, 40, 48].map(|at| word(trailer, at));
    assert_eq!(index_offset % 512, 0);
    assert_eq!(trailer_offset % 512, 0);
    assert!(count <= 1_000_000);
    assert!(index_offset + 16 * count <= trailer_offset as u64);

    let mut previous_end = 0;
    for entry in file[index_offset as usize..].chunks(16).take(count as usize) {
        let offset = word(entry, 0) << 14 >> 14;
        let len = word(entry, 0) >> 50;
        let place = word(entry, 8) << 9 >> 9;
        let zeroed = entry[14] >> 7 == 1;
        let tag = entry[15];
        assert!(offset >= previous_end, "entries ascend and do not overlap");
        previous_end = offset + len;
        assert!(len > 0 && previous_end * 512 <= size);
        assert!(place >= 8, "even a zeroed entry has a place past the header");
        assert!(place + if zeroed { 0 } else { len } <= index_offset / 512);
        assert_eq!(tag, 0);
    }
    count
}
