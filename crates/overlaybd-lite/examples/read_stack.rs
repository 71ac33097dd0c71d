//! Reads a stack of layers as one disk, and writes that to a new, sparse file.
//!
//! `read_stack OUTPUT LAYER...`, with the bottom layer first.

use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use overlaybd_lite::{Layer, Stack};

const CHUNK: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let [output, paths @ ..] = &arguments[..] else {
        return Err("usage: read_stack OUTPUT LAYER...".into());
    };
    let mut layers = Vec::new();
    for path in paths {
        let layer = Layer::open_file(path)?;
        println!("{}: {} bytes of data", layer.name(), layer.data_bytes());
        layers.push(Arc::new(layer));
    }
    let stack = Stack::new(layers.last().ok_or("name at least one layer")?.size(), layers)?;

    let output = File::create_new(output)?;
    output.set_len(stack.size())?;
    let mut buffer = vec![0; CHUNK];
    let zeros = vec![0; CHUNK];
    for offset in (0..stack.size()).step_by(CHUNK) {
        let chunk = &mut buffer[..usize::try_from(stack.size() - offset)?.min(CHUNK)];
        stack.read_at(chunk, offset)?;
        if *chunk != zeros[..chunk.len()] {
            output.write_all_at(chunk, offset)?;
        }
    }
    println!("The disk has {} bytes.", stack.size());
    Ok(())
}
