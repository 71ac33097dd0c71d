//! Start-up scripts for login shells. The SDKs run every command in a login shell.
//!
//! Debian, Ubuntu, Alpine, Fedora and Arch all run the scripts in `/etc/profile.d`, in name order.

/// The variable that carries the `PATH` that a sandbox or a command was given, until a login shell restores
/// `PATH` from it.
pub(crate) const GIVEN_PATH: &str = "AENV_GIVEN_PATH";

/// A script that makes a login shell read `~/.bashrc`, where many images set up their environment. It also
/// sets `PS1`, because most such files return at once if there is no prompt.
const READ_BASHRC: &str = r#"# Written at boot. Has a login bash read ~/.bashrc once, even for a single command.
if [ -n "${BASH_VERSION-}" ] && [ -f ~/.bashrc ]; then
  : "${PS1=\\$ }"
  aenv_text=
  for aenv_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ -r "$aenv_file" ] && { read -r -d '' aenv_text <"$aenv_file" || :; break; }
  done
  case $aenv_text in
    *.bashrc*) unset aenv_file aenv_text ;;
    *) unset aenv_file aenv_text; . ~/.bashrc ;;
  esac
fi
"#;

/// Each script's path and text.
pub(crate) fn scripts() -> [(&'static str, String); 2] {
    // Most images' `/etc/profile` resets `PATH`, so this script restores it. The script runs first, so
    // anything that the image's own scripts add to `PATH` afterwards is kept.
    let restore_path = format!(
        "# Written at boot. Restores the PATH that the sandbox or the command was given.\n\
         if [ -n \"${{{GIVEN_PATH}+set}}\" ]; then\n  \
           export PATH=\"${GIVEN_PATH}\"\n  \
           unset {GIVEN_PATH}\n\
         fi\n"
    );
    [
        ("/etc/profile.d/00-aenv-path.sh", restore_path),
        ("/etc/profile.d/zz-aenv-bashrc.sh", READ_BASHRC.into()),
    ]
}
