//! The process's files in `/proc`, which are made up from the replay.

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use trace_format::{Addr, Span};

use super::loader::Loader;
use crate::debugger::{Debugger, Mapping};

/// The recorded pid means nothing on this machine, so the few files that gdb needs are made up.
pub fn read(path: &[u8], debugger: &mut Debugger) -> Option<Vec<u8>> {
    let pid = debugger.pid();
    let file = str::from_utf8(path).ok()?.strip_prefix(&format!("/proc/{pid}/"))?;
    (file == "maps" || file == format!("task/{pid}/maps")).then(|| maps(debugger).into())
}

/// gdb finds the vDSO's extent here.
fn maps(debugger: &mut Debugger) -> String {
    let line = |mapping: Mapping| {
        let (start, end) = (mapping.range.start.0, mapping.range.end().0);
        let (offset, name) = (mapping.offset, mapping.path.escape_ascii());
        let flags = String::from_iter(permissions(&mapping).map(|letter| letter.unwrap_or('-')));
        format!("{start:x}-{end:x} {flags}p {offset:08x} 00:00 0 {name}\n")
    };
    named_mappings(debugger).into_iter().map(line).collect()
}

/// Describes one line of [`maps`], or the gap between two, in lldb's form. lldb finds the loader's
/// name here.
pub fn memory_region(debugger: &mut Debugger, address: Addr) -> String {
    match named_mappings(debugger).into_iter().find(|mapping| address < mapping.range.end()) {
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

/// In a replay, the vDSO is ordinary memory.
fn named_mappings(debugger: &mut Debugger) -> Vec<Mapping> {
    let mut mappings = debugger.mappings();
    if let Some(vdso) = Loader(debugger).vdso()
        && let Some(mapping) = mappings.iter_mut().find(|it| it.range.start == vdso)
    {
        mapping.path = b"[vdso]".into();
    }
    mappings
}

fn permissions(mapping: &Mapping) -> [Option<char>; 3] {
    [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')]
        .map(|(bit, letter)| (mapping.protection & bit != 0).then_some(letter))
}
