//! Lays out a pack's debug info and sources for gdb, in a private temporary folder.
//!
//! | folder | holds |
//! |---|---|
//! | `files/N` | the contents; nothing is written under any other name |
//! | `binaries/N/` | links to a recorded file, and to the debug info that gdb looks for beside it |
//! | `debug/` | links by build id, and by the names of `.dwo` files |
//! | `sources/` | links by the paths of source files |
//!
//! The pack may be a stranger's, so a name in it only ever makes a link, and only within its own
//! folder. gdb trusts the scripts in its folders of debug info, and those that a file there holds in a
//! section. So the links in `debug/` are symbolic, which gdb resolves to `files/` before it decides.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use trace_format::ObjectId;

use super::catalog::{Catalog, Contents, Role, path_of};
use super::separate::build_id_path;
use crate::trace::Trace;

const PREFIX: &str = "backspin-unpacked-";
/// The file whose lock says that a folder is in use. It is empty until it has been locked.
const LOCK: &str = "lock";

/// The folder goes when this is dropped.
pub struct Unpacked {
    folder: TempDir,
    _lock: File,
    trace: Trace,
    /// By the address of their contents, which several objects may share.
    binaries: HashMap<[u8; 32], PathBuf>,
    source_roots: Vec<String>,
}

impl Unpacked {
    /// `None` unless the trace is a pack with debug info or sources.
    pub fn new(trace: &Trace) -> Result<Option<Self>> {
        let catalog = Catalog::of(trace)?;
        if catalog.files.is_empty() {
            return Ok(None);
        }
        let unpacked = Self::write(trace, catalog).with_context(|| {
            format!(
                "cannot unpack debug info in {:?} (choose another place with TMPDIR)",
                env::temp_dir()
            )
        });
        unpacked.map(Some)
    }

