//! The tuned guest kernel, compiled from Debian's source. Once an assets folder has it, guests boot it
//! instead of Debian's prebuilt kernel.

use std::fs;

use crate::error::{Error, IoContext};
use crate::kernel::IMAGE;
use crate::store::{BuildDirs, Part, Store};
use crate::{recipe, tool};

const KIND: &str = "tuned";

pub(crate) fn find(store: &Store) -> Result<Option<Part>, Error> {
    Part::find(store.root(), KIND, &key(), IMAGE)
}

/// Returns the tuned kernel that was built from the current recipe. If there is none yet, returns the newest
/// one that was built from an earlier release's recipe.
pub(crate) fn newest(store: &Store) -> Result<Option<Part>, Error> {
    let earlier = Part::list(store.root(), &format!("{KIND}-"))?.into_iter().next();
    Ok(find(store)?.or(earlier))
}

pub(crate) fn make(store: &Store, progress: &mut dyn FnMut(&str)) -> Result<Part, Error> {
    tool::COMPILERS.into_iter().try_for_each(|tool| tool.command().map(drop))?;
    store.add(KIND, &key(), |BuildDirs { out, scratch }| {
        progress("Fetching Debian's kernel source");
        let hook = format!("--extract-hook={}", recipe::KERNEL_SOURCE);
        tool::bootstrap(scratch, ["--variant=extract", &hook])?;

        progress("Compiling the kernel, which takes about ten minutes on two cores");
        let config = scratch.join("kernel.config");
        fs::write(&config, recipe::KERNEL_CONFIG).cannot("write", &config)?;
        let mut build = tool::SH.command()?;
        build.args(["-c", recipe::KERNEL_BUILD, "sh"]).arg(out).current_dir(scratch);
        // `MAKEFLAGS` may name Cargo's jobserver, whose descriptors are closed by now.
        tool::SH.run(build.env_remove("MAKEFLAGS")).map(drop)
    })
}

fn key() -> String {
    let fixed = [recipe::SUITE, recipe::KERNEL_SOURCE, recipe::KERNEL_BUILD];
    recipe::key(recipe::entries(recipe::KERNEL_CONFIG).chain(fixed))
}
