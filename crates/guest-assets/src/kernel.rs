//! The guest kernel: Debian's prebuilt one, unpacked so that a VMM can start it with no boot loader.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext};
use crate::store::{BuildDirs, Part, Store};
use crate::{recipe, tool};

const KIND: &str = "kernel";
pub(crate) const IMAGE: &str = "vmlinux";
const MODULES: &str = "lib/modules";
pub(crate) const ELF_MAGIC: &[u8] = b"\x7fELF";

/// A kernel with all of its modules.
#[derive(Debug, Clone)]
pub struct Kernel {
    image: PathBuf,
    release: String,
    modules: PathBuf,
}

impl Kernel {
    /// Debian's kernel in the assets folder `dir`, as [`Assets::prepare`](crate::Assets::prepare) or a
    /// build left it.
    pub fn debian(dir: &Path) -> Result<Self, Error> {
        Self::open(&find(dir)?.ok_or_else(|| Error::Missing { part: KIND, path: dir.into() })?)
    }

    /// The uncompressed ELF file.
    pub fn image(&self) -> &Path {
        &self.image
    }

    /// What `uname -r` prints under this kernel.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The folder that an installed system has at `/lib/modules/<release>`, without depmod's indexes.
    pub fn modules(&self) -> &Path {
        &self.modules
    }

    pub(crate) fn open(part: &Part) -> Result<Self, Error> {
        let image = part.file(KIND, IMAGE)?;
        let release = release_in(&part.dir())?;
        Ok(Self { image, modules: part.dir().join(MODULES).join(&release), release })
    }

    /// Returns the modules that provide `drivers` and the modules that those depend on, uncompressed and with
    /// dependencies first. Drivers that are built into the kernel are skipped.
    pub(crate) fn load_order<'a>(
        &self,
        drivers: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<Module>, Error> {
        let list = |name| {
            let path = self.modules.join(name);
            fs::read_to_string(&path).cannot("read", &path)
        };
        let built_in = list("modules.builtin")?;
        let loadable = list("modules.order")?;
        let mut order = Vec::new();
        for driver in drivers.into_iter().filter(|driver| module_path(&built_in, driver).is_none())
        {
            self.add_module(driver, &loadable, &mut order)?;
        }
        Ok(order)
    }

    fn add_module(&self, name: &str, loadable: &str, order: &mut Vec<Module>) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if order.iter().any(|module| module.name == name) {
            return Ok(());
        }
        let path = module_path(loadable, &name).ok_or_else(|| {
            Error::unusable(&self.image, format!("it was configured without the driver {name}"))
        })?;
        let elf = match self.modules.join(path) {
            plain if plain.is_file() => fs::read(&plain).cannot("read", &plain)?,
            plain => tool::XZ.decompress(&plain.with_added_extension("xz"))?,
        };
        for dependency in dependencies(&elf) {
            self.add_module(dependency, loadable, order)?;
        }
        order.push(Module { name, elf });
        Ok(())
    }
}

/// A loadable kernel module.
#[derive(Debug)]
pub(crate) struct Module {
    pub(crate) name: String,
    pub(crate) elf: Vec<u8>,
}

/// Finds a module's line in `modules.builtin` or `modules.order`. In a module's name, `-` and `_` are
/// equivalent.
fn module_path<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let file = format!("/{name}.ko").replace('-', "_");
    list.lines().find(|path| path.replace('-', "_").ends_with(&file))
}

/// The modules named by the `depends=a,b` string of a module's `.modinfo` section.
fn dependencies(elf: &[u8]) -> impl Iterator<Item = &str> {
    let field = elf.split(|&byte| byte == 0).find_map(|string| string.strip_prefix(b"depends="));
    field.and_then(|field| str::from_utf8(field).ok()).unwrap_or_default().split_terminator(',')
}

pub(crate) fn ensure(store: &Store, progress: &mut dyn FnMut(&str)) -> Result<Part, Error> {
    if let Some(part) = find(store.root())? {
        return Ok(part);
    }
    progress("Fetching Debian's cloud kernel");
    store.add(KIND, &key(), fetch)
}

fn find(root: &Path) -> Result<Option<Part>, Error> {
    Part::find(root, KIND, &key(), IMAGE)
}

fn key() -> String {
    recipe::key([recipe::SUITE, recipe::KERNEL_DOWNLOAD])
}

