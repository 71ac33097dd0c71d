//! Simulates a burst of create requests on a large cluster, and compares the real placement with round-robin.

use std::collections::BTreeSet;

use orchestrator::Layer;
use vmm::Machine;

use super::tests::{load, on};
use super::*;

const NODES: usize = 1000;
const CREATES: usize = 100_000;
const IMAGES: u64 = 10_000;
const BASES: u64 = 100;
/// Nodes report once a second, so this simulates 5,000 creates a second.
const CREATES_PER_REPORT: usize = 5000;
const MIB: u64 = 1 << 20;

/// A simulated node. It accepts every sandbox, so that only the placement can keep it from being overfilled.
#[derive(Clone, Default)]
struct Host {
    most: u32,
    running: u32,
    promised: u64,
    layers: BTreeSet<u64>,
    fetched: u64,
}

impl Host {
    fn start(&mut self, need: &Need) {
        self.running += 1;
        self.promised += need.machine.unwrap().memory_bytes();
        let new = need.layers.iter().filter(|layer| self.layers.insert(layer.key));
        self.fetched += new.map(|layer| layer.size).sum::<u64>();
    }

    fn load(&self) -> Load {
        let mut load = load(self.running, self.most, self.most / 2);
        load.promised_memory = self.promised;
        load.max_promised_memory = Some(self.most_memory());
        load.free_memory = load.memory.saturating_sub(self.promised / OVERCOMMIT);
        load
    }

    fn most_memory(&self) -> u64 {
        u64::from(self.most) * 1536 * MIB
    }

    fn fullness(&self) -> f64 {
        let of_memory = self.promised as f64 / self.most_memory() as f64;
        of_memory.max(f64::from(self.running) / f64::from(self.most))
    }
}

/// Returns the nodes. A quarter of them are half as large as the rest. The burst fills 71% of their total
/// capacity.
fn hosts() -> Vec<Host> {
    Vec::from_iter(
        (0..NODES)
            .map(|number| Host { most: if number % 4 == 0 { 80 } else { 160 }, ..Host::default() }),
    )
}

/// Returns the create requests, in random order. Each image has three layers: a shared base, a layer of its
/// own, and its memory. A few images are requested far more often than the rest.
fn burst(seed: u64) -> Vec<Need> {
    let mut random = Rng::with_seed(seed);
    let mut image = |number: u64| {
        let mut need = Need::default();
        need.machine = Some(Machine::new(1, 512 << random.u32(0..3)));
        need.layers = vec![
            Layer { key: number % BASES, size: 500 * MIB },
            Layer { key: BASES + 2 * number, size: random.u64(20..400) * MIB },
            Layer { key: BASES + 2 * number + 1, size: 100 * MIB },
        ];
        need
    };
    let mut burst = Vec::from_iter((0..IMAGES).map(&mut image));
    while burst.len() < CREATES {
        let below = random.usize(1..=usize::try_from(IMAGES).unwrap());
        burst.push(burst[random.usize(..below)].clone());
    }
    random.shuffle(&mut burst);
    burst
}

/// Places `burst` with several schedulers. They take turns, and each learns of the others' choices only from
/// the nodes' reports.
fn schedule(burst: &[Need], schedulers: u64, seed: u64) -> Vec<Host> {
    let mut hosts = hosts();
    let provenance = on("qemu");
    let mut placers =
        Vec::from_iter((0..schedulers).map(|it| Placer::new(Rng::with_seed(seed + it))));
    for second in burst.chunks(CREATES_PER_REPORT) {
        for placer in &mut placers {
            for (number, host) in hosts.iter().enumerate() {
                let inventory = Inventory {
                    provenance: provenance.clone(),
                    others: Vec::new(),
                    format_version: 1,
                    layers: host.layers.clone(),
                    peer_address: None,
                };
                placer.report(&number.to_string(), placer.mark(), host.load(), Some(inventory));
            }
        }
        for (need, turn) in second.iter().zip((0..placers.len()).cycle()) {
            hosts[placers[turn].place(need, &[]).unwrap().parse::<usize>().unwrap()].start(need);
        }
    }
    hosts
}

fn round_robin(burst: &[Need]) -> Vec<Host> {
    let mut hosts = hosts();
    burst.iter().zip((0..NODES).cycle()).for_each(|(need, turn)| hosts[turn].start(need));
    hosts
}

/// Prints a summary line. Returns the number of bytes fetched and the number of overfilled nodes.
fn summarize(name: &str, hosts: &[Host]) -> (u64, usize) {
    let mut fullness = Vec::from_iter(hosts.iter().map(|host| 100.0 * host.fullness()));
    fullness.sort_by(f64::total_cmp);
    let fetched = hosts.iter().map(|it| it.fetched).sum();
    let overfilled = fullness.iter().filter(|it| **it > 100.0).count();
    let [least, median, most] = [0, NODES / 2, NODES - 1].map(|rank| fullness[rank]);
    println!(
        "{name}: {} GiB fetched; nodes {least:.0}% to {most:.0}% full, the median {median:.0}%; {overfilled} overfilled",
        fetched >> 30
    );
    (fetched, overfilled)
}

#[test]
fn a_burst_overfills_no_node_and_fetches_far_less_than_round_robin() {
    let seed = std::env::var("AENV_SEED").map_or(1, |text| text.parse().unwrap());
    let burst = burst(seed);
    let (by_turns, _) = summarize("round-robin", &round_robin(&burst));
    for schedulers in [1, 3] {
        let hosts = schedule(&burst, schedulers, seed);
        let (fetched, overfilled) = summarize(&format!("{schedulers} schedulers"), &hosts);
        assert_eq!(hosts.iter().map(|host| host.running as usize).sum::<usize>(), CREATES);
        assert_eq!(overfilled, 0);
        assert!(fetched < by_turns / 2);
    }
}
