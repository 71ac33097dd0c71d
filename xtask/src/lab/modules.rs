//! The kernel's modules in the form that loads fastest under emulation, made once for each kernel.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use guest_assets::Kernel;

use crate::process;
use crate::progress::step;
use crate::workspace::Workspace;

/// A script that decompresses and strips the modules. Decompressing a module and checking its BTF (type
/// information) would take longer than all the rest of loading it. Stripping also removes the signature, but an
/// unsigned module still loads, and only marks the kernel as tainted.
const PREPARE: &str = r#"
    cd "$1"
    cp -R "$2" lib/modules
    find "lib/modules/$3" -name '*.ko.xz' -print0 | xargs -0 -r -P 2 -n 100 xz --decompress --force
    find "lib/modules/$3" -name '*.ko' -print0 | xargs -0 -r -P 2 -n 100 strip --strip-debug -R .BTF
    depmod --basedir . "$3"
"#;

/// Prepares the modules of `kernel` if that has not been done yet, and returns the folder to give to
/// `modprobe --dirname`.
pub(super) fn root(workspace: &Workspace, kernel: &Kernel) -> Result<PathBuf> {
    let _lock = workspace.lock("lab")?;
    let root = workspace.cache.join("lab");
    let stamp = root.join(kernel.release());
    if !stamp.exists() {
        fs::create_dir_all(root.join("lib/modules"))?;
        let mut sh = process::as_root("sh".as_ref());
        sh.args(["-ec", PREPARE, "sh"]).arg(&root).arg(kernel.modules()).arg(kernel.release());
        step("Prepare the lab's kernel modules", || workspace.signals.run(&mut sh))?;
        File::create(stamp)?;
    }
    Ok(root)
}
