//! Tests that the manual's table of commands matches the command line's grammar.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Command, CommandFactory};

use super::Cli;

const MANUAL: &str = include_str!("../../../../docs/cli.md");

/// The flags of each command, by its name, such as `template list`. Global flags are listed under `aenv`.
type Grammar = BTreeMap<String, BTreeSet<String>>;

fn collect(command: &Command, name: &str, grammar: &mut Grammar) {
    let flags = command.get_arguments().flat_map(|flag| {
        [flag.get_short().map(|it| format!("-{it}")), flag.get_long().map(|it| format!("--{it}"))]
    });
    if name == "aenv" || !command.is_subcommand_required_set() {
        grammar.insert(name.into(), flags.flatten().collect());
    }
    for inner in command.get_subcommands() {
        let name = format!("{name} {}", inner.get_name());
        collect(inner, name.trim_start_matches("aenv "), grammar);
    }
}

fn documented() -> Grammar {
    let table = MANUAL.lines().skip_while(|line| !line.starts_with("| Command | Flags |")).skip(2);
    let row = |line: &str| {
        let cells = Vec::from_iter(line.split('|').map(|cell| cell.split([' ', '`', ','])));
        let words = cells[1].clone().filter(|word| word.starts_with(char::is_lowercase));
        let flags = cells[2].clone().filter(|word| word.starts_with('-'));
        (Vec::from_iter(words).join(" "), flags.map(String::from).collect())
    };
    table.take_while(|line| line.starts_with('|')).map(row).collect()
}

#[test]
fn the_manual_has_every_command_with_its_flags_and_no_other() {
    let mut grammar = Grammar::new();
    let manual = documented();
    collect(&Cli::command(), "aenv", &mut grammar);
    for name in grammar.keys().chain(manual.keys()) {
        assert_eq!(manual.get(name), grammar.get(name), "{name}");
    }
}
