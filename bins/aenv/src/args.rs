//! The command line's grammar. Scripts depend on these names.

mod images;

use std::path::PathBuf;

use api_types::State;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;

pub(crate) use self::images::{Build, Pull, Shape, Template};
use crate::output::Format;

/// Start, use, pause and fork AgentENV sandboxes.
#[derive(Parser)]
#[command(version, after_help = "An ID may be shortened to any start that no other id has.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) server: Server,
    /// Print for people or for scripts
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table")]
    #[arg(help_heading = "Global options")]
    pub(crate) output: Format,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Server {
    /// The server [default: the saved one, else http://127.0.0.1:8000]
    #[arg(long, global = true, env = "AENV_URL")]
    pub(crate) url: Option<String>,
    /// Its key. Other users can see a flag, so prefer the variable or `aenv auth`
    #[arg(long, global = true, value_name = "KEY", env = "AENV_API_KEY", hide_env_values = true)]
    pub(crate) api_key: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Check a server's URL and key, and save them
    ///
    /// The key comes from AENV_API_KEY, else from standard input or a hidden prompt.
    Auth,
    /// Start a sandbox, and print its id
    Start(Start),
    /// List sandboxes or snapshots, newest first
    List(List),
    /// Run a command in a sandbox, and exit with its status
    Exec(Exec),
    /// Open a shell in a sandbox on this terminal, and exit with its status
    Connect {
        /// The sandbox
        id: String,
        #[command(flatten)]
        user: User,
    },
    /// Copy a file or folder into a sandbox
    Upload(Upload),
    /// Copy a file or folder out of a sandbox
    Download(Download),
    /// Show what was done to a sandbox, the commands that it ran, and its kernel's errors
    Logs {
        /// The sandbox
        id: String,
        /// Go on showing new entries, until it pauses or ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Set how much longer a sandbox runs
    Timeout {
        /// The sandbox
        id: String,
        /// From now, as in 300, 90s, 5m or 2h
        #[arg(value_parser = seconds)]
        time: u32,
    },
    /// Save sandboxes and stop their VMs
    Pause {
        /// The sandboxes
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        /// Save only their files, so that a resume boots them
        #[arg(long)]
        filesystem_only: bool,
    },
    /// Let paused sandboxes run on from where they were
    Resume {
        /// The sandboxes
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        #[command(flatten)]
        timeout: Timeout,
        /// Boot them from their disks, and give up their memory
        #[arg(long)]
        reboot: bool,
        #[command(flatten)]
        size: Size,
    },
    /// Start copies of a sandbox, and print their ids
    Fork {
        /// The sandbox
        id: String,
        /// How many copies
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Save a sandbox's state for `aenv start`, and print its name
    Snapshot {
        /// The sandbox
        id: String,
        /// NAME or NAME:TAG [default: a random name]
        name: Option<String>,
        /// Save only its files, so that each sandbox started from it boots
        #[arg(long)]
        filesystem_only: bool,
    },
    /// Give a sandbox the state of a snapshot, under the same id
    Rollback {
        /// The sandbox
        id: String,
        /// The snapshot, as NAME or NAME:TAG
        snapshot: String,
    },
    /// Draw which snapshots and sandboxes come of which, with each one's own size
    Tree,
    /// List the files that differ between two snapshots or sandboxes
    Diff(Diff),
    /// Make images into templates, from registries or local files
    Pull(Pull),
    /// Build a template from a Dockerfile, and print its name
    Build(Build),
    /// Publish a template's disk as an overlaybd image, which starts without a download
    Push {
        /// A template or a snapshot, as NAME or NAME:TAG
        template: String,
        /// The reference that it gets
        image: String,
    },
    /// List, tag and delete templates, and see their builds
    #[command(subcommand)]
    Template(Template),
    /// Free what nothing in the repository refers to
    Gc {
        /// Only say what would be freed
        #[arg(long)]
        dry_run: bool,
        /// Delete what is kept for this node, its paused sandboxes included. It must be gone for good
        #[arg(long, value_name = "NODE", conflicts_with = "dry_run")]
        forget_node: Option<String>,
    },
    /// Delete sandboxes or snapshots for good
    Delete {
        /// The sandboxes, or with --snapshot the snapshots' whole names
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        /// Delete snapshots instead
        #[arg(long)]
        snapshot: bool,
    },
    /// Print the variables that point an E2B SDK at the server: eval "$(aenv env)"
    Env,
    /// Print a shell's completion script: source <(aenv completion bash)
    Completion {
        /// The shell
        shell: Shell,
    },
}

#[derive(Args)]
pub(crate) struct User {
    /// Act as this user of the sandbox
    #[arg(short = 'u', long = "user", value_name = "USER")]
    pub(crate) name: Option<String>,
}

#[derive(Args)]
pub(crate) struct Timeout {
    /// How long to run, as in 300, 90s, 5m or 2h [default: 5m]
    #[arg(long = "timeout", value_name = "TIME", value_parser = seconds)]
    pub(crate) seconds: Option<u32>,
}

#[derive(Args)]
pub(crate) struct Size {
    /// Boot with this many vCPUs
    #[arg(long, value_name = "N")]
    pub(crate) cpus: Option<u32>,
    /// Boot with this much memory, as in 2048, 512M or 4G
    #[arg(long = "memory", value_name = "SIZE", value_parser = mebibytes)]
    pub(crate) memory_mib: Option<u32>,
}

#[derive(Args)]
pub(crate) struct Start {
    /// A template or a snapshot, as NAME or NAME:TAG, or a pulled image
    #[arg(default_value = "base")]
    pub(crate) template: String,
    /// Take TEMPLATE for an image, and pull it first unless it is there
    #[arg(long, requires = "template")]
    pub(crate) cold: bool,
    #[command(flatten)]
    pub(crate) timeout: Timeout,
    #[command(flatten)]
    pub(crate) size: Size,
    /// Boot the snapshot's disk, and leave its memory aside
    #[arg(long)]
    pub(crate) reboot: bool,
    /// What happens when the time is up [default: pause]
    #[arg(long, value_name = "ACTION")]
    pub(crate) on_timeout: Option<OnTimeout>,
    /// Set a variable for all of its commands
    #[arg(short, long, value_name = "K=V", value_parser = pair)]
    pub(crate) env: Vec<(String, String)>,
    /// Add a label, for `aenv list` to find it by
    #[arg(long, value_name = "K=V", value_parser = pair)]
    pub(crate) metadata: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum OnTimeout {
    Pause,
    Kill,
}

#[derive(Args)]
pub(crate) struct List {
    /// Only sandboxes in this state
    #[arg(long, value_parser = state())]
    pub(crate) state: Option<State>,
    /// Only sandboxes with this label
    #[arg(long, value_name = "K=V", value_parser = pair)]
    pub(crate) metadata: Vec<(String, String)>,
    /// List snapshots instead
    #[arg(long, conflicts_with_all = ["state", "metadata"])]
    pub(crate) snapshots: bool,
}

#[derive(Args)]
pub(crate) struct Diff {
    /// A snapshot's name, or else a sandbox
    pub(crate) from: String,
    /// Another
    pub(crate) to: String,
    /// Look only in this folder
    #[arg(default_value = "/")]
    pub(crate) path: String,
    /// Also read the files whose size and times are the same
    #[arg(long)]
    pub(crate) read_all: bool,
}

#[derive(Args)]
pub(crate) struct Exec {
    /// The sandbox
    pub(crate) id: String,
    /// The program and its arguments, which no shell splits or expands
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub(crate) argv: Vec<String>,
    /// Forward standard input
    #[arg(short, long)]
    pub(crate) interactive: bool,
    #[command(flatten)]
    pub(crate) user: User,
    /// Start in this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "K=V", value_parser = pair)]
    pub(crate) env: Vec<(String, String)>,
}

#[derive(Args)]
pub(crate) struct Upload {
    /// The sandbox
    pub(crate) id: String,
    /// What to copy. FOLDER/. stands for what is in the folder
    pub(crate) local: PathBuf,
    /// A folder to copy it into, or else the copy's path
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub(crate) remote: String,
    #[command(flatten)]
    pub(crate) user: User,
}

#[derive(Args)]
pub(crate) struct Download {
    /// The sandbox
    pub(crate) id: String,
    /// What to copy. FOLDER/. stands for what is in the folder
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub(crate) remote: String,
    /// A folder to copy it into, or else the copy's path
    pub(crate) local: PathBuf,
    #[command(flatten)]
    pub(crate) user: User,
}

fn state() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(["running", "paused"])
        .try_map(|name| serde_json::from_value::<State>(name.into()))
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn seconds(text: &str) -> Result<u32, &'static str> {
    let (count, unit) = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((text, 1));
    let count: u32 = count.parse().map_err(|_| "expected a time such as 300, 90s, 5m or 2h")?;
    count.checked_mul(unit).ok_or("that is too long")
}

fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let (count, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => Some(1),
        "g" | "gb" | "gib" => Some(1024),
        _ => None,
    };
    let size = count.parse().ok().zip(unit).and_then(|(count, unit)| u32::checked_mul(count, unit));
    size.ok_or("expected a size such as 2048, 512M or 4G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_whole_number_of_one_unit() {
        assert_eq!(["300", "90s", "5m", "2h"].map(seconds), [300, 90, 300, 7200].map(Ok));
        for text in ["", "m", "-1", "1.5h", "5ms", "1h30m", "9999999h"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_is_in_mebibytes_unless_it_says_otherwise() {
        assert_eq!(["768", "512M", "4G", "2GiB"].map(mebibytes), [768, 512, 4096, 2048].map(Ok));
        for text in ["", "G", "1.5G", "4T", "-1", "9999999G"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_pair_is_cut_at_its_first_equals_sign() {
        assert_eq!(pair("a=b=c"), Ok(("a".into(), "b=c".into())));
        assert!(pair("a").is_err() && pair("=b").is_err());
    }

    #[test]
    fn everything_from_the_program_on_is_the_commands() {
        let command = ["git", "-u", "--help", "--output", "json", "--", "x"];
        for before in [&["id", "-u", "root"][..], &["-u", "root", "id", "--"]] {
            let cli = Cli::try_parse_from([&["aenv", "exec"], before, &command].concat()).unwrap();
            let Command::Exec(exec) = cli.command else { panic!("not exec") };
            assert_eq!(exec.argv, command);
            assert_eq!(exec.user.name.as_deref(), Some("root"));
        }
    }
}
