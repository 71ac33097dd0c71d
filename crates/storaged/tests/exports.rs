//! The storage process as a VMM sees it: through real files in a real FUSE mount.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use blockdev::{Device, Export, Exporter, Kind};
use overlaybd_lite::{LayerId, LayerWriter};
use rustix::fs::{FallocateFlags, fallocate};
use storaged::{Client, Error, Image, Server};
use tempfile::TempDir;

const SIZE: u64 = 1 << 20;

/// A storage server whose socket and layers share one folder. Each disk has a scratch folder inside that.
struct Storage {
    dir: TempDir,
    client: Client,
}

impl Storage {
    fn start(configure: impl FnOnce(Server) -> Server) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let server = configure(Server::bind(dir.path(), dir.path()).unwrap());
        thread::spawn(|| server.serve().unwrap());
        Self { client: Client::new(dir.path()), dir }
    }

    /// An image whose first page is all `byte`.
    fn image(&self, byte: u8) -> Image {
        let mut writer = LayerWriter::new(self.dir.path(), SIZE);
        writer.write(0, &[byte; 4096]).unwrap();
        Image::new(SIZE, vec![writer.finish().unwrap()[0].id])
    }

    async fn disk(&self, name: &str, image: Image) -> Result<File, Error> {
        let scratch = self.dir.path().join(name);
        fs::create_dir(&scratch).unwrap();
        Ok(open(&self.client.export_disk(name, image, &scratch).await?))
    }

    /// Seals a disk, and moves its new layers from the scratch folder to the staging folder.
    async fn take(&self, name: &str) -> Image {
        let image = self.client.seal_disk(name).await.unwrap();
        for file in image.layers.iter().map(|id| id.file_name()) {
            let new = self.dir.path().join(name).join(&file);
            if new.exists() {
                fs::rename(new, self.dir.path().join(file)).unwrap();
            }
        }
        image
    }

    async fn stop(self) {
        self.client.shut_down().await.unwrap();
        assert!(!self.client.is_running());
        assert_eq!(fs::read_dir(self.dir.path().join("exports")).unwrap().count(), 0);
    }
}

fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn first_bytes(file: &File) -> [u8; 2] {
    let mut pages = [0; 8192];
    file.read_exact_at(&mut pages, 0).unwrap();
    [pages[0], pages[4096]]
}

fn punch(file: &File) {
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096).unwrap();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_sealed_disk_is_the_instant_of_its_freeze() {
    let storage = Storage::start(|server| server);
    let parent = storage.disk("parent", storage.image(1)).await.unwrap();
    punch(&parent);
    parent.write_all_at(&[2; 4096], 4096).unwrap();
    storage.client.freeze_disk("parent").await.unwrap();
    parent.write_all_at(&[3; 8192], 0).unwrap();

    let child = storage.disk("child", storage.take("parent").await).await.unwrap();
    assert_eq!((first_bytes(&parent), first_bytes(&child)), ([3, 3], [0, 2]));
    drop((parent, child));
    storage.stop().await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_memory_file_is_shared_and_neither_a_punch_nor_a_write_changes_it() {
    let storage = Storage::start(|server| server);
    let image = storage.image(7);
    let path = storage.client.export_memory("snapshot", image.clone()).await.unwrap();
    assert_eq!(storage.client.export_memory("snapshot", image.clone()).await.unwrap(), path);

    punch(&open(&path));
    assert!(open(&path).write_all_at(&[9; 4096], 8192).is_err());
    assert!(open(&path).set_len(0).is_err());
    assert_eq!(first_bytes(&open(&path)), [7, 0]);

    // The file stays for other snapshots, but only for as long as its layers do.
    storage.client.remove("snapshot").await.unwrap();
    assert_eq!(storage.client.export_memory("relative", image.clone()).await.unwrap(), path);
    fs::remove_file(storage.dir.path().join(image.layers[0].file_name())).unwrap();
    storage.client.remove("relative").await.unwrap();
    assert!(!path.exists());
    storage.stop().await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_bad_request_is_refused_with_its_cause_and_the_process_goes_on() {
    let storage = Storage::start(|server| server);
    let missing = LayerId::random();
    let refusal = storage.disk("a", Image::new(SIZE, vec![missing])).await.unwrap_err();
    assert!(refusal.to_string().contains(&missing.file_name()), "{refusal}");
    assert!(storage.client.seal_disk("a").await.unwrap_err().to_string().contains("no disk"));

    let mut socket = UnixStream::connect(storage.dir.path().join("storaged.sock")).unwrap();
    socket.write_all(b"{\"version\": 2, \"request\": {\"op\": \"status\"}}\n").unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("protocol version 2"), "{reply}");

    let second = Server::bind(storage.dir.path(), storage.dir.path());
    assert!(matches!(second, Err(Error::AlreadyRunning(_))));
    storage.stop().await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn layers_that_nobody_takes_never_outgrow_a_stack() {
    let storage = Storage::start(|server| server);
    let disk = storage.disk("disk", storage.image(1)).await.unwrap();
    let content = |round: u16| round.to_le_bytes().repeat(256);
    for round in 0..300 {
        disk.write_all_at(&content(round), u64::from(round) * 512).unwrap();
        storage.client.freeze_disk("disk").await.unwrap();
        assert!(storage.client.seal_disk("disk").await.unwrap().layers.len() < 10);
    }
    let copy = storage.disk("copy", storage.take("disk").await).await.unwrap();
    let mut read = vec![0; 300 * 512];
    copy.read_exact_at(&mut read, 0).unwrap();
    assert!(read == (0..300).flat_map(content).collect::<Vec<_>>());
    drop((disk, copy));
    storage.stop().await;
}

struct OutOfDevices;

impl Exporter for OutOfDevices {
    fn kind(&self) -> Kind {
        Kind::Ublk
    }

    fn export(&self, _: &str, _: Arc<dyn Device>) -> io::Result<Box<dyn Export>> {
        Err(io::Error::other("out of devices"))
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn fuse_takes_over_from_a_failing_exporter_only_if_it_may() {
    let lenient = Storage::start(|server| server.with_disk_exporter(Box::new(OutOfDevices), true));
    assert_eq!(first_bytes(&lenient.disk("a", lenient.image(5)).await.unwrap()), [5, 0]);
    lenient.stop().await;

    let strict = Storage::start(|server| server.with_disk_exporter(Box::new(OutOfDevices), false));
    let refusal = strict.disk("a", strict.image(5)).await.unwrap_err();
    assert!(refusal.to_string().contains("out of devices"), "{refusal}");
    strict.stop().await;
}
