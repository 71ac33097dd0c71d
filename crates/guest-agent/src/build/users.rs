//! Adds an account as `useradd --create-home` would. The image may not have that program.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, lchown};
use std::path::Path;

use super::place::make_folders;
use crate::accounts::Accounts;
use crate::error::{Context, Result, invalid};

/// The account that every E2B template has. It may use sudo without a password.
const SUDOER: &str = "user";

pub(super) fn add(identity: &str) -> Result<()> {
    let accounts = Accounts::load()?;
    let name = identity.split(':').next().unwrap_or_default();
    if accounts.identity(name).is_err() {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.is_empty() || name.starts_with(['-', '.']) || !name.chars().all(is_plain) {
            return Err(invalid(format!("{name:?} cannot be the name of an account")));
        }
        create(&accounts, name).doing(format_args!("add the account {name:?}"))?;
    }
    if name == SUDOER { allow_sudo().doing("allow sudo") } else { Ok(()) }
}

fn create(accounts: &Accounts, name: &str) -> io::Result<()> {
    let uid = accounts.free_id();
    let group = accounts.group_id(name);
    let gid = group.unwrap_or(uid);
    let home = format!("/home/{name}");
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::{home}:{shell}"), true)?;
    append("/etc/shadow", &format!("{name}:*::0:99999:7:::"), false)?;
    if group.is_none() {
        append("/etc/group", &format!("{name}:x:{gid}:"), true)?;
        append("/etc/gshadow", &format!("{name}:!::"), false)?;
    }
    make_folders(Path::new("/home"), None)?;
    make_folders(home.as_ref(), Some((uid, gid)))?;
    for file in fs::read_dir("/etc/skel").into_iter().flatten().flatten() {
        let copy = Path::new(&home).join(file.file_name());
        if file.path().is_file() && !copy.exists() {
            fs::copy(file.path(), &copy)?;
            lchown(copy, Some(uid), Some(gid))?;
        }
    }
    Ok(())
}

fn append(path: &str, line: &str, create: bool) -> io::Result<()> {
    if !create && !Path::new(path).exists() {
        return Ok(());
    }
    let is_unfinished = fs::read(path).is_ok_and(|old| old.last().is_some_and(|end| *end != b'\n'));
    let mut file = File::options().append(true).create(true).open(path)?;
    writeln!(file, "{}{line}", if is_unfinished { "\n" } else { "" })
}

/// Gives [`SUDOER`] passwordless sudo. This takes effect if the image has sudo, or once a build step installs
/// it.
fn allow_sudo() -> io::Result<()> {
    let path = Path::new("/etc/sudoers.d").join(SUDOER);
    if path.exists() {
        return Ok(());
    }
    make_folders(Path::new("/etc/sudoers.d"), None)?;
    let mut file = File::options().write(true).create_new(true).mode(0o440).open(path)?;
    writeln!(file, "{SUDOER} ALL=(ALL:ALL) NOPASSWD: ALL")
}
