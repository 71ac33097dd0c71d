//! The grammar of the commands for volumes.

use std::path::PathBuf;

use api_types::NewMount;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};

use super::mebibytes;

#[derive(Subcommand)]
pub(crate) enum Volume {
    /// Create a volume, and print its name
    Create(NewVolume),
    /// List volumes
    List,
    /// Show a volume's details
    Inspect {
        /// The volume
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Delete volumes for good
    Delete {
        /// The volumes
        #[arg(value_name = "NAME", required = true, value_parser = NonEmptyStringValueParser::new())]
        names: Vec<String>,
    },
    /// Copy a file or folder into a volume
    Upload {
        /// The volume
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// The file or folder. A path that ends in /. stands for the folder's contents
        local: PathBuf,
        /// The copy's path in the volume, or a folder to put it in
        #[arg(default_value = "/")]
        remote: String,
    },
    /// Copy a file or folder out of a volume
    Download {
        /// The volume
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// The file or folder in the volume
        remote: String,
        /// The copy's path, or a folder to put it in
        #[arg(default_value = ".")]
        local: PathBuf,
    },
    /// Mount a volume read-only in a running sandbox
    Attach {
        /// The sandbox
        id: String,
        /// The volume, and where to mount it
        #[arg(value_name = "NAME:PATH", value_parser = mount)]
        mount: NewMount,
    },
    /// Make every later mount of a volume read-only
    Protect {
        /// The volume
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// Let a sandbox write to it again
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Args)]
pub(crate) struct NewVolume {
    /// Its name: letters, digits, - and _
    pub(crate) name: String,
    /// The size of an empty volume, in MiB, or as in 512M, 100G or 1T. Only what is written takes space [default: 16G]
    #[arg(long = "size", value_name = "SIZE", value_parser = mebibytes, group = "source")]
    pub(crate) size_mib: Option<u32>,
    /// Start as a clone of this volume
    #[arg(long, value_name = "NAME", group = "source")]
    pub(crate) from_volume: Option<String>,
    /// Start with the files of this image, which is pulled unless the server has it
    #[arg(long, value_name = "IMAGE", group = "source")]
    pub(crate) from_image: Option<String>,
    /// Start as a clone of the volume that a sandbox has at a path
    #[arg(long, value_name = "ID:PATH", value_parser = place, group = "source")]
    pub(crate) from_sandbox: Option<(String, String)>,
    /// Make every mount of it read-only. Uploads can still fill it
    #[arg(long)]
    pub(crate) read_only: bool,
}

/// Parses `NAME:PATH` or `NAME:PATH:ro`.
pub(super) fn mount(text: &str) -> Result<NewMount, &'static str> {
    let without_flag = text.strip_suffix(":ro");
    let mut mount = NewMount::default();
    (mount.name, mount.path) = place(without_flag.unwrap_or(text))?;
    mount.read_only = without_flag.map(|_| true);
    if mount.path.contains(':') {
        return Err("expected nothing but :ro after the path");
    }
    Ok(mount)
}

fn place(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once(':').filter(|(name, _)| !name.is_empty());
    let (name, path) = parts.ok_or("expected a colon and a path after the name")?;
    // A shell's completion ends a folder's name with a slash.
    let path = path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path);
    Ok((name.to_owned(), path.to_owned()))
}