    /// The commands that gdb must run before it reads any file, as it does those of `-iex`.
    pub fn gdb_commands(&self) -> Vec<String> {
        let folder = self.folder.path().display();
        let mut commands = vec![
            r#"set $_backspin_debug = $_gdb_setting_str("debug-file-directory")"#.into(),
            format!(r#"eval "set debug-file-directory {folder}/debug:%s", $_backspin_debug"#),
            format!(r#"directory "{folder}/sources""#),
        ];
        // Without these, a file of the same name on this machine would come first.
        let substitute = |root| format!(r#"set substitute-path "{root}" "{folder}/sources{root}""#);
        commands.extend(self.source_roots.iter().map(substitute));
        commands
    }

    /// The local file that gdb must read for this object, in place of the original or the trace's
    /// copy, to find its debug info. Most objects need none.
    pub fn binary(&self, object: ObjectId) -> Option<&Path> {
        self.binaries.get(&self.trace.address_of(object).ok()?).map(PathBuf::as_path)
    }

    /// Opens a file of this folder, for a gdb that reads everything through the server.
    pub fn open(&self, name: &[u8]) -> Option<File> {
        let (path, folder) =
            (path_of(name).canonicalize().ok()?, self.folder.path().canonicalize().ok()?);
        (path.starts_with(folder) && path.is_file()).then(|| File::open(path).ok())?
    }

    fn write(trace: &Trace, catalog: Catalog) -> Result<Self> {
        remove_abandoned_folders();
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir()?;
        ensure!(
            as_plain_text(folder.path()).is_some(),
            "gdb would misread the punctuation in its name"
        );
        let mut lock = create_private(&folder.path().join(LOCK))?;
        if lock.try_lock().is_ok() {
            lock.write_all(b"\n")?;
        }
        for name in ["files", "binaries", "debug", "sources"] {
            fs::create_dir(folder.path().join(name))?;
        }
        let sizes = catalog.files.values().map(|it| trace.size_of(it.object));
        let needed = sizes.collect::<Result<Vec<_>>>()?.into_iter().fold(0, u64::saturating_add);
        let disk = rustix::fs::statvfs(folder.path())?;
        ensure!(
            needed / disk.f_frsize.max(1) <= disk.f_bavail,
            "there is no room for its {needed} bytes"
        );

        let mut binaries = HashMap::new();
        for (number, (role, contents)) in catalog.files.iter().enumerate() {
            let file = folder.path().join(format!("files/{number}"));
            write_file(trace, contents, &file)?;
            // A name that cannot be a link costs only that file, which gdb will say that it lacks.
            if let Ok(link) = make_link(folder.path(), role, &file)
                && let Role::Binary { object, .. } = role
            {
                binaries.insert(trace.address_of(*object)?, link);
            }
        }
        let roots = catalog.source_roots.iter().filter_map(|root| as_plain_text(&path_of(root)));
        let source_roots = roots.filter(|root| root != "/").collect();
        Ok(Self { folder, _lock: lock, trace: trace.clone(), binaries, source_roots })
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn write_file(trace: &Trace, contents: &Contents, path: &Path) -> Result<()> {
    let file = create_private(path)?;
    trace.copy_object(contents.object, &file)?;
    let size = file.metadata()?.len();
    for &offset in contents.underscores.iter().filter(|offset| **offset < size) {
        file.write_all_at(b"_", offset)?;
    }
    Ok(file.set_modified(UNIX_EPOCH + Duration::from_secs(contents.modified.min(1 << 33)))?)
}

fn make_link(folder: &Path, role: &Role, file: &Path) -> io::Result<PathBuf> {
    let refused = || io::Error::from(ErrorKind::InvalidFilename);
    // Only the last part of such a name counts, and it must be fit to show to gdb.
    let beside = |object: &ObjectId, subfolder: &str, name: &[u8], ending: &str| {
        let name = path_of(name);
        let name =
            name.file_name().ok_or_else(refused)?.to_string_lossy().replace(char::is_control, "?");
        io::Result::Ok(PathBuf::from(format!("{}/{subfolder}{name}{ending}", object.0)))
    };
    let (area, name) = match role {
        Role::BuildId(id) => ("debug", build_id_path(id).ok_or_else(refused)?),
        Role::Dwo(name) if name.ends_with(b"_") || name.ends_with(b".dwo") => {
            ("debug", path_of(name))
        }
        Role::Dwo(_) => return Err(refused()),
        Role::Binary { object, name } => ("binaries", beside(object, "", name, "")?),
        Role::DebugLink { object, name } => ("binaries", beside(object, ".debug/", name, "")?),
        Role::Dwp { object, name } => ("binaries", beside(object, "", name, ".dwp")?),
        Role::Source(name) => ("sources", path_of(name)),
    };
    let link = make_way(&folder.join(area), &name)?;
    if area == "debug" { symlink(file, &link) } else { fs::hard_link(file, &link) }.map(|()| link)
}

/// Makes the folders that `name` passes through below `root`, and refuses to go above that.
fn make_way(root: &Path, name: &Path) -> io::Result<PathBuf> {
    let mut path = root.to_owned();
    for component in name.components() {
        fs::create_dir_all(&path)?;
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir if path == root => return Err(ErrorKind::InvalidFilename.into()),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
    }
    Ok(path)
}

/// An absolute path, if nothing in it means anything within the quotes of a gdb command.
fn as_plain_text(path: &Path) -> Option<String> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+ @,=".contains(letter);
    path.to_str().filter(|text| text.starts_with('/') && text.chars().all(is_plain)).map(Into::into)
}

/// A replay that a signal ended has left its folder behind.
fn remove_abandoned_folders() {
    let is_abandoned = |entry: &fs::DirEntry| {
        let is_ours =
            |it: fs::Metadata| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw();
        entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(is_ours)
            && File::open(entry.path().join(LOCK)).is_ok_and(|lock| {
                lock.metadata().is_ok_and(|it| it.len() > 0) && lock.try_lock().is_ok()
            })
    };
    for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten().filter(is_abandoned)
    {
        let _ = fs::remove_dir_all(entry.path());
    }
}
