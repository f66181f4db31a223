//! The process's files in `/proc`. Its recorded pid means nothing on this machine, so those that
//! `info proc` and `gcore` read are made up from the replay.

use linux_raw_sys::auxvec::{AT_EGID, AT_EUID, AT_GID, AT_RANDOM, AT_UID};
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use trace_format::{Addr, Span};

use super::loader::Loader;
use crate::debugger::{Debugger, Mapping, ProcessFacts, auxiliary_value};

pub fn read(path: &[u8], debugger: &mut Debugger) -> Option<Vec<u8>> {
    let pid = debugger.pid();
    let text = match name_within(path, pid)? {
        // gdb reads this one whenever a program starts, to find the vDSO, so it has to be cheap.
        name if name == format!("task/{pid}/maps") => maps(&named_mappings(debugger, None)),
        "maps" => {
            let heap = debugger.facts().heap;
            maps(&named_mappings(debugger, heap))
        }
        "smaps" => smaps(&debugger.facts(), debugger),
        "cmdline" => return Some(debugger.facts().arguments.to_vec()),
        "status" => status(&debugger.facts(), debugger),
        "stat" => stat(&debugger.facts(), debugger),
        _ => return None,
    };
    Some(text.into())
}

pub fn read_link(path: &[u8], debugger: &Debugger) -> Option<Vec<u8>> {
    let path = (name_within(path, debugger.pid())? == "exe").then(|| debugger.executable().1)?;
    Some(printable(&path).into())
}

fn name_within(path: &[u8], pid: i32) -> Option<&str> {
    str::from_utf8(path).ok()?.strip_prefix(&format!("/proc/{pid}/"))
}

/// gdb prints these files as they are.
fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, "?")
}

fn status(facts: &ProcessFacts, debugger: &Debugger) -> String {
    let (threads, pid, auxv) = (debugger.threads(), debugger.pid(), debugger.auxv());
    let ids = |keys: [u32; 2]| {
        let [real, effective] = keys.map(|key| auxiliary_value(&auxv, key).unwrap_or(0));
        format!("{real}\t{effective}\t{effective}\t{effective}")
    };
    format!(
        "Name:\t{}\nState:\tt (tracing stop)\nTgid:\t{pid}\nPid:\t{pid}\nPPid:\t{}\nUid:\t{}\n\
         Gid:\t{}\nThreads:\t{}\n",
        printable(&threads[0].name),
        facts.parent_pid.unwrap_or(0),
        ids([AT_UID, AT_EUID]),
        ids([AT_GID, AT_EGID]),
        threads.len()
    )
}

/// The trace has nothing for the fields after the parent's id, which are given as zeros.
fn stat(facts: &ProcessFacts, debugger: &Debugger) -> String {
    let (name, parent) = (printable(&debugger.threads()[0].name), facts.parent_pid.unwrap_or(0));
    format!("{} ({name}) t {parent}{}\n", debugger.pid(), " 0".repeat(48))
}

fn maps(mappings: &[Mapping]) -> String {
    mappings.iter().map(|mapping| line(mapping, mapping.range)).collect()
}

/// Describes a part of a mapping. gdb notes a file in a core only if it has an inode.
fn line(mapping: &Mapping, part: Span) -> String {
    let (start, end) = (part.start.0, part.end().0);
    let offset = mapping.object.map_or(0, |_| mapping.offset + (part.start - mapping.range.start));
    let inode = mapping.object.filter(|_| mapping.path.starts_with(b"/")).map_or(0, |id| id.0 + 1);
    let flags = String::from_iter(permissions(mapping).map(|letter| letter.unwrap_or('-')));
    format!("{start:x}-{end:x} {flags}p {offset:08x} 00:00 {inode} {}\n", printable(&mapping.path))
}

/// `gcore` leaves out what has the flag `dd`. It keeps a file's pages only if some are said to be
/// anonymous, and all are said to be, since the file may have changed on this machine.
fn smaps(facts: &ProcessFacts, debugger: &Debugger) -> String {
    let mut text = String::new();
    for mapping in named_mappings(debugger, facts.heap) {
        let edges = facts.undumped.iter().flat_map(|span| [span.start, span.end()]);
        let mut edges: Vec<_> = edges.filter(|edge| mapping.range.contains(*edge)).collect();
        edges.extend([mapping.range.start, mapping.range.end()]);
        edges.sort_unstable();
        edges.dedup();
        for part in edges.windows(2).map(|pair| Span::between(pair[0], pair[1])) {
            let is_undumped = facts.undumped.iter().any(|span| span.overlaps(part));
            let flags = if is_undumped { " dd" } else { "" };
            text += &line(&mapping, part);
            text += &format!("Anonymous: {} kB\nVmFlags: mr{flags}\n", part.length >> 10);
        }
    }
    text
}

/// Describes one mapping, or the gap between two, in lldb's form. lldb finds the loader's name here.
pub fn memory_region(debugger: &Debugger, address: Addr) -> String {
    match named_mappings(debugger, None).into_iter().find(|mapping| address < mapping.range.end()) {
        Some(mapping) if mapping.range.contains(address) => {
            let Span { start: Addr(start), length } = mapping.range;
            let flags = String::from_iter(permissions(&mapping).into_iter().flatten());
            format!(
                "start:{start:x};size:{length:x};permissions:{flags};name:{};",
                hex::encode(&mapping.path)
            )
        }
        next => {
            let end = next.map_or(Addr(u64::MAX), |next| next.range.start);
            format!("start:{:x};size:{:x};", address.0, end - address)
        }
    }
}

/// In a replay, the vDSO, the heap and the stack are ordinary memory, which the kernel does not name.
fn named_mappings(debugger: &Debugger, heap: Option<Span>) -> Vec<Mapping> {
    let at = |address: Option<Addr>| address.map(|start| Span { start, length: 1 });
    let stack = auxiliary_value(&debugger.auxv(), AT_RANDOM).map(Addr);
    let labels =
        [(at(Loader(debugger).vdso()), "[vdso]"), (at(stack), "[stack]"), (heap, "[heap]")];
    let mut mappings = debugger.mappings();
    for (span, label) in labels {
        let named =
            mappings.iter_mut().filter(|it| span.is_some_and(|span| span.overlaps(it.range)));
        named.for_each(|mapping| mapping.path = label.into());
    }
    mappings
}

fn permissions(mapping: &Mapping) -> [Option<char>; 3] {
    [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')]
        .map(|(bit, letter)| (mapping.protection & bit != 0).then_some(letter))
}
