//! The files that a client reads: executables and libraries come from the trace.
//!
//! A client asks for them by name, through host I/O. That is slow and talkative, so gdb is
//! normally told to read local files, and is sent to the trace only for those that have changed.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use tempfile::TempDir;
use trace_format::{Addr, ObjectId};

use super::companions::Companions;
use super::loader::{Library, Loader};
use super::proc_files;
use crate::debug_info::Unpacked;
use crate::debugger::{Debugger, Mapping};
use crate::trace::{StoredObject, Trace};

/// Makes gdb read a file through host I/O, whatever its `sysroot`.
const FROM_SERVER: &[u8] = b"target:";

/// A file's device, inode and time of last change.
type Version = (u64, u64, i64, i64);

pub struct Files {
    trace: Trace,
    /// The debug info and the sources that the trace holds, if it is a pack with any.
    pub unpacked: Option<Unpacked>,
    /// Every name that the client was told, since it may ask for one after the file is unmapped.
    names: RefCell<HashMap<Vec<u8>, ObjectId>>,
    /// Whether each version of a local file was found to hold what was recorded.
    compared: RefCell<HashMap<(ObjectId, Version), bool>>,
    /// The copies that were put beside their companions, each with its folder.
    copies: RefCell<HashMap<ObjectId, (TempDir, PathBuf)>>,
    /// Whether the client was last sent to the original of the executable.
    uses_original: Cell<bool>,
    /// The files that the client has open, by descriptor.
    open: BTreeMap<u32, File>,
}

/// A library, as the loader has mapped it.
pub struct MappedFile {
    /// The loader's name for it, which may be relative or a link.
    pub name: Vec<u8>,
    /// Its real path when it was recorded.
    pub path: Vec<u8>,
    pub object: ObjectId,
}

impl Files {
    pub fn new(trace: Trace) -> Result<Self> {
        let (names, compared, copies, uses_original, open) = Default::default();
        Ok(Self {
            unpacked: Unpacked::new(&trace)?,
            trace,
            names,
            compared,
            copies,
            uses_original,
            open,
        })
    }

    /// The name under which the client will find this object's recorded contents. Only gdb
    /// understands [`FROM_SERVER`].
    pub fn announce(&self, name: &[u8], path: &[u8], object: ObjectId, is_gdb: bool) -> Vec<u8> {
        // gdb would look for a relative name in its own directory, and XML cannot hold every byte.
        let is_plain = |name| str::from_utf8(name).is_ok_and(|it| !it.contains(char::is_control));
        let name = if is_plain(name) { name.to_vec() } else { name.escape_ascii().collect() };
        self.names.borrow_mut().insert(name.clone(), object);
        if let Some(local) = self.unpacked_binary(object).filter(|_| is_gdb) {
            self.names.borrow_mut().insert(local.as_os_str().as_bytes().into(), object);
            return local.as_os_str().as_bytes().into();
        }
        if !is_gdb || self.is_unchanged(&name, object) {
            return name;
        }
        // gdb finds debug info through the server, but only beside a name that is the real path.
        let needs_local = |it: &Companions| it.must_be_local || name != path;
        match self.with_companions(path, object, needs_local).filter(|_| is_plain(path)) {
            Some(local) => {
                let local = local.into_os_string().into_vec();
                self.names.borrow_mut().insert(local.clone(), object);
                local
            }
            None => [FROM_SERVER, &name].concat(),
        }
    }

    fn unpacked_binary(&self, object: ObjectId) -> Option<&Path> {
        self.unpacked.as_ref()?.binary(object)
    }

    /// A local file with the object's contents, beside which gdb finds its companions, if it has any
    /// and they are `wanted`. A copy survives a rebuild during the session, but a script may look
    /// for other files beside itself or the original.
    fn with_companions(
        &self,
        path: &[u8],
        object: ObjectId,
        wanted: impl Fn(&Companions) -> bool,
    ) -> Option<PathBuf> {
        if let Some((_, copy)) = self.copies.borrow().get(&object) {
            return Some(copy.clone());
        }
        let (original, contents) =
            (Path::new(OsStr::from_bytes(path)), self.stored(object, path).ok()?.file);
        let companions = Some(Companions::find(original, &contents));
        let companions = companions.filter(|it| !it.is_empty() && wanted(it))?;
        let unchanged = self.is_unchanged(path, object).then(|| original.to_owned());
        if companions.has_script && unchanged.is_some() {
            return unchanged;
        }
        let Ok((folder, copy)) = companions.join(original, &contents) else { return unchanged };
        self.copies.borrow_mut().insert(object, (folder, copy.clone()));
        Some(copy)
    }

