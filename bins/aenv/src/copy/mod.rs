//! `aenv upload` and `aenv download`. Each copy is one tar stream, which `tar` reads or writes in the guest.
//!
//! Unlike envd's file calls, tar carries modes, links and names that are not UTF-8, and needs no round trip
//! for each file. The local side runs on a blocking thread, with a short queue of chunks between it and the
//! network.

pub(crate) mod pack;
mod pipe;
mod unpack;
pub(crate) mod volume;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};
use std::process::ExitCode;

use aenv_client::{Client, Command, Error, Event, Events, Process};
use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc::{Receiver, channel};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::args::{Download, Upload, User};
use crate::exec::CHUNK;
use crate::supervise::{Ending, supervise};
use crate::tables::printable;

/// How many chunks may wait between the disk and the network.
const BACKLOG: usize = 4;
/// How many bytes of the guest's standard error are kept for the error message.
const MAX_STDERR: usize = 4096;

/// The script that receives an upload in the guest. `$1` is the destination, and `$2` is its parent folder. The
/// script prints one letter for what `$1` is: `d` (folder), `f` (file), `o` (other) or `n` (nothing). Then it
/// unpacks its standard input into `$1` if that is a folder, or else into `$2`.
///
/// `$3` is the name that the copy takes in a folder. tar removes a file before it writes the new one. So if
/// there is anything to replace, tar starts only once the whole archive has arrived and is known to fit.
const RECEIVE: &str = r#"
target=$1 folder=$2
if [ -d "$1" ]; then printf d; target=$1/$3 folder=$1
elif [ -f "$1" ]; then printf f
elif [ -e "$1" ]; then printf o
else printf n; fi
if [ -e "$target" ]; then
    spool=$(mktemp) && exec 3>"$spool" 4<"$spool" && rm -- "$spool" && cat >&3 || exit
    read -r blocks block_size < <(stat -fc '%a %S' -- "$folder")
    if (( $(stat -Lc %s /proc/self/fd/4) > blocks * block_size )); then
        echo "No space left on device: the disk must hold this upload twice" >&2
        exit 1
    fi
    exec <&4
fi
exec tar -xpf - --no-same-owner --keep-directory-symlink --no-unquote --directory="$folder""#;

/// The script that sends a download from the guest. It prints one line, and then an archive of the path `$1`.
/// The line holds the size of `$1` in bytes if `$2` is `true`, and is empty otherwise.
const SEND: &str = r#"
size=; if "$2"; then size=$(du -sbl -- "$1" 2>/dev/null); fi
echo "${size%%[!0-9]*}"
exec tar -cPf - --format=gnu --hard-dereference --no-unquote -- "$1""#;

pub(crate) async fn upload(client: &Client, args: Upload) -> Result<ExitCode> {
    let Upload { id, local, remote, user } = args;
    let source = pack::check_source(&local)?;
    let (parent, new_name) = split_last(&remote);
    // If the source has no name of its own, the script treats the target folder itself as what may be replaced.
    let name_in_folder = own_name(&local).and_then(OsStr::to_str).unwrap_or_default();
    let command = script(RECEIVE, &[&remote, &parent, name_in_folder], user, true);

    supervise(client, &id, command, async |process, events| {
        let mut tar = GuestTar { events, stderr: Vec::new() };
        let name = PathBuf::from(match tar.output().await?.as_deref() {
            Some(b"d") => own_name(&local).unwrap_or_default(),
            Some(b"n") if source.is_dir() => new_name.as_ref(),
            Some(b"f" | b"n") if !source.is_dir() && !remote.ends_with('/') => new_name.as_ref(),
            Some(b"o") => bail!("{remote:?} is neither a file nor a folder in the sandbox"),
            _ => bail!("{remote:?} is not a folder in the sandbox"),
        });
        let (backlog, packing) = pack_in_background(local, name);
        let send = async {
            let whole = feed(process, backlog).await?;
            if whole {
                packing.await??;
            }
            // tar may have exited already, because it failed or saw the end of the archive.
            taken(process.close_stdin().await).map(|_| whole)
        };
        let (whole, ()) = tokio::try_join!(send, tar.finish())?;
        // tar's success is not enough: it accepts an archive that is cut off between two entries.
        ensure!(whole, "the sandbox took only a part of the upload");
        Ok(Ending::Exited(0))
    })
    .await
}

/// Splits a path in a guest into its folder and its last part.
fn split_last(remote: &str) -> (String, &str) {
    match remote.trim_end_matches('/').rsplit_once('/') {
        Some((parent, name)) => (format!("{parent}/"), name),
        None => (".".to_owned(), remote.trim_end_matches('/')),
    }
}

