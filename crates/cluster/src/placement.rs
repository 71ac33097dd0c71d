//! Chooses a node for a sandbox. This module uses no clock, socket or lock.
//!
//! The nodes' load reports are up to a second old, and other schedulers place sandboxes meanwhile. So always
//! choosing the emptiest node would send a whole burst to that node. Instead, each choice is the best of a few
//! random nodes and a few nodes that already have the sandbox's layers (the files that it starts from). The
//! sandbox then counts towards the chosen node's load until that node's next report.

#[cfg(test)]
mod simulation;

use std::collections::{HashMap, HashSet, VecDeque};

use fastrand::Rng;
use orchestrator::{Load, Need, Provenance};

use crate::protocol::Inventory;

/// How many candidates are drawn at random from all nodes.
const DRAWN: usize = 4;
/// How many more candidates are drawn for each layer, from the nodes that have that layer.
const DRAWN_PER_LAYER: usize = 2;
/// The maximum number of peers that are returned for a layer.
const PEERS: usize = 3;

/// The weights in a node's cost, on a scale where an empty node costs 0 and a full one 1. `COLD` is the most that
/// missing layers can add. `BUSY` is multiplied by the share of the CPUs that is busy. `CROWDED` is multiplied by
/// the number of sandboxes per CPU that were placed on the node since its last report.
const COLD: f64 = 0.2;
const BUSY: f64 = 0.25;
const CROWDED: f64 = 0.2;
/// A node that lacks this many bytes of layers gets half of [`COLD`] added to its cost.
const HALF_COLD: f64 = (64 << 20) as f64;
/// Divide a sandbox's memory size by this number to get how much host memory it is expected to use.
const OVERCOMMIT: u64 = 4;

pub(crate) struct Placer {
    /// The nodes, indexed by number. A node that leaves is replaced by `None`, so that the others keep their
    /// numbers.
    nodes: Vec<Option<Node>>,
    numbers: HashMap<String, usize>,
    /// For each layer, the numbers of the nodes that have it or are about to fetch it.
    holders: HashMap<u64, Vec<usize>>,
    placed: Mark,
    random: Rng,
}

/// A logical timestamp: the number of sandboxes that had been placed at some moment.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Mark(u64);

#[derive(Default)]
struct Node {
    id: String,
    load: Load,
    /// Describes the node's host and engine. There is one entry for each version of the engine that the node has.
    provenances: Vec<Provenance>,
    format_version: u32,
    peer_address: Option<String>,
    /// The layers that the node has reported.
    announced: HashSet<u64>,
    /// The reported layers, plus the layers of the sandboxes that have been placed on the node since.
    layers: HashSet<u64>,
    /// The sandboxes placed on the node since its last report was requested, each with its memory size.
    pending: VecDeque<(Mark, u64)>,
    pending_memory: u64,
}

/// How well a node suits a sandbox. The variants are ordered from best to worst.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Fit {
    Fits,
    /// The node seems to have no room, but is still worth trying. Its report may be out of date, and if not,
    /// its refusal tells the client which limit was reached.
    Full,
    /// The node's engine may refuse to restore the snapshot.
    Doubtful,
    Incompatible,
}

impl Node {
    fn can_restore(&self, origin: &Provenance) -> Fit {
        match self.provenances.iter().find(|own| own.objection_to(origin).is_none()) {
            None => Fit::Incompatible,
            Some(own) if own.doubts(origin) => Fit::Doubtful,
            Some(_) => Fit::Fits,
        }
    }

    fn rate(&self, need: &Need) -> (Fit, f64) {
        let load = &self.load;
        let memory = need.machine.map_or(0, |it| it.memory_bytes());
        let running = u64::from(load.running) + self.pending.len() as u64 + u64::from(memory > 0);
        let added = self.pending_memory + memory;
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let promised = load.promised_memory + added;
        let of_limits = f64::max(
            load.max_running.map_or(0.0, |most| share(running, most.into())),
            load.max_promised_memory.map_or(0.0, |most| share(promised, most)),
        );
        let expected = added / OVERCOMMIT;
        let used = load.memory.saturating_sub(load.free_memory);
        // Count promised memory even while it is unused, because guests use more of theirs over time.
        let of_host =
            share(used + expected, load.memory).max(share(promised / OVERCOMMIT, load.memory));

        let has_room =
            memory == 0 || load.has_room && of_limits <= 1.0 && expected <= load.free_memory;
        let fit = match need.provenance.as_ref().map_or(Fit::Fits, |it| self.can_restore(it)) {
            _ if need.format_version > self.format_version => Fit::Incompatible,
            Fit::Fits if !has_room => Fit::Full,
            fit => fit,
        };
        let lacking = need.layers.iter().filter(|it| !self.layers.contains(&it.key));
        let lacking = lacking.map(|it| it.size as f64).sum::<f64>();
        let cost = of_limits.max(of_host)
            + COLD * lacking / (lacking + HALF_COLD)
            + BUSY * f64::from(load.busy)
            + CROWDED * share(self.pending.len() as u64, load.cpus.into());
        (fit, cost)
    }
}