fn fetch(BuildDirs { out, scratch }: &BuildDirs) -> Result<(), Error> {
    let hook = format!("--extract-hook={}", recipe::KERNEL_DOWNLOAD);
    tool::bootstrap(scratch, ["--variant=extract", &hook])?;

    let package = scratch.join("package");
    let release = release_in(&package)?;
    let elf = unpack(&package.join(format!("boot/vmlinuz-{release}")), scratch)?;
    fs::write(out.join(IMAGE), elf).cannot("write the kernel in", out)?;
    fs::rename(package.join(format!("boot/config-{release}")), out.join("config"))
        .and_then(|()| fs::rename(package.join("lib"), out.join("lib")))
        .cannot("take the modules from", &package)
}

/// The release of the one kernel whose modules are under `root`.
fn release_in(root: &Path) -> Result<String, Error> {
    let modules = root.join(MODULES);
    let mut entries = fs::read_dir(&modules).cannot("list", &modules)?;
    let release = entries.find_map(|entry| entry.ok()?.file_name().into_string().ok());
    release.ok_or_else(|| Error::unusable(&modules, "it is empty"))
}

/// The ELF file that is compressed inside a bzImage.
fn unpack(bz_image: &Path, scratch: &Path) -> Result<Vec<u8>, Error> {
    let bytes = fs::read(bz_image).cannot("read", bz_image)?;
    let payload =
        payload(&bytes).ok_or_else(|| Error::unusable(bz_image, "it is not a bzImage"))?;
    let decompressor = match payload {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => tool::ZSTD,
        [0xfd, b'7', b'z', b'X', b'Z', ..] => tool::XZ,
        _ => return Err(Error::unusable(bz_image, "it is compressed with neither zstd nor xz")),
    };
    let file = scratch.join("payload");
    fs::write(&file, payload).cannot("write", &file)?;
    Some(decompressor.decompress(&file)?)
        .filter(|elf| elf.starts_with(ELF_MAGIC))
        .ok_or_else(|| Error::unusable(bz_image, "it does not hold an ELF file"))
}

/// Finds the compressed kernel in a bzImage, through the setup header of the x86 boot protocol.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTS: usize = 0x1f1;
    const MAGIC: usize = 0x202;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;

    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    if !image.get(MAGIC..)?.starts_with(b"HdrS") {
        return None;
    }
    let start = (usize::from(image[SETUP_SECTS]) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    // Leave out the last four bytes. They hold the uncompressed size, which a decompressor would treat as
    // trailing garbage.
    image.get(start..)?.get(..word(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel with `ext4` built in, and modules that depend on each other.
    fn kernel_in(dir: &Path) -> Kernel {
        let modules =
            [("net", "net-core,ring"), ("net-core", "ring"), ("ring", ""), ("disk", "ring")];
        fs::create_dir(dir.join("kernel")).unwrap();
        for (name, depends) in modules {
            fs::write(dir.join(format!("kernel/{name}.ko")), format!("\0depends={depends}\0"))
                .unwrap();
        }
        let order = modules.map(|(name, _)| format!("kernel/{name}.ko\n")).concat();
        fs::write(dir.join("modules.order"), order).unwrap();
        fs::write(dir.join("modules.builtin"), "kernel/fs/ext4.ko\n").unwrap();
        Kernel { image: "vmlinux".into(), release: "6.12".into(), modules: dir.into() }
    }

    #[test]
    fn modules_come_once_after_their_dependencies_and_built_in_ones_not_at_all() {
        let dir = tempfile::tempdir().unwrap();
        let order = kernel_in(dir.path()).load_order(["ext4", "net", "disk"]).unwrap();
        let names: Vec<_> = order.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["ring", "net_core", "net", "disk"]);
    }

    #[test]
    fn a_driver_that_the_kernel_lacks_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let error = kernel_in(dir.path()).load_order(["balloon"]).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot use vmlinux: it was configured without the driver balloon"
        );
    }

    #[test]
    fn a_truncated_bz_image_has_no_payload() {
        let mut image = vec![0; 1024 + 16];
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x248] = 16;
        image[0x24c] = 8;
        image.extend(b"datasize");
        assert_eq!(payload(&image), Some(&b"data"[..]));
        assert!((0..image.len() - 4).all(|len| payload(&image[..len]).is_none()));
    }
}
