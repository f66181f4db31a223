//! Goes through a trace's executables and libraries, and gathers what `pack` is to attach for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use trace_format::ObjectId;

use super::catalog::{Catalog, Contents, Name, Role, path_of};
use super::elf::{Elf, Skeleton};
use super::sources::{Source, SourceFolder};
use super::{separate, split};
use crate::trace::Trace;
use crate::trace::attachments::{self, Attachment};

#[derive(clap::Args)]
pub struct Wanted {
    /// Add separate debug info, found by build id, debug link, .dwo or .dwp
    #[arg(long)]
    debug_info: bool,
    /// Look for debug info in DIR too, as in /usr/lib/debug
    #[arg(long, value_name = "DIR", requires = "debug_info")]
    debug_dir: Vec<PathBuf>,
    /// Add the source files under DIR that the debug info names
    #[arg(long, value_name = "DIR")]
    sources: Vec<PathBuf>,
}

pub struct Collector<'a> {
    trace: &'a Trace,
    wants_debug_info: bool,
    debug_folders: Vec<PathBuf>,
    source_folders: Vec<SourceFolder>,
    /// It starts as the trace's own, if that is a pack.
    catalog: Catalog,
    attachments: BTreeMap<ObjectId, Attachment>,
    next_id: ObjectId,
    named_sources: BTreeSet<PathBuf>,
    /// The id of the unit for which each `.dwo` name has been used.
    dwo_ids: HashMap<Name, u64>,
    shortfalls: BTreeSet<String>,
}

pub struct Collection {
    pub attachments: BTreeMap<ObjectId, Attachment>,
    /// A sentence for each thing that was wanted and is not in the pack.
    pub shortfalls: BTreeSet<String>,
}

/// An executable or a library of the trace.
struct Binary<'a> {
    object: ObjectId,
    path: &'a Path,
}

/// The file that holds a binary's DWARF.
struct DebugFile {
    elf: Elf,
    path: PathBuf,
    /// `None` if it is the binary itself.
    role: Option<Role>,
}

impl<'a> Collector<'a> {
    /// `None` if nothing is wanted.
    pub fn new(trace: &'a Trace, wanted: &Wanted) -> Result<Option<Self>> {
        if !wanted.debug_info && wanted.sources.is_empty() {
            return Ok(None);
        }
        let catalog = Catalog::of(trace)?;
        let after_last = catalog.files.values().map(|it| it.object.0.saturating_add(1)).max();
        Ok(Some(Self {
            trace,
            wants_debug_info: wanted.debug_info,
            debug_folders: [&wanted.debug_dir[..], &["/usr/lib/debug".into()]].concat(),
            source_folders: wanted
                .sources
                .iter()
                .map(|it| SourceFolder::new(it))
                .collect::<Result<_>>()?,
            catalog,
            attachments: BTreeMap::new(),
            next_id: ObjectId(after_last.unwrap_or(0)).max(attachments::FIRST),
            named_sources: BTreeSet::new(),
            dwo_ids: HashMap::new(),
            shortfalls: BTreeSet::new(),
        }))
    }

    /// `files` are the trace's stored objects, each with the path that it had.
    pub fn collect(mut self, files: &BTreeMap<ObjectId, Name>) -> Result<Collection> {
        // A file that is mapped, unmapped and mapped again is a new object each time.
        let mut seen = BTreeSet::new();
        for (&object, path) in files.iter().filter(|(_, path)| path.starts_with(b"/")) {
            if seen.insert(self.trace.address_of(object)?) {
                self.add_binary(&Binary { object, path: &path_of(path) })?;
            }
        }
        self.add_sources();
        let catalog = Attachment::Bytes(postcard::to_stdvec(&self.catalog)?);
        self.attachments.insert(attachments::CATALOG, catalog);
        Ok(Collection { attachments: self.attachments, shortfalls: self.shortfalls })
    }

    fn add_binary(&mut self, binary: &Binary) -> Result<()> {
        let Some(elf) = Elf::new(self.trace.stored_object(binary.object)?.file) else {
            return Ok(());
        };
        let Some(debug) = self.find_debug_file(binary, elf)? else {
            self.lack(format!("found no debug info for {:?}", binary.path));
            return Ok(());
        };
        if let Some(role) = &debug.role {
            self.attach_debug_info(role.clone(), &debug.path);
            if matches!(role, Role::DebugLink { .. }) {
                self.use_copy_of(binary);
            }
        }
        let shared = self.add_shared_file(&debug)?;
        match debug.elf.units(shared.as_ref()) {
            Ok(mut units) => {
                self.named_sources.append(&mut units.sources);
                if self.wants_debug_info && !units.skeletons.is_empty() {
                    self.add_split_files(binary, &debug, units.skeletons);
                }
            }
            Err(error) => {
                self.shortfalls
                    .insert(format!("cannot read the debug info in {:?}: {error}", debug.path));
            }
        }
        Ok(())
    }

    fn find_debug_file(&self, binary: &Binary, elf: Elf) -> Result<Option<DebugFile>> {
        let role = match (&elf.build_id, &elf.debug_link) {
            _ if elf.has_dwarf => {
                return Ok(Some(DebugFile { elf, path: binary.path.into(), role: None }));
            }
            (Some(id), _) => Role::BuildId(id.clone()),
            (None, Some((name, _))) => {
                Role::DebugLink { object: binary.object, name: name.clone() }
            }
            (None, None) => return Ok(None),
        };
        let packed = self.already_packed(&role)?.map(|elf| (binary.path.into(), elf));
        let found = packed.or_else(|| separate::find(&elf, binary.path, &self.debug_folders));
        Ok(found.map(|(path, elf)| DebugFile { elf, path, role: Some(role) }))
    }

