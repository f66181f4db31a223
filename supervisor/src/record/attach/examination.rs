//! All that `/proc` can tell of why a process cannot be attached to.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use linux_raw_sys::general::{CAP_SYS_PTRACE, PROT_WRITE};
use rrpage::layout::{IMAGE, RESERVED};

use super::filters;
use super::target::Refusal;
use crate::procfs::maps::{self, Mapping};
use crate::procfs::{self, ProcDir};
use crate::record::call::annex;
use crate::record::files;
use crate::record::memory::Found;
use crate::sys::query::share_memory;
use crate::tracee::{Memory, Task};

const FROM_THE_START: &str =
    "record it from its start, where it is told that the kernel lacks that";
/// The kernel's names for what changes a process's memory outside its syscalls.
const RINGS: [(&str, &str); 5] = [
    ("anon_inode:[io_uring]", "an io_uring"),
    ("/[aio]", "a ring for asynchronous I/O"),
    ("anon_inode:[perf_event]", "a perf ring"),
    ("anon_inode:[userfaultfd]", "a userfaultfd"),
    ("socket:[", "a socket's ring"),
];

/// Whether a process is this one, or the one that has started it for the user.
pub fn is_backspin(pid: i32) -> bool {
    let program = |pid| fs::metadata(ProcDir(pid).path("exe")).map(|it| (it.dev(), it.ino())).ok();
    let own = std::process::id() as i32;
    pid == own || pid == std::os::unix::process::parent_id() as i32 && program(pid) == program(own)
}

pub fn from_outside(pid: i32, trusts_filters: bool) -> Result<(), Refusal> {
    let refuse = |cause: &str, remedy: &str| Err(Refusal::new(pid, cause, remedy));
    let threads = ProcDir(pid).living_threads();
    let task = Task(threads.first().ok_or_else(|| Refusal::gone(pid))?.0);
    if !has_dispatch() {
        return refuse("this kernel lacks Syscall User Dispatch", "use Linux 5.11 or later");
    }
    if is_backspin(pid) {
        return refuse("it is Backspin itself", "check the id");
    }
    for thread in &threads {
        if let Ok(tracer @ 1..) = thread.tracer() {
            let name = ProcDir(tracer).comm().unwrap_or_default();
            let cause = format!("it has a tracer already, {} (pid {tracer})", name.escape_ascii());
            return refuse(&cause, "detach that first");
        }
    }
    let memory = match Memory::open(task) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(missing_right(pid));
        }
        opened => opened,
    };
    let found = Found::all(task).unwrap_or_default();
    let (Ok(memory), [_, ..]) = (memory, &found[..]) else {
        return refuse("it has no memory, as it is a kernel thread or has ended", "check the id");
    };
    if task.proc().status_word("x86_Thread_features").is_ok_and(|it| it == "shstk") {
        return refuse("it has a shadow stack", FROM_THE_START);
    }
    threads
        .iter()
        .try_for_each(|thread| filters::check_right_to_read(pid, *thread, trusts_filters))?;
    of_mappings(pid, &found, &memory)?;
    let descriptors = task.proc().descriptors().unwrap_or_default().into_iter();
    let mut names = descriptors.filter_map(|fd| fs::read_link(files::link(task, fd)).ok());
    // Any socket has such a name, and perf's counters need no ring.
    match names.find_map(|name| ring_named(&name, &[RINGS[0], RINGS[3]])) {
        Some(ring) => refuse(
            &format!("it has {ring}, which changes its memory outside syscalls"),
            FROM_THE_START,
        ),
        None => Ok(()),
    }
}

pub fn of_mappings(pid: i32, found: &[Found], memory: &Memory) -> Result<(), Refusal> {
    let refuse = |cause: String, remedy: &str| Err(Refusal::new(pid, cause, remedy));
    let mappings: Vec<_> = found.iter().map(|it| it.0.clone()).collect();
    if mappings.iter().all(|it| it.range.end().0 <= 1 << 32) {
        return refuse(
            "it is a 32-bit process".into(),
            "Backspin records x86-64 only, so build it with -m64",
        );
    }
    if let Err(error) = annex::vdso_in(&mappings) {
        return refuse(error.to_string(), "boot without `vdso=0`, or record it from its start");
    }
    let has_leftovers =
        mappings.iter().any(|it| it.range.start == IMAGE.start) && annex::has_image(memory);
    for Found(Mapping { range, name, inode, .. }, details) in found {
        if let Some(ring) = ring_named(name, &RINGS) {
            return refuse(
                format!("it has {ring}, which changes its memory outside syscalls"),
                FROM_THE_START,
            );
        }
        if *inode != 0
            && (["io", "pf", "mm"].iter().any(|flag| details.has_flag(flag))
                || name.starts_with("/secretmem (deleted)"))
        {
            return refuse(
                format!("it has mapped {name:?}, which is not a regular file"),
                "run it without that device",
            );
        }
        if range.overlaps(RESERVED) && !has_leftovers {
            return refuse(
                format!("it has memory at {}, where Backspin's has to go", range.start),
                "record it from its start",
            );
        }
    }
    Ok(())
}

