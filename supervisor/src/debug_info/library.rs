//! Finds debug info and sources for Backspin's own reading: in the pack, or else on this machine.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use object::read::ReadCache;
use trace_format::ObjectId;

use super::catalog::{Catalog, Role};
use super::elf::Elf;
use super::separate;
use crate::trace::{Trace, open_regular};

const LARGEST_SOURCE: u64 = 32 << 20;

/// Debug info can name any file, such as a private key, and a report may be published. So only
/// files with these endings are read from this machine, along with the system's headers.
const SOURCE_ENDINGS: [&str; 18] = [
    "c", "C", "cc", "cpp", "cxx", "c++", "h", "hh", "hpp", "hxx", "inc", "inl", "ipp", "tcc", "rs",
    "go", "s", "S",
];

pub struct Library {
    trace: Trace,
    catalog: Catalog,
    folders: [PathBuf; 1],
}

/// The file that holds a binary's DWARF, and the one with which `dwz` has made it share some.
pub struct DebugFiles {
    pub own: ReadCache<File>,
    pub shared: Option<ReadCache<File>>,
}

impl Library {
    pub fn new(trace: &Trace) -> Result<Self> {
        let folders = ["/usr/lib/debug".into()];
        Ok(Self { trace: trace.clone(), catalog: Catalog::of(trace)?, folders })
    }

    /// A recorded file, as the trace holds it.
    pub fn binary(&self, object: ObjectId) -> Option<File> {
        Some(self.trace.stored_object(object).ok()?.file)
    }

    /// The debug info of a recorded file, which was at `path`.
    pub fn debug_files(&self, object: ObjectId, path: &Path) -> Option<DebugFiles> {
        let binary = Elf::new(self.binary(object)?)?;
        let (path, own) = if binary.has_dwarf {
            (path.into(), binary)
        } else {
            let role = match (&binary.build_id, &binary.debug_link) {
                (Some(id), _) => Role::BuildId(id.clone()),
                (None, link) => Role::DebugLink { object, name: link.clone()?.0 },
            };
            let packed = self.packed(&role).and_then(Elf::new).map(|elf| (path.into(), elf));
            packed.or_else(|| separate::find(&binary, path, &self.folders))?
        };
        let shared = own.alt_link.as_ref().and_then(|(name, id)| {
            let packed = self.packed(&Role::BuildId(id.clone())).and_then(Elf::new);
            packed.or_else(|| Some(separate::find_shared(name, id, &path, &self.folders)?.1))
        });
        Some(DebugFiles { own: own.cache().ok()?, shared: shared.and_then(|it| it.cache().ok()) })
    }

    /// A source file, unless it has changed since the recording began.
    pub fn source(&self, path: &Path) -> Option<Vec<u8>> {
        let name = path.as_os_str().as_encoded_bytes().to_vec();
        let file = self.packed(&Role::Source(name)).or_else(|| self.local_source(path))?;
        let mut text = Vec::new();
        file.take(LARGEST_SOURCE).read_to_end(&mut text).ok()?;
        Some(text)
    }

    fn local_source(&self, path: &Path) -> Option<File> {
        let path = path.canonicalize().ok()?;
        let is_source = path.extension().is_some_and(|it| SOURCE_ENDINGS.iter().any(|e| it == *e));
        (is_source || path.starts_with("/usr/include")).then_some(())?;
        let file = open_regular(rustix::fs::CWD, &path).ok()?;
        let metadata = file.metadata().ok()?;
        let modified =
            i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec());
        (modified <= self.trace.header().started.into()).then_some(file)
    }

    fn packed(&self, role: &Role) -> Option<File> {
        self.binary(self.catalog.files.get(role)?.object)
    }
}
