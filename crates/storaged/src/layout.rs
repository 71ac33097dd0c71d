//! Decides how a guest's memory is [spliced](vmm::Splice) from the files that it can share.
//!
//! The bottom layers of a stack, up to any depth, make an image that is exported as a file of its own. Each *chunk*
//! of memory is mapped from the shallowest such file that has at least half of the chunk's bytes right, since the
//! most guests share that one. The rest of the chunk is copied in. Only the guest's own layers are ever copied:
//! copying a shared layer would give each guest a copy.

use std::collections::BTreeMap;
use std::ops::Range;

use overlaybd_lite::Part;

const SMALLEST_CHUNK: u64 = 256 << 10;
/// Each chunk may become a mapping, and by default Linux allows a process 65,530 of those.
const MOST_CHUNKS: u64 = 8192;
/// Copying a page is quicker than a fault on a file that is not cached. But it is done whether or not the guest
/// needs the page, so it is limited to this many bytes.
const MOST_COPIED: u64 = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    /// The ranges that are mapped from each file, by the file's number of layers. With no layers it is all zeros.
    pub(crate) mappings: BTreeMap<usize, Vec<Range<u64>>>,
    pub(crate) copies: Vec<Range<u64>>,
}

/// `parts` gives the parts of any range of an image that has `size` bytes, and `shared` shared layers.
pub(crate) fn plan(size: u64, shared: usize, parts: impl Fn(Range<u64>) -> Vec<Part>) -> Plan {
    let chunk_size = size.div_ceil(MOST_CHUNKS).next_power_of_two().max(SMALLEST_CHUNK);
    let ranges =
        (0..size.div_ceil(chunk_size)).map(|n| n * chunk_size..size.min((n + 1) * chunk_size));
    let chunks = Vec::from_iter(ranges.map(|range| (parts(range.clone()), range)));
    let mut most_per_chunk = chunk_size / 2;
    loop {
        let mut plan = Plan::default();
        for (parts, range) in &chunks {
            let first_copied = first_copied_layer(parts, shared, most_per_chunk);
            let (copied, mapped): (Vec<_>, Vec<_>) =
                parts.iter().partition(|it| it.layer >= first_copied);
            let has_data = mapped.iter().any(|part| !part.is_zeroed);
            let depth = mapped.iter().filter(|_| has_data).map(|part| part.layer + 1).max();
            push(plan.mappings.entry(depth.unwrap_or(0)).or_default(), range);
            for part in copied.iter().filter(|part| has_data || !part.is_zeroed) {
                push(&mut plan.copies, &part.range);
            }
        }
        if plan.copies.iter().map(length).sum::<u64>() <= MOST_COPIED {
            return plan;
        }
        most_per_chunk /= 2;
    }
}

/// The lowest layer that is not shared, such that it and those above it have at most `most` bytes of a chunk.
fn first_copied_layer(parts: &[Part], shared: usize, most: u64) -> usize {
    let mut own = Vec::from_iter(parts.iter().filter(|part| part.layer >= shared));
    own.sort_by_key(|part| part.layer);
    let mut total = 0;
    let first_too_many = own.iter().rev().find(|part| {
        total += length(&part.range);
        total > most
    });
    first_too_many.map_or(shared, |part| part.layer + 1)
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Appends `range`, or joins it to the last one.
fn push(ranges: &mut Vec<Range<u64>>, range: &Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range.clone()),
    }
}

#[cfg(test)]
#[expect(clippy::cast_possible_truncation, clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    const PAGE: u64 = 4096;
    const PAGES_PER_CHUNK: usize = (SMALLEST_CHUNK / PAGE) as usize;

    /// For each page, the layers that have it, bottom first, and whether each has zeroed it.
    type Pages = Vec<Vec<(usize, bool)>>;

    fn plan_of(pages: &Pages, shared: usize) -> Plan {
        plan(pages.len() as u64 * PAGE, shared, |range| {
            let part = |at: u64| {
                let (layer, is_zeroed) = *pages[(at / PAGE) as usize].last()?;
                Some(Part { range: at..at + PAGE, layer, is_zeroed })
            };
            range.step_by(PAGE as usize).filter_map(part).collect()
        })
    }

    /// The layer whose data the page has in the image of `depth` layers, or `None` for zeros.
    fn content(page: &[(usize, bool)], depth: usize) -> Option<usize> {
        page.iter().rfind(|(layer, _)| *layer < depth).filter(|it| !it.1).map(|it| it.0)
    }

    #[test]
    fn every_page_of_a_random_stack_ends_up_right_and_no_shared_one_is_copied() {
        let mut state = 1_u64;
        let mut random = |below: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % below
        };
        for _ in 0..40 {
            let mut pages: Pages = vec![Vec::new(); 300 * PAGES_PER_CHUNK + 5];
            for (layer, chunk) in (0..6).flat_map(|layer| (0..=300).map(move |it| (layer, it))) {
                let density = [0, 0, 2, 20, 100][random(5) as usize];
                let zeroed = [0, 30, 100][random(3) as usize];
                for page in pages.iter_mut().skip(chunk * PAGES_PER_CHUNK).take(PAGES_PER_CHUNK) {
                    page.extend((random(100) < density).then(|| (layer, random(100) < zeroed)));
                }
            }
            let shared = random(7) as usize;
            let Plan { mappings, copies } = plan_of(&pages, shared);

            let numbers =
                |range: &Range<u64>| (range.start / PAGE) as usize..(range.end / PAGE) as usize;
            let mut got = vec![None; pages.len()];
            for (depth, ranges) in &mappings {
                for number in ranges.iter().flat_map(numbers) {
                    assert_eq!(got[number].replace(content(&pages[number], *depth)), None);
                }
            }
            for number in copies.iter().flat_map(numbers) {
                assert!(pages[number].last().unwrap().0 >= shared);
                got[number] = Some(content(&pages[number], usize::MAX));
            }
            assert!(got.into_iter().eq(pages.iter().map(|page| Some(content(page, usize::MAX)))));
            assert!(copies.iter().map(length).sum::<u64>() <= MOST_COPIED);
        }
    }

    #[test]
    fn a_few_own_pages_are_copied_over_the_ancestor_and_many_are_mapped() {
        let mut pages: Pages = vec![vec![(0, false)]; 2 * PAGES_PER_CHUNK];
        pages.resize(3 * PAGES_PER_CHUNK, Vec::new());
        pages[1].push((1, false));
        pages[PAGES_PER_CHUNK..][..PAGES_PER_CHUNK - 1]
            .iter_mut()
            .for_each(|it| it.push((1, false)));
        let chunk =
            |number: u64| Vec::from([number * SMALLEST_CHUNK..(number + 1) * SMALLEST_CHUNK]);
        let mappings = [(1, chunk(0)), (2, chunk(1)), (0, chunk(2))].into();
        assert_eq!(plan_of(&pages, 1), Plan { mappings, copies: Vec::from([PAGE..2 * PAGE]) });
    }
}
