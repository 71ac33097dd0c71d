//! Follows the system calls of another process's main thread, and has that thread make further ones.
//!
//! Each stop of a traced thread costs two context switches. So further calls are not made one by one: the thread
//! is given a table of them, and a few instructions that work through it.

use std::io::{self, IoSlice, IoSliceMut};

use libc::user_regs_struct as Registers;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// The size of the memory that a tracee is lent for the instructions, their tables and their strings. Only the
/// part that is used takes up room.
const SCRATCH_SIZE: u64 = 4 << 20;
/// The length of the instruction `syscall`.
const SYSCALL_LENGTH: u64 = 2;
/// A table's entry is a call's number and its six arguments. The result replaces the number.
const ENTRY_WORDS: usize = 7;
/// Results from minus this to -1 are error numbers.
const MAX_ERRNO: i64 = 4095;

/// Makes the calls of the table that starts at `rbx` and ends at `rbp`, and then stops.
#[rustfmt::skip]
const RUN_TABLE: &[u8] = &[
    0x48, 0x8b, 0x03,       // again: mov rax, [rbx]
    0x48, 0x8b, 0x7b, 0x08, //        mov rdi, [rbx + 8]
    0x48, 0x8b, 0x73, 0x10, //        mov rsi, [rbx + 16]
    0x48, 0x8b, 0x53, 0x18, //        mov rdx, [rbx + 24]
    0x4c, 0x8b, 0x53, 0x20, //        mov r10, [rbx + 32]
    0x4c, 0x8b, 0x43, 0x28, //        mov r8, [rbx + 40]
    0x4c, 0x8b, 0x4b, 0x30, //        mov r9, [rbx + 48]
    0x0f, 0x05,             //        syscall
    0x48, 0x89, 0x03,       //        mov [rbx], rax
    0x48, 0x83, 0xc3, 0x38, //        add rbx, 56
    0x48, 0x39, 0xeb,       //        cmp rbx, rbp
    0x72, 0xd7,             //        jb again
    0xcc,                   //        int3
];

/// A system call.
pub(super) struct Call {
    pub(super) number: i64,
    pub(super) arguments: [u64; 6],
}

impl Call {
    pub(super) fn new<const N: usize>(number: i64, given: [u64; N]) -> Self {
        Self {
            number,
            arguments: std::array::from_fn(|index| given.get(index).copied().unwrap_or(0)),
        }
    }
}

/// A traced process. If the tracing thread ends before [`detach`](Self::detach), Linux kills the process. So none
/// ever runs on half changed. Each method fails with `ESRCH` once the process has ended.
pub(super) struct Tracee {
    pid: Pid,
    diversion: Option<Diversion>,
}

/// The state of a tracee that has been made to do something else.
struct Diversion {
    /// Its own registers, at the return from its last call.
    registers: Registers,
    scratch: u64,
    /// How many bytes of the scratch memory are in use.
    used: u64,
}

enum Stop {
    AtCall,
    BySignal(Signal),
    /// It was interrupted by its tracer, or by `SIGSTOP`.
    Interrupted,
}

impl Tracee {
    /// Attaches to the process, and stops it.
    pub(super) fn seize(pid: i32) -> io::Result<Self> {
        let tracee = Self { pid: Pid::from_raw(pid), diversion: None };
        ptrace::seize(tracee.pid, Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACESYSGOOD)?;
        ptrace::interrupt(tracee.pid)?;
        while let Stop::BySignal(signal) = tracee.wait()? {
            ptrace::cont(tracee.pid, signal)?;
        }
        Ok(tracee)
    }

