//! Describes the address space of a process that was running before it was recorded.
//!
//! Only its layout is logged. The first snapshot has what the process has written.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::PROT_EXEC;
use rustix::fs::{MemfdFlags, memfd_create};
use trace_format::{MAX_PAYLOAD, ObjectId, PAGE_SIZE};

use super::copies::Request;
use super::object::Object;
use super::spaces::{AddressSpaces, Placement, is_replayed};
use crate::procfs::ProcDir;
use crate::procfs::maps::{self, Details, Mapping};
use crate::record::call::annex;
use crate::record::failure::Result;
use crate::record::files;
use crate::record::model::Thread;
use crate::record::pending::Pending;
use crate::tracee::{Memory, Task};

/// A mapping that a process was found with.
pub struct Found(pub Mapping, pub Details);

/// What tells one mapped file or piece of shared memory from another. The ids of System V segments are
/// numbered apart from the inodes on their device.
pub type Key = ([u32; 2], u64, bool);

impl Found {
    pub fn all(task: Task) -> io::Result<Vec<Self>> {
        Ok(maps::read_in_detail(task)?.into_iter().map(|(it, details)| Self(it, details)).collect())
    }

    /// `None` for private anonymous memory.
    pub fn key_of(mapping: &Mapping) -> Option<Key> {
        let is_zeros = !mapping.shared && (mapping.inode == 0 || is_nameless(mapping));
        (!is_zeros).then_some((mapping.device, mapping.inode, is_segment(mapping)))
    }

    /// Whether stores through it, now or after an `mprotect`, reach what it maps.
    pub fn writes_through(&self) -> bool {
        self.0.shared && self.1.has_flag("mw")
    }

    fn is_code(&self) -> bool {
        !self.0.shared && self.0.protection & PROT_EXEC != 0
    }

    fn request<'a>(&'a self, link: &'a Path) -> Request<'a> {
        let Mapping { range, offset, shared: is_shared, ref name, .. } = self.0;
        let (name, part) = (Some(without_mark(name)), offset..offset.saturating_add(range.length));
        Request { link, name, part, is_shared, writes_through: self.writes_through() }
    }
}

pub struct RunningPrograms {
    spaces: Rc<AddressSpaces>,
    /// Shared memory for which there is no file to be had.
    memories: RefCell<HashMap<Key, Rc<Object>>>,
    /// Copies of what processes map of the files that cannot be opened.
    stand_ins: RefCell<HashMap<Key, File>>,
}

impl RunningPrograms {
    pub fn new(spaces: Rc<AddressSpaces>) -> Self {
        Self { spaces, memories: RefCell::default(), stand_ins: RefCell::default() }
    }

    /// Does the slow part for a process that still runs, and gives the copies that are under way. It may
    /// change its mappings meanwhile, so whatever fails here is left for later.
    pub fn prepare(&self, task: Task) -> Vec<Pending> {
        let mut found = Found::all(task).unwrap_or_default();
        // Of a file that is not copied whole, only the first part is copied ahead.
        found.sort_unstable_by_key(|it| !it.0.range.length);
        let prepare = |one: &Found| {
            let link = self.link_for(task, &one.0, &found).ok()??;
            let object = self.spaces.copies().prepare(&one.request(&link)).ok()?;
            if one.is_code() {
                self.spaces.look_through(&object, &link).ok()?;
            }
            object.pending_copy()
        };
        found.iter().filter(|it| !it.writes_through()).filter_map(prepare).collect()
    }

    /// The program's own file, which the `Exec` event names before anything is mapped.
    pub fn executable(&self, thread: &Thread, found: &[Found]) -> Result<ObjectId> {
        let link = PathBuf::from(thread.task().proc_path("exe"));
        let name = fs::read_link(&link)?;
        if let Some(one) = found.iter().find(|it| it.0.name == name)
            && let Some(object) = self.file_of(thread, one, found)?
        {
            return Ok(object.id);
        }
        let (link, name, part) = (&*link, Some(without_mark(&name)), 0..u64::MAX);
        let request = Request { link, name, part, is_shared: false, writes_through: false };
        Ok(self.spaces.copies().provide(thread, &request)?.id)
    }

    /// Logs all but the vDSO. `ends` has the highest offset that any process maps of each object.
    pub fn log_mappings(
        &self,
        thread: &Thread,
        found: &[Found],
        ends: &HashMap<Key, u64>,
    ) -> Result<()> {
        let mappings: Vec<_> = found.iter().map(|it| it.0.clone()).collect();
        for one in found.iter().filter(|it| is_replayed(&it.0) && it.0.name != Path::new("[vdso]"))
        {
            self.log_mapping(thread, one, found, ends)?;
        }
        for Found(mapping, details) in found {
            if mapping.name == Path::new("[stack]") {
                self.spaces.stacks().log_main(thread, mapping.range, &mappings)?;
            } else if details.has_flag("gd") {
                self.spaces.stacks().log_room_to_grow(thread, mapping.range)?;
            }
        }
        Ok(())
    }

