//! Making a given `PATH` outlast a login shell, whose `/etc/profile` resets it on most images.
//!
//! The value travels in a second variable, and a script in `/etc/profile.d` puts it back. Debian,
//! Ubuntu, Alpine, Fedora and Arch all read that folder after the reset. The script's name sorts
//! first, so what the image's own scripts add to `PATH` is kept.

/// Holds the `PATH` that a sandbox or a command was given, until a login shell takes it.
pub(crate) const GIVEN_PATH: &str = "AENV_GIVEN_PATH";

pub(crate) const SCRIPT_PATH: &str = "/etc/profile.d/00-aenv-path.sh";

pub(crate) fn script() -> String {
    format!(
        "# Written at boot. Restores the PATH that the sandbox or the command was given.\n\
         if [ -n \"${{{GIVEN_PATH}+set}}\" ]; then\n  \
           export PATH=\"${GIVEN_PATH}\"\n  \
           unset {GIVEN_PATH}\n\
         fi\n"
    )
}
