//! Fuzz targets for the parsers that AgentENV has of its own.
//!
//! A target gives its input to a parser, and uses what is accepted as the product would. Refusing is
//! always right. A panic, an overflow, or more than [`MEMORY_LIMIT`] in use is a fault.

mod checksums;
mod layer;
mod manifest;
mod routing_host;
mod storage_protocol;
mod zfile;

use std::alloc::System;

use cap::Cap;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes that the process may have allocated. One more aborts it.
///
/// The largest index that a layer may have, stacked on itself, takes about two thirds of this.
pub const MEMORY_LIMIT: usize = 256 << 20;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, MEMORY_LIMIT);

/// One parser under test.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// What the runner calls it.
    pub name: &'static str,
    /// Tries an input, and says whether the parser accepted it.
    pub run: fn(&[u8]) -> bool,
    /// Makes valid inputs, the same ones each time.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub const TARGETS: [Target; 5] = [
    layer::TARGET,
    zfile::TARGET,
    manifest::TARGET,
    storage_protocol::TARGET,
    routing_host::TARGET,
];

/// What was read must survive being written and read again.
fn assert_round_trip<T: Serialize + DeserializeOwned>(value: &T) {
    let written = serde_json::to_string(value).unwrap();
    let read: T = serde_json::from_str(&written).unwrap();
    assert_eq!(serde_json::to_string(&read).unwrap(), written);
}
