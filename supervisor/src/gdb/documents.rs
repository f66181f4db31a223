//! What a debugger reads as text or bytes: the objects of `qXfer`, and files in `/proc`.

use trace_format::Span;

use super::files::with_objects;
use super::loader::Loader;
use super::target::Inferior;
use crate::debugger::{Debugger, StopReason};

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
    let Some((executable, libraries)) = link_maps.split_first() else {
        return r#"<library-list-svr4 version="1.0"/>"#.into();
    };
    let mut xml = format!(r#"<library-list-svr4 version="1.0" main-lm="{}">"#, executable.link_map);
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
    let line = |range: Span, offset: u64, name: &[u8]| {
        let (start, end, name) = (range.start.0, range.end().0, name.escape_ascii());
        (start, format!("{start:x}-{end:x} ---p {offset:08x} 00:00 0 {name}\n"))
    };
    let files = debugger.mapped_files();
    let mut lines: Vec<_> = files.iter().map(|it| line(it.range, it.offset, &it.path)).collect();
    lines.extend(Loader(debugger).vdso().map(|range| line(range, 0, b"[vdso]")));
    lines.sort();
    lines.into_iter().map(|(_, line)| line).collect()
}
