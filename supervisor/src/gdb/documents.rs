//! What a debugger reads as text or bytes: the objects of `qXfer`, and files in `/proc`.

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use trace_format::{Addr, Span};

use super::files::with_objects;
use super::link::hex;
use super::loader::Loader;
use super::target::Inferior;
use crate::debugger::{Debugger, Mapping, StopReason};

/// The objects that [`read`] knows.
pub const OBJECTS: [&str; 6] =
    ["features", "auxv", "exec-file", "libraries-svr4", "threads", "siginfo"];

pub fn read(inferior: &mut Inferior, object: &[u8], annex: &[u8]) -> Option<Vec<u8>> {
    Some(match object {
        b"features" => inferior.register_table.description(str::from_utf8(annex).ok()?)?.into(),
        b"auxv" => inferior.debugger.auxv(),
        b"exec-file" => inferior.files.announce_executable(&inferior.debugger),
        // Where the loader was run as the program, gdb finds its list by a symbol.
        b"libraries-svr4" if Loader(&mut inferior.debugger).interpreter().is_none() => return None,
        b"libraries-svr4" => libraries(inferior).into(),
        b"threads" => threads(inferior).into(),
        b"siginfo" => match inferior.stop.reason {
            StopReason::Signal(info) if inferior.selected == inferior.stop.thread => info.0.into(),
            _ => return None,
        },
        _ => return None,
    })
}

fn libraries(inferior: &mut Inferior) -> String {
    let link_maps = Loader(&mut inferior.debugger).link_maps();
    let mut xml = String::from(r#"<library-list-svr4 version="1.0""#);
    // lldb would take this for the address of a pointer to `r_debug`.
    if let Some(executable) = link_maps.first().filter(|_| inferior.files.client_is_gdb) {
        xml += &format!(r#" main-lm="{}""#, executable.link_map);
    }
    xml += ">";
    let libraries = link_maps.get(1..).unwrap_or_default();
    for (library, object) in with_objects(libraries, &mut inferior.debugger) {
        let name = attribute(&inferior.files.announce(&library.name, object));
        xml += &format!(
            r#"<library name="{name}" lm="{}" l_addr="{:#x}" l_ld="{}" lmid="{}"/>"#,
            library.link_map, library.bias, library.dynamic, library.namespace
        );
    }
    xml + "</library-list-svr4>"
}

fn threads(inferior: &Inferior) -> String {
    let threads = inferior.debugger.threads().into_iter().filter(|_| inferior.is_alive);
    let elements = threads.map(|thread| {
        let (id, name) = (inferior.thread_name(thread.tid), attribute(&thread.name));
        format!(r#"<thread id="{id}" name="{name}"/>"#)
    });
    format!("<threads>{}</threads>", elements.collect::<String>())
}

/// Text for an XML attribute, with nothing in it that a terminal would obey.
fn attribute(text: &[u8]) -> String {
    let escape = |character| match character {
        '<' | '>' | '&' | '"' | '\'' => format!("&#{};", character as u32),
        '\u{fffe}' | '\u{ffff}' => "?".into(),
        _ if character.is_control() => "?".into(),
        _ => character.into(),
    };
    String::from_utf8_lossy(text).chars().map(escape).collect()
}

/// The recorded pid means nothing on this machine, so the few files that gdb needs are made up.
pub fn proc_file(path: &[u8], debugger: &mut Debugger) -> Option<Vec<u8>> {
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

/// lldb's form of one line of [`maps`], or of a gap between two. It finds the loader's name here.
pub fn memory_region(debugger: &mut Debugger, address: Addr) -> String {
    match named_mappings(debugger).into_iter().find(|mapping| address < mapping.range.end()) {
        Some(mapping) if mapping.range.contains(address) => {
            let Span { start: Addr(start), length } = mapping.range;
            let flags = String::from_iter(permissions(&mapping).into_iter().flatten());
            format!(
                "start:{start:x};size:{length:x};permissions:{flags};name:{};",
                hex(&mapping.path)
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
