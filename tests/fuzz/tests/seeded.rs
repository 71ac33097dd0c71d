//! Each target, on its seeds and on mutations of them that are the same at every run.

use std::panic;
use std::path::Path;

use fastrand::Rng;
use fuzz_targets::TARGETS;

/// Values at which sizes and offsets tend to go wrong.
fn edge(rng: &mut Rng) -> u64 {
    let power = 1_u64.checked_shl(rng.u32(..=64)).unwrap_or(0);
    [0, u64::MAX, power, power.wrapping_sub(1)][rng.usize(..4)]
}

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    // Layers are mostly padding, so a change is aimed near a byte that says something.
    let mut places = (0..64).filter_map(|_| rng.choice(0..input.len()));
    let Some(at) = places.find(|at| input[*at] != 0) else { return };
    let end = input.len().min(at + rng.usize(1..=16));
    match rng.u8(..10) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => drop(input.splice(at..at, input[at..end].to_vec())),
        3 => input[at] ^= 1 << rng.u8(..8),
        4 => input[end - 1] = rng.u8(..),
        5 => input[at] = rng.choice(*b"/.:-\"\\{[0").unwrap(),
        6 | 7 => {
            let width = 4 << rng.u8(..2);
            let word = input[at / width * width..].iter_mut().take(width);
            word.zip(edge(rng).to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
        _ => replace_number(input, at, edge(rng)),
    }
}

/// Replaces the first number in JSON that is a field's value, from `at` on.
fn replace_number(input: &mut Vec<u8>, at: usize, number: u64) {
    let starts = |pair: &[u8]| pair[0] == b':' && pair[1].is_ascii_digit();
    if let Some(start) = input[at..].windows(2).position(starts).map(|found| at + found + 1) {
        let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        input.splice(start..start + digits, number.to_string().into_bytes());
    }
}

fn fuzz(name: &str, rounds: usize) {
    let target = TARGETS.into_iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    assert!(seeds == (target.seeds)(), "the seeds differ from one time to the next");
    for (number, seed) in seeds.iter().enumerate() {
        assert!((target.run)(seed), "seed {number} is refused");
    }

    let mut rng = Rng::with_seed(1);
    let mut accepted = 0;
    for seed in seeds.iter().cycle().take(rounds) {
        let mut input = seed.clone();
        (0..rng.u8(1..=3)).for_each(|_| mutate(&mut input, &mut rng));
        let Ok(is_accepted) = panic::catch_unwind(|| (target.run)(&input)) else {
            let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-crash"));
            std::fs::write(&path, &input).unwrap();
            panic!("the input is in {}", path.display());
        };
        accepted += usize::from(is_accepted && input != *seed);
    }
    let least = rounds / 50;
    assert!((least..rounds - least).contains(&accepted), "{accepted} of {rounds} were accepted");
}

#[test]
fn mutated_layers_are_read_or_refused() {
    fuzz("layer", 4000);
}

#[test]
fn mutated_zfiles_are_read_or_refused() {
    fuzz("zfile", 1000);
}

#[test]
fn mutated_manifests_are_read_or_refused() {
    fuzz("manifest", 2000);
}

#[test]
fn mutated_storage_messages_are_read_or_refused() {
    fuzz("storage_protocol", 10_000);
}

#[test]
fn mutated_routing_hosts_are_read_or_refused() {
    fuzz("routing_host", 10_000);
}