    /// The trace's copy of a file. gdb warns of a source file that is newer than its program, so the
    /// copy is made no newer than the recording, or than the original if that is unchanged.
    fn stored(&self, object: ObjectId, path: &[u8]) -> Result<StoredObject> {
        let stored = self.trace.stored_object(object)?;
        let original = open_local(path).ok().filter(|_| self.is_unchanged(path, object));
        let built = original.and_then(|(_, metadata)| metadata.modified().ok());
        let built = built.unwrap_or(UNIX_EPOCH + Duration::from_nanos(self.trace.header().started));
        if stored.file.metadata()?.modified()? > built {
            // Only the trace's owner can do this. Others go without the warning.
            let _ = stored.file.set_modified(built);
        }
        Ok(stored)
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
    pub fn loader_is_unchanged(&self, debugger: &Debugger) -> bool {
        interpreter(debugger).is_none_or(|(name, object)| self.is_unchanged(&name, object))
    }

    /// A local file with the executable's contents. lldb puts the file's name in every frame, so it
    /// gets the original where it can.
    pub fn local_executable(&self, debugger: &Debugger, is_lldb: bool) -> Result<PathBuf> {
        let (object, path) = debugger.executable();
        if let Some(local) = self.unpacked_binary(object).filter(|_| !is_lldb) {
            return Ok(local.into());
        }
        if is_lldb && self.is_unchanged(&path, object) {
            return Ok(OsStr::from_bytes(&path).into());
        }
        let stored = self.stored(object, &path)?;
        let local = self.with_companions(&path, object, |_| true).unwrap_or(stored.path);
        self.uses_original.set(local.as_os_str().as_bytes() == path);
        Ok(local)
    }

    pub fn announce_executable(&self, debugger: &Debugger, is_gdb: bool) -> Vec<u8> {
        let (object, path) = debugger.executable();
        let name = self.announce(&path, &path, object, is_gdb);
        self.uses_original.set(name == path);
        name
    }

    /// Whether the client's file for the executable no longer holds what was recorded.
    pub fn executable_was_rebuilt(&self, debugger: &Debugger) -> bool {
        let (object, path) = debugger.executable();
        self.uses_original.get() && !self.is_unchanged(&path, object)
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
        // gdb may ask the server for a file that was unpacked for it, or for debug info beside that.
        if let Some(file) = self.unpacked.as_ref().and_then(|it| it.open(name)) {
            return Ok(file);
        }
        let announced = self.names.borrow().get(name).copied();
        if let Some(object) = find_mapped(name, debugger).or(announced) {
            return Ok(self.stored(object, name).map_err(io::Error::other)?.file);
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

/// The loader's libraries, each with the file that holds it. That leaves out the vDSO.
pub fn mapped_libraries<'a>(
    libraries: &'a [Library],
    debugger: &Debugger,
) -> Vec<(&'a Library, MappedFile)> {
    let (mut mapped, vdso) = (debugger.mappings(), Loader(debugger).vdso());
    mapped.retain(|mapping| Some(mapping.range.start) != vdso);
    let with_file = |library: &'a Library| {
        let mapping = mapping_at(library.dynamic, &mapped)?;
        let (name, path) = (Loader(debugger).string(library.name), mapping.path.clone());
        let name = if name.is_empty() { path.clone() } else { name };
        Some((library, MappedFile { name, path, object: mapping.object? }))
    };
    libraries.iter().filter_map(with_file).collect()
}

fn mapping_at(address: Addr, mapped: &[Mapping]) -> Option<&Mapping> {
    let next = mapped.get(mapped.partition_point(|mapping| mapping.range.end() <= address));
    next.filter(|mapping| mapping.range.contains(address))
}

fn interpreter(debugger: &Debugger) -> Option<(Vec<u8>, ObjectId)> {
    let (name, base) = Loader(debugger).interpreter()?;
    Some((name, mapping_at(base, &debugger.mappings())?.object?))
}

/// Finds a file by the loader's name for it, which may be a link or relative, or by its real path.
fn find_mapped(name: &[u8], debugger: &Debugger) -> Option<ObjectId> {
    let libraries = Loader(debugger).link_maps(None);
    let (executable, path) = debugger.executable();
    mapped_libraries(&libraries, debugger)
        .into_iter()
        .map(|(_, file)| (file.name, file.object))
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

fn read_array<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}
