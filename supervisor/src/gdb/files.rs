//! The files that a client reads: executables and libraries come from the trace.
//!
//! A client asks for them by name, through host I/O. That is slow and talkative, so gdb is
//! normally told to read local files, and is sent to the trace only for those that have changed.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use anyhow::Result;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use trace_format::{Addr, ObjectId};

use super::loader::{Library, Loader};
use super::proc_files;
use crate::debugger::{Debugger, Mapping};
use crate::trace::Trace;

/// Makes gdb read a file through host I/O, whatever its `sysroot`.
const FROM_SERVER: &[u8] = b"target:";

/// A file's device, inode and time of last change.
type Version = (u64, u64, i64, i64);

pub struct Files {
    trace: Trace,
    /// Every name that the client was told, since it may ask for one after the file is unmapped.
    names: RefCell<HashMap<Vec<u8>, ObjectId>>,
    /// Whether each version of a local file was found to hold what was recorded.
    compared: RefCell<HashMap<(ObjectId, Version), bool>>,
    /// The files that the client has open, by descriptor.
    open: BTreeMap<u32, File>,
}

impl Files {
    pub fn new(trace: Trace) -> Self {
        Self {
            trace,
            names: RefCell::default(),
            compared: RefCell::default(),
            open: BTreeMap::new(),
        }
    }

    /// The name under which the client will find this object's recorded contents. Only gdb
    /// understands [`FROM_SERVER`].
    pub fn announce(&self, name: &[u8], object: ObjectId, is_gdb: bool) -> Vec<u8> {
        // gdb would look for a relative name in its own directory, and XML cannot hold every byte.
        let is_plain = str::from_utf8(name).is_ok_and(|name| !name.contains(char::is_control));
        let name = match is_plain {
            true => name.to_vec(),
            false => name.escape_ascii().collect(),
        };
        self.names.borrow_mut().insert(name.clone(), object);
        match is_gdb && !self.is_unchanged(&name, object) {
            true => [FROM_SERVER, &name].concat(),
            false => name,
        }
    }

    /// Whether the local file of this name is the one that was recorded.
    fn is_unchanged(&self, name: &[u8], object: ObjectId) -> bool {
        let Ok((file, it)) = open_local(name) else { return false };
        let version = (it.dev(), it.ino(), it.ctime(), it.ctime_nsec());
        let compare = || self.trace.stored_object(object).is_ok_and(|stored| stored.matches(&file));
        *self.compared.borrow_mut().entry((object, version)).or_insert_with(compare)
    }

    /// Whether gdb may read local files. It opens the loader by the name in the executable, so that
    /// one file cannot be redirected.
    pub fn loader_is_unchanged(&self, debugger: &mut Debugger) -> bool {
        interpreter(debugger).is_none_or(|(name, object)| self.is_unchanged(&name, object))
    }

    /// A local file with the executable's contents. The trace's copy survives a rebuild during the
    /// session, but only beside the original can gdb find a separate file of debug info, or the
    /// script that a distribution installs for the program, such as CPython's. lldb puts the file's
    /// name in every frame.
    pub fn local_executable(&self, debugger: &Debugger, is_lldb: bool) -> Result<PathBuf> {
        let (object, path) = debugger.executable();
        let stored = self.trace.stored_object(object)?;
        let is_split = links_to_debug_info(&stored.file).unwrap_or(false);
        let script = [&b"/usr/share/gdb/auto-load"[..], &path, b"-gdb.py"].concat();
        let has_script = std::fs::exists(OsStr::from_bytes(&script)).unwrap_or(false);
        Ok(match (is_lldb || is_split || has_script) && self.is_unchanged(&path, object) {
            true => OsStr::from_bytes(&path).into(),
            false => stored.path,
        })
    }

    /// Opens a file for the client, and returns its descriptor.
    pub fn open(&mut self, name: &[u8], debugger: &mut Debugger) -> io::Result<u32> {
        let descriptor = self.open.last_key_value().map_or(1, |(highest, _)| highest + 1);
        self.open.insert(descriptor, self.find(name, debugger)?);
        Ok(descriptor)
    }