/// Refuses processes whose memory one of `others` can write to.
pub fn of_sharing(
    family: &[i32],
    others: &mut dyn Iterator<Item = ProcDir>,
    is_tree: bool,
) -> Result<(), Refusal> {
    let writable = |process: ProcDir| {
        let mut mappings = maps::read(process).unwrap_or_default();
        if mappings.is_empty() {
            mappings.extend(
                process
                    .living_threads()
                    .first()
                    .and_then(|it| maps::read(*it).ok())
                    .into_iter()
                    .flatten(),
            );
        }
        mappings.retain(|it| {
            it.shared && it.protection & PROT_WRITE != 0 && !it.range.overlaps(RESERVED)
        });
        let key = move |it: &Mapping| {
            let key = Found::key_of(it)?;
            Some((key, key.2.then(|| process.namespace("ipc"))))
        };
        mappings.into_iter().filter_map(move |it| Some((key(&it)?, (process.0, it.name))))
    };
    let ours: HashMap<_, _> = family.iter().flat_map(|pid| writable(ProcDir(*pid))).collect();
    let remedy = if is_tree {
        "attach with --tree to a process from which both descend, or stop the other"
    } else {
        "add --tree, and name a process from which both descend"
    };
    // A descendant may have been born since the family was listed.
    let is_taken = |other: ProcDir| {
        std::iter::successors(Some(other.0), |it| parent_of(*it).filter(|_| is_tree))
            .any(|it| family.contains(&it))
    };
    for other in others.filter(|it| !family.contains(&it.0)) {
        let mut theirs = (!ours.is_empty()).then(|| writable(other)).into_iter().flatten();
        if let Some((pid, name)) = theirs.find_map(|(key, _)| ours.get(&key))
            && !is_taken(other)
            && !other.is_zombie()
        {
            let cause = format!("it shares writable memory ({name:?}) with process {}", other.0);
            return Err(Refusal::new(*pid, cause, remedy));
        }
    }
    Ok(())
}

/// The child of a `vfork` has its parent's memory only for a moment, and a seizure waits for that.
pub fn of_address_spaces(family: &[i32]) -> Result<(), Refusal> {
    for pid in family {
        let lasts = |other: &i32| {
            (0..50).all(|_| {
                share_memory(*pid, *other) && {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    true
                }
            })
        };
        if let Some(other) = children_of(*pid).into_iter().chain(parent_of(*pid)).find(lasts) {
            let cause = format!("it has one address space with process {other}");
            return Err(Refusal::new(*pid, cause, "record it from its start"));
        }
    }
    Ok(())
}

pub fn children_of(pid: i32) -> Vec<i32> {
    ProcDir(pid)
        .living_threads()
        .into_iter()
        .flat_map(|it| it.children().unwrap_or_default())
        .collect()
}

fn parent_of(pid: i32) -> Option<i32> {
    ProcDir(pid).status_word("PPid").ok()?.parse().ok().filter(|parent| *parent != 0)
}

/// For a process that ptrace has been refused for.
pub fn missing_right(pid: i32) -> Refusal {
    const CAPABILITY: &str =
        "run Backspin with CAP_SYS_PTRACE (as root; in a container, --cap-add=SYS_PTRACE)";
    let is_capable = Task(ProcDir::own().0).has_capability(CAP_SYS_PTRACE).unwrap_or(false);
    let own = rustix::process::geteuid().as_raw();
    let is_own = ProcDir(pid).status_word("Uid").is_ok_and(|uid| uid == own.to_string());
    let is_dumpable = fs::metadata(ProcDir(pid).path("mem")).is_ok_and(|it| it.uid() == own);
    match procfs::ptrace_scope() {
        3.. => Refusal::new(
            pid,
            "kernel.yama.ptrace_scope is 3, which forbids ptrace",
            "boot with a lower setting",
        ),
        _ if is_capable => Refusal::new(
            pid,
            "ptrace was refused, though Backspin has CAP_SYS_PTRACE",
            "run Backspin in that process's user namespace or an outer one, and let its sandbox and any security module allow ptrace",
        ),
        _ if !is_own => Refusal::new(
            pid,
            "it belongs to another user",
            format_args!("run Backspin as that user, or {CAPABILITY}"),
        ),
        _ if !is_dumpable => {
            Refusal::new(pid, "it is not dumpable, so its user may not trace it", CAPABILITY)
        }
        0 => Refusal::new(pid, "ptrace was refused", CAPABILITY),
        scope => Refusal::new(
            pid,
            format_args!("kernel.yama.ptrace_scope is {scope}, which forbids attaching"),
            format_args!("set that to 0, or {CAPABILITY}"),
        ),
    }
}

fn ring_named(name: &Path, rings: &[(&str, &'static str)]) -> Option<&'static str> {
    rings
        .iter()
        .find(|(start, _)| name.as_os_str().as_bytes().starts_with(start.as_bytes()))
        .map(|it| it.1)
}

fn has_dispatch() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(5), Some(11))
}
