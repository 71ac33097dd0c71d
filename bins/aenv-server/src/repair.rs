//! `aenv-server repair`.

use std::path::Path;

use anyhow::{Result, ensure};
use orchestrator::Home;

pub(crate) fn run(path: &Path) -> Result<()> {
    crate::require_root("repair")?;
    ensure!(
        path.join("lock").exists(),
        "no server has used {}: name its home with --home",
        path.display()
    );
    let Some(repaired) = Home::lock(path)?.repair_database()? else {
        println!("The database is sound; nothing was changed.");
        return Ok(());
    };
    println!("Repaired; sandboxes in the new database: {}.", repaired.sandboxes);
    println!(
        "The damaged one is in {}, with {} files that nothing accounts for. Delete that once all is well.",
        repaired.set_aside.display(),
        repaired.stray_files
    );
    if !repaired.missing.is_empty() {
        println!(
            "Not recovered, so the next server ends their VMs if they run: {}.",
            repaired.missing.join(", ")
        );
    }
    println!(
        "If a sandbox is missing, `aenv nodes adopt NODE` gets back its last committed pause. \
         `aenv nodes` shows this node's id, and `aenv gc --dry-run` any earlier one."
    );
    Ok(())
}