    pub fn opened(&self, descriptor: u32) -> Option<&File> {
        self.open.get(&descriptor)
    }

    pub fn close(&mut self, descriptor: u32) -> Option<()> {
        self.open.remove(&descriptor).map(drop)
    }

    pub fn close_all(&mut self) {
        self.open.clear();
    }

    fn find(&self, name: &[u8], debugger: &mut Debugger) -> io::Result<File> {
        let announced = self.names.borrow().get(name).copied();
        if let Some(object) = find_mapped(name, debugger).or(announced) {
            return Ok(self.trace.stored_object(object).map_err(io::Error::other)?.file);
        }
        if let Some(contents) = proc_files::read(name, debugger) {
            let mut file = File::from(memfd_create("proc", MemfdFlags::CLOEXEC)?);
            file.write_all(&contents)?;
            return Ok(file);
        }
        if names_debug_info(name) {
            let (file, _) = open_local(name)?;
            if read_array(&file, 0) == Some(object::elf::ELFMAG) {
                return Ok(file);
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }
}

/// The loader's libraries, each with the object that holds it. That leaves out the vDSO.
pub fn with_objects<'a>(
    libraries: &'a [Library],
    debugger: &mut Debugger,
) -> impl Iterator<Item = (&'a Library, ObjectId)> + use<'a> {
    let (mut mapped, vdso) = (debugger.mappings(), Loader(debugger).vdso());
    mapped.retain(|mapping| Some(mapping.range.start) != vdso);
    let named = libraries.iter().filter(|library| !library.name.is_empty());
    named.filter_map(move |library| Some((library, object_at(library.dynamic, &mapped)?)))
}

fn object_at(address: Addr, mapped: &[Mapping]) -> Option<ObjectId> {
    mapped.iter().find(|mapping| mapping.range.contains(address))?.object
}

fn interpreter(debugger: &mut Debugger) -> Option<(Vec<u8>, ObjectId)> {
    let (name, base) = Loader(debugger).interpreter()?;
    Some((name, object_at(base, &debugger.mappings())?))
}

/// Finds a file by the loader's name for it, which may be a link or relative, or by its real path.
fn find_mapped(name: &[u8], debugger: &mut Debugger) -> Option<ObjectId> {
    let libraries = Loader(debugger).link_maps();
    let (executable, path) = debugger.executable();
    with_objects(&libraries, debugger)
        .map(|(library, object)| (library.name.clone(), object))
        .chain(interpreter(debugger))
        .chain([(path, executable)])
        .chain(debugger.mappings().into_iter().filter_map(|it| Some((it.path, it.object?))))
        .find_map(|(known, object)| (known == name).then_some(object))
}

fn names_debug_info(name: &[u8]) -> bool {
    let folders: [&[u8]; 2] = [b"/usr/lib/debug/", b"/.debug/"];
    let endings: [&[u8]; 5] = [b".debug", b".dbg", b".sym", b".dwo", b".dwp"];
    folders.iter().any(|folder| memchr::memmem::find(name, folder).is_some())
        || endings.iter().any(|ending| name.ends_with(ending))
}

/// Opens only a regular file at an absolute path: the name comes from the trace or the client.
fn open_local(name: &[u8]) -> io::Result<(File, Metadata)> {
    let path = OsStr::from_bytes(name);
    if !name.starts_with(b"/") || !std::fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Whether an ELF file's table of section names has `.gnu_debuglink`.
fn links_to_debug_info(elf: &File) -> Option<bool> {
    let (headers, index) = (read_array(elf, 0x28)?, read_array(elf, 0x3e)?);
    let header = Addr(u64::from_le_bytes(headers)) + 64 * u64::from(u16::from_le_bytes(index));
    let start = u64::from_le_bytes(read_array(elf, (header + 0x18).0)?);
    let mut names = [0; 4096];
    let length = elf.read_at(&mut names, start).ok()?;
    Some(memchr::memmem::find(&names[..length], b"\0.gnu_debuglink\0").is_some())
}

fn read_array<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}
