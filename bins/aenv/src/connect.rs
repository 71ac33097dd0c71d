//! `aenv connect`: a login shell in a sandbox, on this terminal.
//!
//! The terminal is in raw mode while the shell runs, so Ctrl-C and similar keys go to the guest. However the
//! shell or the connection ends, the terminal is restored before anything else is done or printed.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use aenv_client::{Client, Command, Error, Process, TerminalSize};
use anyhow::{Context, Result, ensure};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::exec::{relay_input, relay_output};
use crate::supervise::{Ending, supervise};

/// The `TERM` that the shell gets. Nearly every terminal is compatible with it, and the guest may have no
/// terminfo entry for the user's real terminal.
const TERM: &str = "xterm-256color";
/// Escape sequences that reset what an interrupted program may have left enabled: the alternate screen, mouse
/// reporting, bracketed paste, a hidden cursor and colours.
const RESET_MODES: &[u8] = b"\x1b[?1047l\x1b[?1000;1002;1003;1006l\x1b[?2004l\x1b[?25h\x1b[m\n";

pub(crate) async fn run(client: &Client, id: &str, user: Option<String>) -> Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal(),
        "standard input is not a terminal\nTo feed a shell a script, run `aenv exec -i ID bash`."
    );
    // Catch SIGWINCH before the size is first read, so that no resize is missed.
    let resizes = signal(SignalKind::window_change()).context("cannot catch signals")?;
    let mut shell =
        Command::new(["sh", "-c", "command -v bash >/dev/null && exec bash --login; exec sh -l"]);
    shell.user = user;
    shell.terminal = Some(size());
    shell.skip_login = true;
    shell.env.insert("TERM".into(), TERM.into());

    supervise(client, id, shell, async |process, events| {
        let mut raw = RawMode::enter().context("cannot set up the terminal")?;
        let ending = tokio::select! {
            ending = relay_output(events) => ending,
            Err(error) = relay_input(process) => Err(error),
            Err(error) = relay_size(process, resizes) => Err(error),
        };
        raw.cut_off = !matches!(ending, Ok(Ending::Exited(0..128)));
        ending
    })
    .await
}

async fn relay_size(process: &Process, mut resizes: Signal) -> Result<()> {
    while resizes.recv().await.is_some() {
        match process.resize(size()).await {
            // An error from envd is ignored: the shell may just have exited, and its status is on the way.
            Ok(()) | Err(Error::Envd(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Returns the terminal's size, or 80 by 24 if the terminal does not report one, as on a serial line.
fn size() -> TerminalSize {
    match tcgetwinsize(io::stdin()) {
        Ok(it) if it.ws_col > 0 && it.ws_row > 0 => {
            TerminalSize { cols: it.ws_col, rows: it.ws_row }
        }
        _ => TerminalSize { cols: 80, rows: 24 },
    }
}

/// Keeps the terminal in raw mode. Dropping this value restores the terminal's earlier settings.
struct RawMode {
    before: Termios,
    cut_off: bool,
}

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { before, cut_off: true })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // These fail only if the terminal has gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
        if self.cut_off && io::stdout().is_terminal() {
            let _ = io::stdout().write_all(RESET_MODES);
        }
    }
}
