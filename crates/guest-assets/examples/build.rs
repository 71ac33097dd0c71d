//! Builds the assets around a given init program: `build ENVD [DIR]`, as root.

use std::env;
use std::error::Error;
use std::path::PathBuf;

use guest_assets::Assets;

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = env::args_os().skip(1).map(PathBuf::from);
    let envd = args.next().ok_or("usage: build ENVD [DIR]")?;
    let dir = args.next().unwrap_or_else(Assets::default_dir);
    let assets = Assets::build(&dir, &envd, &mut |step| eprintln!("{step}"))?;
    for path in [assets.kernel(), assets.initramfs(), assets.base_root()] {
        println!("{}", path.display());
    }
    Ok(())
}