/// Starts to pack `local` under `name`, and shows the progress. Returns the archive's chunks, and the task that makes them.
fn pack_in_background(
    local: PathBuf,
    name: PathBuf,
) -> (Receiver<Vec<u8>>, JoinHandle<Result<()>>) {
    let bar = progress_bar();
    let (chunks, backlog) = channel(BACKLOG);
    let packing = spawn_blocking(move || {
        if !bar.is_hidden() {
            bar.set_length(pack::size(&local));
        }
        let mut stream = BufWriter::with_capacity(CHUNK, bar.wrap_write(pipe::Writer(chunks)));
        pack::pack(&local, &name, &mut stream, &bar)?;
        Ok(stream.flush()?)
    });
    (backlog, packing)
}

/// Sends the chunks to the process's standard input. Returns false if the process stopped reading early.
async fn feed(process: &Process, mut chunks: Receiver<Vec<u8>>) -> Result<bool> {
    while let Some(chunk) = chunks.recv().await {
        if !taken(process.write(chunk).await)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn taken(input: Result<(), Error>) -> Result<bool> {
    match input {
        Err(Error::Envd(_)) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

pub(crate) async fn download(client: &Client, args: Download) -> Result<ExitCode> {
    let Download { id, mut remote, local, user } = args;
    let target = local_target(&remote, local)?;
    if remote.ends_with('/') {
        // A trailing slash asks to follow a link, but tar would drop the slash. So end the path with `/.`,
        // which tar keeps.
        remote.push('.');
    }
    let progress = progress_bar();
    let command = script(SEND, &[&remote, &(!progress.is_hidden()).to_string()], user, false);

    supervise(client, &id, command, async move |_, events| {
        let mut tar = GuestTar { events, stderr: Vec::new() };
        let (chunks, backlog) = channel(BACKLOG);
        let bar = progress.clone();
        let unpacking = spawn_blocking(move || {
            let mut stream = pipe::Reader::new(backlog);
            if let Some(size) = stream.number()? {
                bar.set_length(size);
            }
            unpack::unpack(bar.wrap_read(stream), &target, 0o777, &bar)
        });
        let received = async move {
            while let Some(chunk) = tar.output().await? {
                if chunks.send(chunk).await.is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        // Report the guest's failure first. If the archive is also truncated, that failure is the cause.
        let (received, unpacked) = tokio::join!(received, unpacking);
        received.and(unpacked?).map(|()| Ending::Exited(0))
    })
    .await
}

/// Returns the path that a download of `remote` to `local` is written to.
fn local_target(remote: &str, local: PathBuf) -> Result<PathBuf> {
    Ok(match (fs::metadata(&local), own_name(remote.as_ref())) {
        (Ok(it), Some(name)) if it.is_dir() => local.join(name),
        (Ok(it), None) if it.is_dir() => fs::canonicalize(&local)?,
        (Ok(it), _) if !it.is_file() => bail!("{local:?} is neither a file nor a folder"),
        _ => local,
    })
}

/// Returns the name that a copy of `path` takes inside a folder. The root, and a path that ends in `.` or
/// `..`, have no name: they stand for the folder's contents.
fn own_name(path: &Path) -> Option<&OsStr> {
    let text = path.to_string_lossy();
    let last = text.rsplit(is_separator).find(|part| !part.is_empty());
    if last == Some(".") { None } else { path.file_name() }
}

fn script(text: &str, arguments: &[&str], user: User, stdin: bool) -> Command {
    let mut command = Command::new([&["bash", "-c", text, "bash"], arguments].concat());
    command.user = user.name;
    command.stdin = stdin;
    command.skip_login = true;
    command.env.insert("TAR_OPTIONS".into(), String::new());
    command
}

/// Makes a progress bar, which is shown only if standard error is a terminal.
fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let style = style.expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Reads the output and the exit status of the `tar` in the guest.
struct GuestTar<'a> {
    events: &'a mut Events,
    stderr: Vec<u8>,
}

impl GuestTar<'_> {
    /// Returns the next chunk of standard output, or `None` once tar has exited successfully. Any other exit
    /// status is an error, which quotes tar's standard error.
    async fn output(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            match self.events.next().await? {
                Some(Event::Stdout(bytes)) => return Ok(Some(bytes)),
                Some(Event::Stderr(bytes)) => {
                    self.stderr.extend(bytes);
                    self.stderr.truncate(MAX_STDERR);
                }
                Some(Event::Exit(0)) | None => return Ok(None),
                Some(Event::Exit(status)) => {
                    let said = String::from_utf8_lossy(&self.stderr);
                    let said: String = said.lines().map(|it| printable(it) + "\n").collect();
                    bail!(
                        "the copy failed in the sandbox with status {status}\n{}",
                        said.trim_end()
                    );
                }
                Some(_) => {}
            }
        }
    }

    async fn finish(&mut self) -> Result<()> {
        while self.output().await?.is_some() {}
        Ok(())
    }
}