    fn add_shared_file(&mut self, debug: &DebugFile) -> Result<Option<Elf>> {
        let Some((name, id)) = &debug.elf.alt_link else { return Ok(None) };
        let role = Role::BuildId(id.clone());
        if let Some(elf) = self.already_packed(&role)? {
            return Ok(Some(elf));
        }
        let found = separate::find_shared(name, id, &debug.path, &self.debug_folders);
        match &found {
            Some((path, _)) => self.attach_debug_info(role, path),
            None => {
                self.lack(format!("cannot find {:?}, which {:?} needs", path_of(name), debug.path))
            }
        }
        Ok(found.map(|(_, elf)| elf))
    }

    fn add_split_files(
        &mut self,
        binary: &Binary,
        debug: &DebugFile,
        mut skeletons: Vec<Skeleton>,
    ) {
        let package = Role::Dwp { object: binary.object, name: binary.name() };
        if self.catalog.files.contains_key(&package) {
            return;
        }
        if let Some(path) = split::find_dwp(&skeletons, binary.path, &self.debug_folders) {
            self.attach(package, &path);
            self.use_copy_of(binary);
            return;
        }
        if matches!(debug.role, Some(Role::DebugLink { .. })) {
            // gdb checks the CRC of such a file, so the names in it cannot change.
            skeletons.iter_mut().for_each(|skeleton| skeleton.name_offset = None);
        }
        let underscores: Vec<_> =
            skeletons.iter().filter_map(|it| self.add_dwo(binary, it)).flatten().collect();
        if !underscores.is_empty() {
            let role = debug.role.clone().unwrap_or_else(|| self.use_copy_of(binary));
            self.catalog.files.entry(role).and_modify(|it| it.underscores = underscores);
        }
    }

    /// Returns the offsets in the skeleton's file that must become underscores.
    fn add_dwo(&mut self, binary: &Binary, skeleton: &Skeleton) -> Option<Vec<u64>> {
        let full_name = skeleton.directory.join(path_of(&skeleton.name));
        let Some((name, underscores)) = split::rename(skeleton) else {
            self.lack(format!(
                "left out {full_name:?}, as gdb would not look for it in the pack; make a .dwp"
            ));
            return None;
        };
        if *self.dwo_ids.entry(name.clone()).or_insert(skeleton.id) != skeleton.id {
            self.lack(format!(
                "left out {full_name:?}, as another .dwo has the same name; make a .dwp"
            ));
            return None;
        }
        let role = Role::Dwo(name);
        if !self.catalog.files.contains_key(&role) {
            let Some(path) = split::find_dwo(skeleton, binary.path, &self.debug_folders) else {
                self.lack(format!(
                    "cannot find the {full_name:?} that {:?} was built with",
                    binary.path
                ));
                return None;
            };
            self.attach(role, &path);
        }
        Some(underscores)
    }

    fn add_sources(&mut self) {
        for name in std::mem::take(&mut self.named_sources) {
            let role = Role::Source(name.as_os_str().as_bytes().into());
            if self.catalog.files.contains_key(&role) {
                continue;
            }
            let findings = self.source_folders.iter().filter_map(|folder| folder.find(&name));
            let shortfall = match findings.min_by_key(|it| !matches!(it, Source::Found { .. })) {
                Some(Source::Found { path, root }) => {
                    self.attach(role, &path);
                    self.catalog
                        .source_roots
                        .extend(root.map(|it| it.as_os_str().as_bytes().into()));
                    continue;
                }
                Some(Source::Missing) => format!("cannot find the source file {name:?}"),
                Some(Source::LinkedOutside) => {
                    format!("left out {name:?}, which links to a file outside --sources")
                }
                None => continue,
            };
            self.shortfalls.insert(shortfall);
        }
        let has_sources = self.catalog.files.keys().any(|role| matches!(role, Role::Source(_)));
        if !self.source_folders.is_empty() && !has_sources {
            self.shortfalls.insert("the debug info names no file under --sources".into());
        }
    }

    /// The file that the trace, being a pack, has for this role.
    fn already_packed(&self, role: &Role) -> Result<Option<Elf>> {
        match self.catalog.files.get(role).filter(|it| !self.attachments.contains_key(&it.object)) {
            Some(contents) => Ok(Elf::new(self.trace.stored_object(contents.object)?.file)),
            None => Ok(None),
        }
    }

    /// Makes gdb read the binary from the pack, even where the original is at hand.
    fn use_copy_of(&mut self, binary: &Binary) -> Role {
        let role = Role::Binary { object: binary.object, name: binary.name() };
        let modified = self.trace.header().started.div_ceil(1_000_000_000);
        if self.wants_debug_info {
            let contents = Contents { object: binary.object, underscores: Vec::new(), modified };
            self.catalog.files.entry(role.clone()).or_insert(contents);
        }
        role
    }

    /// Debug info is also read just for the names of its sources.
    fn attach_debug_info(&mut self, role: Role, path: &Path) {
        if self.wants_debug_info {
            self.attach(role, path);
        }
    }

    fn attach(&mut self, role: Role, path: &Path) {
        self.catalog.files.entry(role).or_insert_with(|| {
            let object = self.next_id;
            self.next_id.0 = object.0.saturating_add(1);
            self.attachments.insert(object, Attachment::File(path.into()));
            let modified = path.metadata().map_or(0, |status| status.mtime().max(0) as u64);
            Contents { object, underscores: Vec::new(), modified }
        });
    }

    fn lack(&mut self, debug_info: String) {
        if self.wants_debug_info {
            self.shortfalls.insert(debug_info);
        }
    }
}

impl Binary<'_> {
    fn name(&self) -> Name {
        self.path.file_name().unwrap_or_default().as_bytes().into()
    }
}