impl Placer {
    pub(crate) fn new(random: Rng) -> Self {
        Self {
            nodes: Default::default(),
            numbers: Default::default(),
            holders: Default::default(),
            placed: Mark(0),
            random,
        }
    }

    /// Returns the current mark. Take it before asking a node for its report, and pass it to
    /// [`report`](Self::report).
    pub(crate) fn mark(&self) -> Mark {
        self.placed
    }

    pub(crate) fn len(&self) -> usize {
        self.numbers.len()
    }

    /// Records a node's report, which is taken to include every sandbox that was placed up to `mark`.
    pub(crate) fn report(
        &mut self,
        id: &str,
        mark: Mark,
        load: Load,
        inventory: Option<Inventory>,
    ) {
        let number = self.numbers.get(id).copied().unwrap_or_else(|| self.add(id));
        let node = self.nodes[number].as_mut().expect("a number has a node");
        node.load = load;
        while let Some((_, memory)) = node.pending.pop_front_if(|(placed, _)| *placed <= mark) {
            node.pending_memory -= memory;
        }
        if let Some(Inventory { provenance, others, format_version, layers, peer_address }) =
            inventory
        {
            node.provenances = [provenance].into_iter().chain(others).collect();
            node.format_version = format_version;
            node.peer_address = peer_address;
            node.announced = layers.into_iter().collect();
            let announced = node.announced.clone();
            let gone = &node.layers - &node.announced;
            self.forget_layers(number, gone);
            self.note_layers(number, announced);
        }
    }

    fn add(&mut self, id: &str) -> usize {
        let number = self.nodes.iter().position(Option::is_none).unwrap_or_else(|| {
            self.nodes.push(None);
            self.nodes.len() - 1
        });
        self.nodes[number] = Some(Node { id: id.to_owned(), ..Node::default() });
        self.numbers.insert(id.to_owned(), number);
        number
    }

    pub(crate) fn remove(&mut self, id: &str) {
        let Some(number) = self.numbers.remove(id) else { return };
        let layers = self.nodes[number].take().map(|node| node.layers);
        self.forget_layers(number, layers.unwrap_or_default());
    }

    fn note_layers(&mut self, number: usize, keys: impl IntoIterator<Item = u64>) {
        let Some(node) = &mut self.nodes[number] else { return };
        for key in keys.into_iter().filter(|key| node.layers.insert(*key)) {
            self.holders.entry(key).or_default().push(number);
        }
    }

    fn forget_layers(&mut self, number: usize, keys: HashSet<u64>) {
        for key in keys {
            self.nodes[number].iter_mut().for_each(|node| _ = node.layers.remove(&key));
            let holders = self.holders.entry(key).or_default();
            holders.retain(|holder| *holder != number);
            if holders.is_empty() {
                self.holders.remove(&key);
            }
        }
    }

    /// Chooses a node that is not in `tried`. If no node fits, it chooses the one that comes closest, so `None`
    /// means that no untried node is left. The sandbox is then counted in the chosen node's load.
    pub(crate) fn place(&mut self, need: &Need, tried: &[String]) -> Option<String> {
        let mut drawn =
            Vec::from_iter((0..DRAWN).filter_map(|_| self.random.choice(0..self.nodes.len())));
        for holders in need.layers.iter().filter_map(|layer| self.holders.get(&layer.key)) {
            drawn.extend((0..DRAWN_PER_LAYER).filter_map(|_| self.random.choice(holders)));
        }
        // In a small cluster, rate every node. That is cheap, and a random draw would often miss the best node.
        if self.nodes.len() <= DRAWN {
            drawn.extend(0..self.nodes.len());
        }
        let best = self.best(drawn, need, tried).filter(|(_, fit)| *fit == Fit::Fits);
        let (number, _) = best.or_else(|| self.best(0..self.nodes.len(), need, tried))?;

        self.placed.0 += 1;
        self.note_layers(number, need.layers.iter().map(|layer| layer.key));
        let node = self.nodes[number].as_mut()?;
        if let Some(machine) = need.machine {
            node.pending.push_back((self.placed, machine.memory_bytes()));
            node.pending_memory += machine.memory_bytes();
        }
        Some(node.id.clone())
    }

    fn best(
        &self,
        numbers: impl IntoIterator<Item = usize>,
        need: &Need,
        tried: &[String],
    ) -> Option<(usize, Fit)> {
        let rate = |number: usize| {
            let node = self.nodes[number].as_ref().filter(|node| !tried.contains(&node.id))?;
            Some((node.rate(need), number))
        };
        let better = |best: ((Fit, f64), usize), next: ((Fit, f64), usize)| {
            if next.0 < best.0 { next } else { best }
        };
        numbers.into_iter().filter_map(rate).reduce(better).map(|((fit, _), number)| (number, fit))
    }