    /// Lets it run until it begins a system call.
    pub(super) fn next_call(&mut self) -> io::Result<Call> {
        let Registers { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = self.run_to_call()?;
        Ok(Call { number: orig_rax.cast_signed(), arguments: [rdi, rsi, rdx, r10, r8, r9] })
    }

    /// Lets it run until that call is about to return, and gives the call's own result.
    pub(super) fn finish_call(&mut self) -> io::Result<io::Result<u64>> {
        Ok(result_of(self.run_to_call()?.rax))
    }

    /// Copies `bytes` into the process, and returns their address. Call it after [`finish_call`](Self::finish_call).
    pub(super) fn put(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let pid = self.pid;
        let diversion = self.divert()?;
        let address = diversion.scratch + diversion.used;
        diversion.used += bytes.len() as u64;
        if diversion.used > SCRATCH_SIZE {
            return Err(io::ErrorKind::ArgumentListTooLong.into());
        }
        let target = RemoteIoVec { base: address as usize, len: bytes.len() };
        process_vm_writev(pid, &[IoSlice::new(bytes)], &[target])?;
        Ok(address)
    }

    /// Has it make all of `calls`, and returns their results. Call it after [`finish_call`](Self::finish_call).
    pub(super) fn run(&mut self, calls: &[Call]) -> io::Result<Vec<io::Result<u64>>> {
        if calls.is_empty() {
            return Ok(Vec::new());
        }
        let words =
            calls.iter().flat_map(|it| [it.number.cast_unsigned()].into_iter().chain(it.arguments));
        let mut table = Vec::from_iter(words.flat_map(u64::to_ne_bytes));
        let start = self.put(&table)?;
        let Diversion { registers, scratch, .. } = *self.divert()?;
        let end = start + table.len() as u64;
        ptrace::setregs(self.pid, Registers { rip: scratch, rbx: start, rbp: end, ..registers })?;
        ptrace::cont(self.pid, None)?;
        if !matches!(self.wait()?, Stop::BySignal(Signal::SIGTRAP)) {
            return Err(disturbed());
        }
        let source = RemoteIoVec { base: start as usize, len: table.len() };
        process_vm_readv(self.pid, &mut [IoSliceMut::new(&mut table)], &[source])?;
        let results = table.as_chunks().0.iter().step_by(ENTRY_WORDS);
        Ok(results.map(|word| result_of(u64::from_ne_bytes(*word))).collect())
    }

    /// Takes back what the process was lent, and lets it go on from where it was.
    pub(super) fn detach(self) -> io::Result<()> {
        if let Some(Diversion { registers, scratch, .. }) = self.diversion {
            self.call_once(registers, Call::new(libc::SYS_munmap, [scratch, SCRATCH_SIZE]))?;
            ptrace::setregs(self.pid, registers)?;
        }
        Ok(ptrace::detach(self.pid, None)?)
    }

    /// Saves the registers and lends the process its scratch memory, unless that has been done.
    fn divert(&mut self) -> io::Result<&mut Diversion> {
        if self.diversion.is_none() {
            let registers = ptrace::getregs(self.pid)?;
            let protection = (libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) as u64;
            let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
            let map = Call::new(libc::SYS_mmap, [0, SCRATCH_SIZE, protection, flags, u64::MAX]);
            let scratch = self.call_once(registers, map)?;
            self.diversion = Some(Diversion { registers, scratch, used: 0 });
            self.put(RUN_TABLE)?;
        }
        Ok(self.diversion.as_mut().expect("it was just set"))
    }

    /// Has it make one call, by going back to the instruction `syscall` that it has just returned from.
    fn call_once(&self, at_return: Registers, call: Call) -> io::Result<u64> {
        let [rdi, rsi, rdx, r10, r8, r9] = call.arguments;
        let rip = at_return.rip - SYSCALL_LENGTH;
        let rax = call.number.cast_unsigned();
        ptrace::setregs(self.pid, Registers { rip, rax, rdi, rsi, rdx, r10, r8, r9, ..at_return })?;
        for _entry_and_return in 0..2 {
            ptrace::syscall(self.pid, None)?;
            if !matches!(self.wait()?, Stop::AtCall) {
                return Err(disturbed());
            }
        }
        result_of(ptrace::getregs(self.pid)?.rax)
    }

    /// Lets it run to the next entry to a call, or return from one. Its signals are passed on.
    fn run_to_call(&self) -> io::Result<Registers> {
        let mut pending = None;
        loop {
            ptrace::syscall(self.pid, pending)?;
            pending = match self.wait()? {
                Stop::AtCall => return Ok(ptrace::getregs(self.pid)?),
                Stop::BySignal(signal) => Some(signal),
                Stop::Interrupted => None,
            };
        }
    }

    fn wait(&self) -> io::Result<Stop> {
        // With `WNOWAIT`, the status of a process that has ended is left for its owner.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
        loop {
            return match waitid(Id::Pid(self.pid), flags) {
                Ok(WaitStatus::PtraceSyscall(_)) => Ok(Stop::AtCall),
                Ok(WaitStatus::PtraceEvent(_, signal, 0)) => Ok(Stop::BySignal(signal)),
                Ok(WaitStatus::PtraceEvent(..)) => Ok(Stop::Interrupted),
                Err(nix::Error::EINTR) => continue,
                _ => Err(nix::Error::ESRCH.into()),
            };
        }
    }
}

fn result_of(value: u64) -> io::Result<u64> {
    match value.cast_signed().wrapping_neg() {
        errno @ 1..=MAX_ERRNO => Err(io::Error::from_raw_os_error(errno as i32)),
        _ => Ok(value),
    }
}

fn disturbed() -> io::Error {
    io::Error::other("the VMM got a signal meanwhile")
}
