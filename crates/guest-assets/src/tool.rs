//! The host's programs that make the assets. They run without a terminal, and their output is shown only if
//! they fail.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::error::{Error, IoContext};

pub(crate) const CURL: Tool = Tool { name: "curl", package: "curl" };
pub(crate) const LDD: Tool = Tool { name: "ldd", package: "libc-bin" };
pub(crate) const MKE2FS: Tool = Tool { name: "mke2fs", package: "e2fsprogs" };
pub(crate) const MMDEBSTRAP: Tool = Tool { name: "mmdebstrap", package: "mmdebstrap" };
pub(crate) const SH: Tool = Tool { name: "sh", package: "dash" };
pub(crate) const TAR: Tool = Tool { name: "tar", package: "tar" };
pub(crate) const XZ: Tool = Tool { name: "xz", package: "xz-utils" };
pub(crate) const ZSTD: Tool = Tool { name: "zstd", package: "zstd" };
const UNSHARE: Tool = Tool { name: "unshare", package: "util-linux" };

/// The programs needed to compile a kernel. libelf's headers are needed too.
pub(crate) const COMPILERS: [Tool; 5] = [
    Tool { name: "bc", package: "bc" },
    Tool { name: "bison", package: "bison" },
    Tool { name: "flex", package: "flex" },
    Tool { name: "gcc", package: "gcc" },
    Tool { name: "make", package: "make" },
];

const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const TAIL_LINES: usize = 20;

/// A program, and the package to install if it is missing.
#[derive(Clone, Copy)]
pub(crate) struct Tool {
    name: &'static str,
    package: &'static str,
}

impl Tool {
    /// Returns a command for this tool, or fails if it is not installed. Call it early to make a step fail
    /// before its slow part.
    pub(crate) fn command(self) -> Result<Command, Error> {
        let path = env::var_os("PATH").unwrap_or_default();
        let program = env::split_paths(&path)
            .chain(["/usr/sbin".into(), "/sbin".into()])
            .filter(|dir| dir.is_absolute())
            .map(|dir| dir.join(self.name))
            .find(|program| program.is_file())
            .ok_or(Error::MissingTool { tool: self.name, package: self.package })?;
        let mut command = Command::new(program);
        // Pass the proxy variables on under their lower-case names, because apt reads only those.
        for name in ["http_proxy", "https_proxy", "no_proxy"] {
            let value = env::var_os(name).or_else(|| env::var_os(name.to_ascii_uppercase()));
            command.envs(value.map(|value| (name, value)));
        }
        Ok(command)
    }

    /// Runs `command` to its end and returns its standard output.
    pub(crate) fn run(self, command: &mut Command) -> Result<Vec<u8>, Error> {
        let output = command.env("LC_ALL", "C").stdin(Stdio::null()).output();
        let output = output.cannot("run", self.name.as_ref())?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let said = if output.stderr.is_empty() { output.stdout } else { output.stderr };
        let said = String::from_utf8_lossy(&said);
        let lines: Vec<_> = said.lines().collect();
        let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
        Err(Error::ToolFailed { tool: self.name, status: output.status, tail })
    }

    /// Has this decompressor unpack `file`.
    pub(crate) fn decompress(self, file: &Path) -> Result<Vec<u8>, Error> {
        self.run(self.command()?.args(["--decompress", "--stdout", "--"]).arg(file))
    }
}

/// Has mmdebstrap make a Debian tree named `tree` in the folder `scratch`, which is also where hooks run.
pub(crate) fn bootstrap(
    scratch: &Path,
    options: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<(), Error> {
    // Check for root. This process has just created `scratch`, so its owner is the effective user.
    if fs::metadata(scratch).cannot("read", scratch)?.uid() != 0 {
        return Err(Error::NeedsRoot);
    }
    if fs::metadata(DEBIAN_KEYRING).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Err(Error::MissingTool { tool: DEBIAN_KEYRING, package: "debian-archive-keyring" });
    }
    let proxies = env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| name.to_ascii_lowercase().ends_with("_proxy"))
    });
    // mmdebstrap mounts the host's /dev, /proc and /sys in the tree. Run it in its own mount namespace, so
    // that these mounts cannot outlive it. Otherwise, removing the remains of an interrupted run could
    // descend into them.
    let mut command = UNSHARE.command()?;
    command.args(["--mount", "--"]).arg(MMDEBSTRAP.command()?.get_program());
    command.env_clear().envs(proxies).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.args(["--mode=root", "--architectures=amd64", "--aptopt=Acquire::Retries \"3\""]);
    command.arg(format!("--keyring={DEBIAN_KEYRING}")).args(options);
    MMDEBSTRAP.run(command.args([crate::recipe::SUITE, "tree"]).current_dir(scratch)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_tool_is_named_with_its_package() {
        let error = Tool { name: "aenv-absent", package: "absent-utils" }.command().unwrap_err();
        assert_eq!(
            error.to_string(),
            "aenv-absent is not installed; it is in the package absent-utils"
        );
    }

    #[test]
    fn a_failed_tool_shows_the_end_of_what_it_said() {
        let error = SH.run(SH.command().unwrap().args(["-c", "seq 100 >&2; exit 3"])).unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("sh failed (exit status: 3):\n81\n"), "{message}");
        assert!(message.ends_with("\n100"), "{message}");
    }
}
