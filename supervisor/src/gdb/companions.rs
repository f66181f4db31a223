//! The files that gdb looks for beside an executable or a library: its debug info and its scripts.
//!
//! gdb finds them by the real path of the file that it has opened. So where it has to read the
//! trace's copy, that copy goes into a temporary folder, under its old name, with links to them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use object::Object;
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use tempfile::TempDir;

const SCRIPT_ENDINGS: [&str; 3] = ["-gdb.py", "-gdb.gdb", "-gdb.scm"];

/// Those that exist on this machine.
#[derive(Default)]
pub struct Companions {
    /// Each has the name that it needs beside the file, and its path.
    all: Vec<(OsString, PathBuf)>,
    pub has_script: bool,
    /// Whether there is one that gdb cannot read through the server.
    pub must_be_local: bool,
}

impl Companions {
    /// `path` is where the file was when it was recorded.
    pub fn find(path: &Path, contents: &File) -> Self {
        let mut found = Self::default();
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return found };
        let Ok(relative) = folder.strip_prefix("/") else { return found };
        let with_ending = |ending: &str| OsString::from_iter([name, ending.as_ref()]);
        let installed = Path::new("/usr/share/gdb/auto-load").join(relative);
        for ending in SCRIPT_ENDINGS {
            found.has_script |= found.add(with_ending(ending), &[folder, &installed]);
        }
        found.must_be_local = found.add(with_ending(".dwp"), &[folder]) || found.has_script;
        if let Some(link) = debug_link(contents) {
            let installed = Path::new("/usr/lib/debug").join(relative);
            // Debug info may have the file's own name, in another folder.
            let folders = [folder, &folder.join(".debug"), &installed];
            let folders = &folders[usize::from(link == name)..];
            found.add(Path::new(".debug").join(&link).into(), folders);
        }
        found
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Looks for a file in each of these folders, and says whether it is in one.
    fn add(&mut self, name: OsString, folders: &[&Path]) -> bool {
        let last = Path::new(&name).file_name().unwrap_or_default();
        let path = folders.iter().map(|folder| folder.join(last)).find(|path| path.is_file());
        path.map(|path| self.all.push((name, path))).is_some()
    }

    /// Makes the temporary folder, which goes when it is dropped, and gives the copy's path in it.
    pub fn join(&self, path: &Path, mut contents: &File) -> io::Result<(TempDir, PathBuf)> {
        let folder = tempfile::Builder::new().prefix("backspin-symbols-").tempdir()?;
        let copy_path = folder.path().join(path.file_name().unwrap_or_default());
        let mut copy = File::create_new(&copy_path)?;
        contents.rewind()?;
        io::copy(&mut contents, &mut copy)?;
        copy.set_modified(contents.metadata()?.modified()?)?;
        fs::create_dir(folder.path().join(".debug"))?;
        for (name, original) in &self.all {
            symlink(original, folder.path().join(name))?;
        }
        Ok((folder, copy_path))
    }
}

/// The name of the file's separate debug info. It comes from the trace, so a path is refused.
fn debug_link(contents: &File) -> Option<OsString> {
    let cache = ReadCache::new(contents);
    let elf = ElfFile64::<object::LittleEndian, _>::parse(&cache).ok()?;
    let name = OsStr::from_bytes(elf.gnu_debuglink().ok()??.0);
    (Path::new(name).file_name() == Some(name)).then(|| name.into())
}