    fn log_mapping(
        &self,
        thread: &Thread,
        found: &Found,
        all: &[Found],
        ends: &HashMap<Key, u64>,
    ) -> Result<()> {
        let (Found(mapping, details), space) = (found, thread.space());
        let Mapping { range, protection, offset, shared, .. } = *mapping;
        if ["dc", "wf", "dp"].iter().any(|flag| details.has_flag(flag)) {
            space.slot.has_fork_advice.store(true, Relaxed);
        }
        if details.has_flag("lo") {
            self.spaces.note_locking(thread);
        }
        let Some(key) = Found::key_of(mapping) else {
            if protection & PROT_EXEC != 0
                && !(range.length == PAGE_SIZE && annex::is_at(&space.memory, range.start))
            {
                self.spaces.note_protection(thread, protection);
            }
            return Ok(self.spaces.log_zeros(thread, range, protection)?);
        };
        let known = self.memories.borrow().get(&key).cloned();
        let file = if known.is_none() { self.file_of(thread, found, all)? } else { None };
        let mut placement =
            Placement { range, protection, offset, writes_through: found.writes_through() };
        let object = file.unwrap_or_else(|| {
            // Only as a shared view does a snapshot have its contents.
            placement.writes_through = true;
            known.unwrap_or_else(|| self.add_memory(thread, mapping, key, ends[&key]))
        });
        Ok(self.spaces.log_found_view(thread, &object, placement, !shared)?)
    }

    fn add_memory(&self, thread: &Thread, mapping: &Mapping, key: Key, size: u64) -> Rc<Object> {
        let object = if is_segment(mapping) {
            let id = (thread.task().proc().namespace("ipc"), mapping.inode as u32);
            self.spaces.objects().add_segment(id, size)
        } else {
            self.spaces.objects().add_memory(size, "")
        };
        self.memories.borrow_mut().insert(key, object.clone());
        object
    }

    /// The object for a mapped file. `None` for shared memory that has no file, or none that can be opened.
    fn file_of(&self, thread: &Thread, one: &Found, all: &[Found]) -> Result<Option<Rc<Object>>> {
        let Some(link) = self.link_for(thread.task(), &one.0, all)? else { return Ok(None) };
        let object = self.spaces.copies().provide(thread, &one.request(&link))?;
        if one.is_code() {
            self.spaces.look_through(&object, &link)?;
        }
        Ok(Some(object))
    }

    /// What leads to a mapped file, or else to a stand-in for it.
    fn link_for(
        &self,
        task: Task,
        mapping: &Mapping,
        all: &[Found],
    ) -> io::Result<Option<PathBuf>> {
        let Some(key) =
            Found::key_of(mapping).filter(|_| !is_nameless(mapping) && !is_segment(mapping))
        else {
            return Ok(None);
        };
        let copied = self.stand_ins.borrow().get(&key).map(own_link);
        let link = copied.or_else(|| link_to(task, mapping));
        if link.is_some() || mapping.shared {
            return Ok(link);
        }
        let views = all.iter().map(|it| &it.0).filter(|it| Found::key_of(it) == Some(key));
        let copy = copy_from_memory(task, views.collect())?;
        Ok(Some(own_link(self.stand_ins.borrow_mut().entry(key).or_insert(copy))))
    }
}

/// Whether it is anonymous memory, for which the kernel makes up a file.
fn is_nameless(mapping: &Mapping) -> bool {
    let name = without_mark(&mapping.name).as_os_str().as_bytes();
    name == b"/dev/zero" || name == b"/anon_hugepage" || name.starts_with(b"[anon_shmem:")
}

fn is_segment(mapping: &Mapping) -> bool {
    mapping.shared
        && mapping.device[0] == 0
        && mapping.name.as_os_str().as_bytes().starts_with(b"/SYSV")
}

fn without_mark(name: &Path) -> &Path {
    let bytes = name.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).as_ref()
}

fn own_link(file: &File) -> PathBuf {
    ProcDir::own().path(format_args!("fd/{}", file.as_raw_fd())).into()
}

/// A path by which the recorder can read a mapped file. Only the first way always works, and it needs a
/// capability. The name may be another root's, or by now another file's.
fn link_to(task: Task, mapping: &Mapping) -> Option<PathBuf> {
    let is_readable = |link: &PathBuf| {
        fs::metadata(link).is_ok_and(|it| it.is_file()) && File::open(link).is_ok()
    };
    let (start, end) = (mapping.range.start.0, mapping.range.end().0);
    let exact = PathBuf::from(task.proc_path(format_args!("map_files/{start:x}-{end:x}")));
    let mut in_its_root = OsString::from(task.proc_path("root"));
    in_its_root.push(&mapping.name);
    let is_it = |link: &PathBuf| {
        fs::metadata(link).is_ok_and(|it| it.ino() == mapping.inode) && is_readable(link)
    };
    // These links bear the file's name, and lead to it even if it has been deleted.
    let held = || {
        let open = task
            .proc()
            .descriptors()
            .unwrap_or_default()
            .into_iter()
            .map(|fd| files::link(task, fd));
        let mut links = [task.proc_path("exe").into()].into_iter().chain(open);
        links.find(|link| fs::read_link(link).is_ok_and(|name| name == mapping.name) && is_it(link))
    };
    let named = || [in_its_root.into(), mapping.name.clone()].into_iter().find(is_it);
    Some(exact).filter(is_readable).or_else(named).or_else(held)
}

/// Puts a file together from its private mappings, as far as they show it.
fn copy_from_memory(task: Task, mut views: Vec<&Mapping>) -> io::Result<File> {
    let (copy, memory) =
        (File::from(memfd_create("copy", MemfdFlags::CLOEXEC)?), Memory::open(task)?);
    let mut buffer = vec![0; MAX_PAYLOAD];
    // Where two show one page, the one that the process is less likely to have written comes last.
    views.sort_unstable_by_key(|view| (view.protection != 0, !view.range.start.0));
    for view in views {
        for at in (0..view.range.length).step_by(MAX_PAYLOAD) {
            let wanted = (view.range.length - at).min(MAX_PAYLOAD as u64) as usize;
            let length = memory.peek(view.range.start + at, &mut buffer[..wanted]);
            copy.write_all_at(&buffer[..length], view.offset + at)?;
        }
    }
    Ok(copy)
}
