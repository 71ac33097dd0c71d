//! Compares a disk with a plain byte array, over random sequences of operations.

use std::fs;
use std::ops::Range;
use std::sync::Arc;

use overlaybd_lite::{Disk, Layer, MAX_ENTRIES, SECTOR, Stack, merge};
use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use crate::support::*;

/// Not a whole number of pages, on purpose.
const SIZE: u64 = 16 * PAGE + 3 * SECTOR;

#[derive(Clone, Debug)]
enum Op {
    Write(Range<u64>, u8),
    Discard(Range<u64>),
    Read(Range<u64>),
    Freeze,
    Seal,
    /// Drop the disk, and with it all that is not sealed, and start again from the files.
    Reopen,
    /// Merge a run of layers, and rebase on the result.
    Merge(Index, Index),
}

fn range(unit: u64, longest: u64) -> impl Strategy<Value = Range<u64>> {
    let units = SIZE / unit;
    (0..=units, 0..=longest).prop_map(move |(at, len)| at * unit..units.min(at + len) * unit)
}

fn op() -> impl Strategy<Value = Op> {
    let aligned = || prop_oneof![range(SECTOR, 3), range(SECTOR, 50), range(PAGE, 4)];
    prop_oneof![
        10 => (aligned(), any::<u8>()).prop_map(|(range, seed)| Op::Write(range, seed)),
        5 => aligned().prop_map(Op::Discard),
        3 => range(1, 3 * PAGE).prop_map(Op::Read),
        4 => Just(Op::Freeze),
        3 => Just(Op::Seal),
        1 => Just(Op::Reopen),
        2 => any::<(Index, Index)>().prop_map(|(a, b)| Op::Merge(a, b)),
    ]
}

struct World {
    disk: Disk,
    dir: TempDir,
    max_entries: usize,
    layers: Vec<Arc<Layer>>,
    /// The expected content: now, at the last freeze, and at the last freeze that was sealed.
    current: Vec<u8>,
    frozen: Vec<u8>,
    sealed: Vec<u8>,
}

impl World {
    fn new(max_entries: usize) -> Self {
        let dir = temp_dir();
        let disk = empty_disk(SIZE, &dir).with_max_entries(max_entries);
        let [current, frozen, sealed] = [(); 3].map(|()| vec![0; SIZE as usize]);
        Self { disk, dir, max_entries, layers: Vec::new(), current, frozen, sealed }
    }

    fn expected(&mut self, range: &Range<u64>) -> &mut [u8] {
        &mut self.current[range.start as usize..range.end as usize]
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Write(range, seed) => {
                let data = pattern(seed, range.end - range.start);
                self.disk.write_at(&data, range.start).unwrap();
                self.expected(&range).copy_from_slice(&data);
            }
            Op::Discard(range) => {
                self.disk.discard(range.start, range.end - range.start).unwrap();
                self.expected(&range).fill(0);
            }
            Op::Read(range) => {
                let mut buf = vec![0xee; (range.end - range.start) as usize];
                self.disk.read_at(&mut buf, range.start).unwrap();
                assert_same(&buf, self.expected(&range));
            }
            Op::Freeze => {
                self.disk.freeze().unwrap();
                self.frozen.clone_from(&self.current);
            }
            Op::Seal => {
                self.layers = self.disk.seal().unwrap();
                self.sealed.clone_from(&self.frozen);
                assert_same(&stack_content(&self.disk.lower()), &self.sealed);
            }
            Op::Reopen => {
                let disk = Disk::new(reopen(SIZE, &self.layers), &self.dir).unwrap();
                self.disk = disk.with_max_entries(self.max_entries);
                self.current.clone_from(&self.sealed);
                self.frozen.clone_from(&self.sealed);
                assert_eq!(files(&self.dir).len(), self.layers.len());
            }
            Op::Merge(a, b) => {
                let [a, b] = [a, b].map(|index| index.index(self.layers.len() + 1));
                let run = a.min(b)..a.max(b);
                let merged = open_all(&merge(&self.layers[run.clone()], self.dir.path()).unwrap());
                for replaced in self.layers.splice(run, merged) {
                    fs::remove_file(replaced.name()).unwrap();
                }
                self.disk.rebase(Stack::new(SIZE, self.layers.clone()).unwrap()).unwrap();
            }
        }
        assert_same(&disk_content(&self.disk), &self.current);
    }
}

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn a_disk_behaves_as_a_byte_array(
        ops in prop::collection::vec(op(), 1..80),
        max_entries in prop_oneof![Just(MAX_ENTRIES), 1..6usize],
    ) {
        let mut world = World::new(max_entries);
        for op in ops.into_iter().chain([Op::Freeze, Op::Seal, Op::Reopen]) {
            world.apply(op);
        }
    }
}
