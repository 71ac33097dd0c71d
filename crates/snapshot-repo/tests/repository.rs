//! A repository, as its users see it.

use std::fs;
use std::path::{Path, PathBuf};

use overlaybd_lite::LayerId;
use snapshot_repo::{Error, Guest, Manifest, Name, Provenance, Repository};
use tempfile::{TempDir, tempdir};
use vmm::{EngineInfo, Machine};

struct Fixture {
    root: TempDir,
    local: TempDir,
    repository: Repository,
}

impl Fixture {
    fn new() -> Self {
        let root = tempdir().unwrap();
        Self { repository: Repository::open(root.path()).unwrap(), root, local: tempdir().unwrap() }
    }

    /// Commits a snapshot with one new layer on top of `lower`. Each file holds its own name.
    fn commit(&self, text: &str, lower: &[LayerId]) -> Manifest {
        let provenance = Provenance::of_this_host(EngineInfo::new("qemu", "7.2.0", false));
        let machine = Machine { cpus: 1, memory_mib: 128 };
        let mut manifest = Manifest::new(machine, 1 << 30, Guest::default(), provenance);
        manifest.disk = [lower, &[LayerId::random()]].concat();
        for file in manifest.file_names().skip(lower.len()) {
            fs::write(self.local.path().join(&file), &file).unwrap();
        }
        self.repository.commit(&manifest, self.local.path(), name(text), None).unwrap();
        manifest
    }

    fn list(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.root.path().join(folder)).unwrap().map(|e| e.unwrap().path()).collect()
    }

    fn assert_whole(&self, text: &str, expected: &Manifest) {
        let tag = self.repository.resolve(&name(text)).unwrap().unwrap();
        let manifest = self.repository.manifest(tag.snapshot).unwrap();
        assert_eq!(&manifest, expected);
        let elsewhere = tempdir().unwrap();
        self.repository.fetch(&manifest, elsewhere.path()).unwrap();
        for file in manifest.file_names() {
            assert_eq!(fs::read_to_string(elsewhere.path().join(&file)).unwrap(), file);
        }
    }
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn names(error: &Error, path: &Path) -> bool {
    error.to_string().contains(path.to_str().unwrap())
}

#[test]
fn deleting_a_snapshot_leaves_its_descendant_whole_and_deleting_both_leaves_nothing() {
    let fixture = Fixture::new();
    let parent = fixture.commit("parent", &[]);
    let child = fixture.commit("child", &parent.disk);
    assert_eq!(fixture.list("blobs").len(), 2, "the shared layer is stored once");

    assert!(fixture.repository.untag(&name("parent")).unwrap());
    fixture.repository.sweep().unwrap();
    assert!(!fixture.repository.contains(parent.id));
    fixture.assert_whole("child", &child);

    assert!(fixture.repository.untag(&name("child")).unwrap());
    assert!(!fixture.repository.untag(&name("child")).unwrap());
    fixture.repository.sweep().unwrap();
    for folder in ["blobs", "files", "snapshots", "names"] {
        assert_eq!(fixture.list(folder), Vec::<PathBuf>::new());
    }
}

#[test]
fn committing_under_a_used_name_moves_the_name() {
    let fixture = Fixture::new();
    let longest = format!("{0}:{0}", "a".repeat(120));
    fixture.commit(&longest, &[]);
    let second = fixture.commit(&longest, &[]);
    fixture.repository.sweep().unwrap();
    fixture.assert_whole(&longest, &second);
    assert_eq!(fixture.list("snapshots").len(), 1);
}

#[test]
fn a_damaged_blob_is_an_error_that_names_it() {
    let fixture = Fixture::new();
    let manifest = fixture.commit("task", &[]);
    let blob = fixture.list("blobs").remove(0);
    fs::write(&blob, "something else").unwrap();
    let error = fixture.repository.fetch(&manifest, tempdir().unwrap().path()).unwrap_err();
    assert!(matches!(error, Error::Corrupt(_)) && names(&error, &blob), "{error}");
}

#[test]
fn a_manifest_from_a_later_release_is_refused_and_never_swept() {
    let fixture = Fixture::new();
    let manifest = fixture.commit("task", &[]);
    let path = fixture.list("snapshots").remove(0);
    fs::write(&path, r#"{"version": 2, "shape": "unknown"}"#).unwrap();

    let error = fixture.repository.manifest(manifest.id).unwrap_err();
    assert!(matches!(error, Error::TooNew { version: 2, .. }) && names(&error, &path), "{error}");
    assert!(fixture.repository.sweep().is_err());
    assert_eq!(fixture.list("blobs").len(), 1);
}

#[test]
fn a_version_1_manifest_opens() {
    let fixture = Fixture::new();
    let id = "0b0e6f0a-6f0d-4d53-9c1e-3f1a5d6c7e80";
    let path = fixture.root.path().join(format!("snapshots/{id}.json"));
    fs::write(path, include_str!("manifest-v1.json")).unwrap();

    let manifest = fixture.repository.manifest(id.parse().unwrap()).unwrap();
    assert_eq!(manifest.machine, Machine { cpus: 1, memory_mib: 512 });
    assert_eq!((manifest.disk.len(), manifest.memory.len()), (1, 1));
    assert_eq!(manifest.guest.env_vars["TASK"], "one");
    assert_eq!(manifest.provenance.engine, EngineInfo::new("firecracker", "1.16.1", true));
}

#[test]
fn a_folder_with_somebody_elses_files_is_refused() {
    let root = tempdir().unwrap();
    let theirs = root.path().join("files");
    fs::create_dir_all(theirs.join("reports")).unwrap();
    let error = Repository::open(root.path()).unwrap_err();
    assert!(matches!(error, Error::NotARepository(_)) && names(&error, &theirs), "{error}");
}