    /// Returns the addresses of a few random nodes, other than `except`, that have reported the layer `key`.
    pub(crate) fn peers(&mut self, key: u64, except: &str) -> Vec<String> {
        let holders =
            self.holders.get(&key).into_iter().flatten().filter_map(|it| self.nodes[*it].as_ref());
        let holders = holders.filter(|node| node.id != except && node.announced.contains(&key));
        let mut addresses = Vec::from_iter(holders.filter_map(|node| node.peer_address.as_ref()));
        self.random.shuffle(&mut addresses);
        addresses.into_iter().take(PEERS).cloned().collect()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use orchestrator::Layer;
    use vmm::{EngineInfo, Machine};

    use super::*;

    pub(crate) fn on(engine: &str) -> Provenance {
        Provenance::of_this_host(EngineInfo::new(engine, "1.0.0", false))
    }

    /// Returns the load of a node that can run `most` sandboxes, and has a GiB of memory for each.
    pub(crate) fn load(running: u32, most: u32, cpus: u32) -> Load {
        let mut load = Load::default();
        load.running = running;
        load.max_running = Some(most);
        load.memory = u64::from(most) << 30;
        load.free_memory = u64::from(most) << 30;
        load.cpus = cpus;
        load.has_room = true;
        load
    }

    fn placer(nodes: &[(&str, u32, &str, &[u64])]) -> Placer {
        let mut placer = Placer::new(Rng::with_seed(1));
        for (id, running, engine, layers) in nodes {
            let layers = layers.iter().copied().collect();
            let peer_address = Some(format!("at {id}"));
            let inventory = Inventory {
                provenance: on(engine),
                others: Vec::new(),
                format_version: 1,
                layers,
                peer_address,
            };
            placer.report(id, placer.mark(), load(*running, 100, 8), Some(inventory));
        }
        placer
    }

    fn need(engine: &str) -> Need {
        let mut need = Need::default();
        need.machine = Some(Machine::new(1, 512));
        need.provenance = Some(on(engine));
        need.layers = vec![Layer { key: 7, size: 1 << 30 }];
        need
    }

    #[test]
    fn a_node_with_the_layers_is_chosen_until_it_is_much_fuller() {
        for (running, chosen) in [(10, "warm"), (30, "cold")] {
            let mut placer = placer(&[("cold", 0, "qemu", &[]), ("warm", running, "qemu", &[7])]);
            assert_eq!(placer.place(&need("qemu"), &[]).unwrap(), chosen);
        }
    }

    #[test]
    fn a_full_node_that_can_restore_comes_before_an_empty_one_that_cannot() {
        let mut placer = placer(&[("other", 0, "qemu", &[7]), ("full", 100, "firecracker", &[])]);
        assert_eq!(placer.place(&need("firecracker"), &[]).unwrap(), "full");
        assert_eq!(placer.place(&need("firecracker"), &["full".into()]).unwrap(), "other");
        assert_eq!(placer.place(&need("firecracker"), &["full".into(), "other".into()]), None);
    }

    #[test]
    fn a_snapshot_goes_to_a_node_that_reads_its_format() {
        let mut placer = placer(&[("old", 0, "qemu", &[7]), ("new", 90, "qemu", &[])]);
        placer.nodes[1].as_mut().unwrap().format_version = 2;
        let mut need = need("qemu");
        need.format_version = 2;
        assert_eq!(placer.place(&need, &[]).unwrap(), "new");
    }

    #[test]
    fn a_burst_between_two_reports_is_spread() {
        let mut placer =
            placer(&[("a", 0, "qemu", &[7]), ("b", 5, "qemu", &[]), ("c", 5, "qemu", &[])]);
        let chosen = Vec::from_iter((0..60).map(|_| placer.place(&need("qemu"), &[]).unwrap()));
        for id in ["a", "b", "c"] {
            assert!(
                (18..=22).contains(&chosen.iter().filter(|it| *it == id).count()),
                "{chosen:?}"
            );
        }
    }

    #[test]
    fn only_a_node_that_has_announced_a_layer_and_is_still_here_is_a_peer_for_it() {
        let mut placer =
            placer(&[("a", 90, "qemu", &[7]), ("b", 90, "qemu", &[7]), ("c", 0, "qemu", &[])]);
        assert_eq!(placer.place(&need("qemu"), &[]).unwrap(), "c");
        assert_eq!(placer.peers(7, "a"), ["at b"]);
        placer.remove("b");
        assert_eq!(placer.peers(7, "d"), ["at a"]);
    }
}
