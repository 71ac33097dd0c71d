//! Tests that the manual's tables of commands, flags and settings match the code.

use std::collections::{BTreeMap, BTreeSet};

use clap::CommandFactory;

use super::tests::resolve;
use super::{File, Flags};
use crate::Arguments;

const CONFIGURATION: &str = include_str!("../../../../docs/configuration.md");
const SERVER: &str = include_str!("../../../../docs/server.md");

/// Returns the rows of every table whose first column is titled `column`, each as its section's heading and
/// its cells.
fn rows<'a>(page: &'a str, column: &str) -> Vec<(&'a str, Vec<&'a str>)> {
    let mut heading = "";
    let mut is_wanted = false;
    let mut rows = Vec::new();
    for line in page.lines() {
        heading = line.strip_prefix("## ").unwrap_or(heading);
        match line.strip_prefix("| ").map(|row| Vec::from_iter(row.split('|').map(str::trim))) {
            Some(cells) if is_wanted => rows.push((heading, cells)),
            Some(cells) => is_wanted = cells[0] == column,
            None => is_wanted &= line.starts_with("|-"),
        }
    }
    rows
}

/// Returns the text between the backticks, if the whole cell is one code span.
fn code(cell: &str) -> Option<&str> {
    cell.strip_prefix('`')?.strip_suffix('`').filter(|text| !text.contains('`'))
}

/// Returns each setting in the manual, with its default if that is a literal value and not a description.
fn documented() -> BTreeMap<String, Option<&'static str>> {
    let setting = |(heading, cells): (&str, Vec<&'static str>)| {
        let table = code(heading).map(|it| format!("{}.", it.trim_matches(['[', ']'])));
        (table.unwrap_or_default() + code(cells[0]).unwrap(), code(cells[1]))
    };
    rows(CONFIGURATION, "Key").into_iter().map(setting).collect()
}

/// Returns the whole configuration that results from the settings file `text`, as a string to compare.
fn effect(text: &str) -> String {
    let mut settings = resolve(text, Flags::default()).1.unwrap();
    let api = settings.api_options(String::new(), 1);
    let cluster = settings.cluster.options("");
    let config = settings.node.config().unwrap();
    let connections = settings.node.max_connections();
    let api = (api.on_timeout, api.retention, api.idle_timeout, api.max_connections_per_sandbox);
    let times = [cluster.lease, cluster.restart, cluster.abandon_after, cluster.keep_receipts];
    let cluster = (cluster.name, cluster.etcd, settings.cluster.peers, times);
    (settings.node, settings.cluster) = Default::default();
    format!("{:?}", (settings, config, connections, api, cluster))
}

#[test]
fn the_manual_has_every_setting_and_no_other() {
    assert_eq!(BTreeSet::from_iter(documented().into_keys()), BTreeSet::from_iter(File::names()));
}

#[test]
fn each_default_in_the_manual_is_the_servers() {
    let defaults = effect("");
    let values = Vec::from_iter(documented().into_iter().filter_map(|(key, it)| Some((key, it?))));
    assert!(values.len() > 30);
    for (name, value) in values {
        assert_eq!(effect(&format!("{name} = {value}")), defaults, "{name}");
        if let Ok(number) = value.parse::<u32>() {
            assert_ne!(effect(&format!("{name} = {}", number + 1)), defaults, "{name}");
        }
    }
}

#[test]
fn the_manual_has_every_command_and_flag_and_no_other() {
    let server = Arguments::command();
    let commands = Vec::from_iter(server.get_subcommands().filter(|it| !it.is_hide_set()));
    let listed = rows(SERVER, "Command").into_iter().filter_map(|(_, cells)| code(cells[0]));
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(commands.iter().map(|it| it.get_name())));

    let flags = commands.iter().flat_map(|it| it.get_arguments()).filter_map(|flag| {
        Some((flag.get_long()?, flag.get_env().and_then(|variable| variable.to_str())))
    });
    let listed = rows(CONFIGURATION, "Flag").into_iter().filter_map(|(_, cells)| {
        Some((code(cells[0])?.strip_prefix("--")?.split([' ', '[']).next()?, code(cells[1])))
    });
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(flags));
}
