//! The control calls that the host uses to build templates.

mod archive;
mod copy;
mod layer;
mod mounts;
mod pack;
mod place;
mod unused;
mod users;
mod work;

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use axum::routing::post;
use envd_proto::build::{self as proto, Sources, StepMount, Task, Work};
use envd_proto::connect::Empty;
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};

pub(crate) use self::copy::{Conflicts, Unpacking, unpack_into};
use self::mounts::StepMounts;
use crate::agent::Agent;
use crate::error::{Code, Context, Result, invalid};
use crate::runtime::blocking;
use crate::sandbox::Caller;
use crate::streams::{body_written_by, message_in_query, reader_of};
use crate::{boot, login, rpc};

const POLL: Duration = Duration::from_millis(5);

pub(crate) fn routes() -> Router<Arc<Agent>> {
    let mounts = Arc::<StepMounts>::default();
    Router::new()
        .route(
            proto::APPLY_LAYER,
            post(async |State(agent), it| rpc::answer(apply_layer(agent, it).await)),
        )
        .route(proto::COPY_IN, post(async |State(agent), it| rpc::answer(copy_in(agent, it).await)))
        .route(
            proto::UNUSED_SPACE,
            post(async |State(agent), it| rpc::answer(unused_space(agent, it).await)),
        )
        .route(proto::WORK, post(async |State(agent), it| rpc::answer(work(agent, it).await)))
        .route(
            proto::TASK,
            post(async move |State(agent), it| rpc::answer(task(agent, mounts, it).await)),
        )
        .route(
            proto::COPY_OUT,
            post(async |State(agent), it| {
                copy_out(agent, it)
                    .await
                    .map_or_else(|error| rpc::refusal(&error), Body::into_response)
            }),
        )
}

async fn apply_layer(agent: Arc<Agent>, request: Request) -> Result<Empty> {
    agent.control.admit_stream(request.headers())?;
    if !agent.control.is_blank() {
        return Err(Code::FailedPrecondition.because("only a blank guest takes a layer"));
    }
    let archive = reader_of(request);
    blocking(|| boot::with_disk_as_root(|| layer::apply(archive))?).await.map(|()| Empty {})
}

async fn unused_space(agent: Arc<Agent>, request: Request) -> Result<Vec<Range<u64>>> {
    let Empty {} = agent.control.admit(request).await?;
    if !agent.control.is_blank() {
        return Err(Code::FailedPrecondition.because("only a blank guest has its disk unmounted"));
    }
    blocking(|| unused::find(&boot::recover_disk()?).doing("find the filesystem's free blocks"))
        .await
}

async fn work(agent: Arc<Agent>, request: Request) -> Result<Work> {
    let pids: Vec<u32> = agent.control.admit(request).await?;
    blocking(move || work::measure(&pids).doing("measure the services' work")).await
}

async fn copy_in(agent: Arc<Agent>, request: Request) -> Result<Empty> {
    let sandbox = agent.control.admit_stream(request.headers())?;
    let destination = message_in_query(&request)?;
    let archive = reader_of(request);
    blocking(move || copy::unpack(archive, &destination, &sandbox)).await.map(|()| Empty {})
}

async fn copy_out(agent: Arc<Agent>, request: Request) -> Result<Body> {
    let sources: Sources = agent.control.admit(request).await?;
    let found = blocking(move || pack::find(&sources)).await?;
    Ok(body_written_by(move |archive| pack::pack(&found, archive)))
}

async fn task(agent: Arc<Agent>, mounts: Arc<StepMounts>, request: Request) -> Result<bool> {
    let task = agent.control.admit(request).await?;
    let sandbox = agent.control.sandbox()?;
    blocking(move || {
        let workplace = &agent.control.workplace;
        let groups = || agent.groups.as_ref().ok_or_else(|| invalid("the machine is not envd's"));
        // An absolute path must work even if the default user does not exist.
        let resolve = |path: &str| -> Result<PathBuf> {
            if path.starts_with('/') {
                return Ok(path.into());
            }
            Ok(from_workdir(&sandbox.caller("")?, path))
        };
        match task {
            Task::AddUser(name) => users::add(&name)?,
            Task::MakeFolder(path) if path.starts_with('/') && Path::new(&path).is_dir() => {}
            Task::MakeFolder(path) => {
                let caller = sandbox.caller("")?;
                let path = from_workdir(&caller, &path);
                let owner = copy::owner_of(&caller, sandbox.default_user().unwrap_or_default())?;
                place::make_folders(&path, Some(owner)).at("make", &path)?;
            }
            Task::Exists(path) => return workplace.with_files(|| Ok(resolve(&path)?.exists())),
            Task::IsIdle => return groups()?.is_idle().doing("look for processes"),
            Task::KillAll => {
                while !groups()?.is_idle().doing("look for processes")? {
                    groups()?.kill_all().doing("kill the processes")?;
                    std::thread::sleep(POLL);
                }
            }
            Task::Checkpoint => {
                groups().and_then(|_| checkpoint().doing("write out the filesystem"))?
            }
            Task::Warm(path) => {
                return workplace.with_files(|| agent.warm_files.load(&resolve(&path)?));
            }
            Task::Mount(StepMount { target, is_read_only, source }) => {
                mounts.mount(source, resolve(&target)?, is_read_only)?;
            }
            Task::UnmountAll => mounts.undo(),
            Task::Remove(path) => place::remove(path.as_ref()).at("remove", path.as_ref())?,
            Task::SetActivation(changes) => {
                workplace.with_files(|| {
                    login::store_activations(&changes).doing("store the environment")
                })?;
            }
            Task::StartInit(argv) => agent.services.note_start(workplace.start_init(&argv)?, None),
            Task::EnterContainer(pid) => workplace.enter(pid)?,
            Task::RequireContainer => workplace.require_container(),
            Task::HasContainer => return Ok(workplace.container()?.is_some()),
            other => return Err(Code::Unimplemented.because(format!("cannot do {other:?}"))),
        }
        Ok(true)
    })
    .await
}

/// Resolves `path` against the default working directory, which is where relative paths start in a build.
fn from_workdir(caller: &Caller, path: &str) -> PathBuf {
    caller.resolve("").join(path).components().collect()
}

/// Empties the root filesystem's journal by freezing and thawing the filesystem.
#[expect(unsafe_code, reason = "these ioctls have no safe wrapper")]
fn checkpoint() -> io::Result<()> {
    const FIFREEZE: Opcode = opcode::read_write::<c_int>(b'X', 119);
    const FITHAW: Opcode = opcode::read_write::<c_int>(b'X', 120);
    let root = File::open("/")?;
    // SAFETY: neither call looks at its argument.
    unsafe {
        ioctl(&root, NoArg::<FIFREEZE>::new())?;
        Ok(ioctl(&root, NoArg::<FITHAW>::new())?)
    }
}
