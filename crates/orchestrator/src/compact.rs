//! Keeps a stack short, however many captures have added to it.
//!
//! Only layers of like size are merged, so a byte is copied a logarithmic number of times, and never
//! the bottom one, which the most sandboxes share.

use std::path::Path;
use std::sync::Arc;

use overlaybd_lite::{Layer, LayerId};

use crate::error::Result;

/// Well inside the format's limit, which leaves room for layers that have to be split.
const MAX_DEPTH: usize = 32;

/// If `stack` is too deep, merges its top layers into `staging`. Each is there or in `store`.
pub(crate) fn shorten(stack: &mut Vec<LayerId>, store: &Path, staging: &Path) -> Result<()> {
    if stack.len() <= MAX_DEPTH {
        return Ok(());
    }
    let open = |id: &LayerId| {
        let dir = if staging.join(id.file_name()).exists() { staging } else { store };
        Layer::open_file(dir.join(id.file_name())).map(Arc::new)
    };
    // Popped from the top, so that the large layers below need not even be opened.
    let (mut merging, mut total) = (Vec::new(), 0);
    while let [_, .., top] = stack.as_slice() {
        let layer = open(top)?;
        if stack.len() < MAX_DEPTH && layer.data_bytes() > 2 * total {
            break;
        }
        total += layer.data_bytes();
        merging.push(layer);
        stack.pop();
    }
    merging.reverse();
    stack.extend(overlaybd_lite::merge(&merging, staging)?.iter().map(|layer| layer.id));
    Ok(())
}

#[cfg(test)]
mod tests {
    use overlaybd_lite::{LayerWriter, Stack};

    use super::*;

    #[test]
    fn a_long_history_stays_shallow_and_reads_the_same() {
        const PAGES: u16 = 400;
        let dir = tempfile::tempdir().unwrap();
        let size = u64::from(PAGES) * 4096;
        let content = |page: u16| page.to_le_bytes().repeat(2048);
        let (mut stack, mut bottom) = (Vec::new(), None);
        for page in 0..PAGES {
            let mut writer = LayerWriter::new(dir.path(), size);
            writer.write(u64::from(page) * 4096, &content(page)).unwrap();
            stack.extend(writer.finish().unwrap().iter().map(|layer| layer.id));
            shorten(&mut stack, dir.path(), dir.path()).unwrap();
            assert!(stack.len() <= MAX_DEPTH);
            assert_eq!(*bottom.get_or_insert(stack[0]), stack[0]);
        }

        let open =
            |id: &LayerId| Arc::new(Layer::open_file(dir.path().join(id.file_name())).unwrap());
        let mut image = vec![0; usize::from(PAGES) * 4096];
        Stack::new(size, stack.iter().map(open).collect()).unwrap().read_at(&mut image, 0).unwrap();
        assert!(image == (0..PAGES).flat_map(content).collect::<Vec<_>>());
    }
}
