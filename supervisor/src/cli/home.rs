//! Where traces live: the trace home, the names in it, and its `latest-trace` link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, str};

use anyhow::{Context, Result, ensure};

use crate::trace::Trace;

const LATEST: &str = "latest-trace";
/// A trace holds whatever the program read, secrets included.
const PRIVATE: u32 = 0o700;
/// Leaves room for a number, and for a temporary link's affixes, in a file name's 255 bytes.
const MAX_NAME: usize = 200;

#[derive(Debug, thiserror::Error)]
#[error(
    "there is no latest trace in {0:?}; make one with `backspin record PROGRAM`, or name a \
     trace's directory"
)]
pub struct NoLatestTrace(PathBuf);

pub fn home() -> Result<PathBuf> {
    if let Some(home) = super::rr::trace_home() {
        return Ok(home);
    }
    let directory = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let data = directory("XDG_DATA_HOME").or_else(|| Some(directory("HOME")?.join(".local/share")));
    Ok(data
        .context(
            "there is no trace home, since neither XDG_DATA_HOME nor HOME is an absolute path; set \
         one, or name the trace's directory (for `record`, with -o)",
        )?
        .join("backspin"))
}

/// The trace that the user means by `name`, or by naming none.
pub fn find_trace(name: Option<&Path>) -> Result<PathBuf> {
    let Some(name) = name else {
        let home = home()?;
        let latest = home.join(LATEST);
        ensure!(latest.exists(), NoLatestTrace(home));
        return Ok(latest);
    };
    if !name.exists()
        && name.file_name() == Some(name.as_os_str())
        && let Ok(home) = home()
        && home.join(name).exists()
    {
        return Ok(home.join(name));
    }
    Ok(name.into())
}

/// Removes the link to the latest trace, if that trace is gone.
pub fn forget_lost_latest() {
    if let Ok(latest) = home().map(|home| home.join(LATEST))
        && is_lost(&latest)
    {
        let _ = fs::remove_file(latest);
    }
}

fn is_lost(link: &Path) -> bool {
    link.is_symlink() && !link.exists()
}

/// The name of the trace whose recording began last.
fn newest_in(home: &Path) -> io::Result<Option<OsString>> {
    let entries = fs::read_dir(home)?.flatten().filter(|entry| !entry.path().is_symlink());
    let traces = entries.filter_map(|entry| {
        Some((Trace::open(&entry.path()).ok()?.header().started, entry.file_name()))
    });
    Ok(traces.max().map(|(_, name)| name))
}

/// An empty, private directory for one recording.
pub struct NewTrace {
    path: PathBuf,
    origin: Origin,
}

enum Origin {
    Existed,
    Created,
    InHome,
}

impl NewTrace {
    pub fn at(path: PathBuf) -> Result<Self> {
        let cannot =
            || format!("cannot make the trace directory {path:?} (choose another with -o)");
        if !path.exists() {
            create_private(&path, true).with_context(cannot)?;
            return Ok(Self { path, origin: Origin::Created });
        }
        ensure!(
            fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()),
            "{path:?} already exists and is not an empty directory, and Backspin overwrites \
             nothing; remove it, or choose another with -o"
        );
        fs::set_permissions(&path, Permissions::from_mode(PRIVATE)).with_context(cannot)?;
        Ok(Self { path, origin: Origin::Existed })
    }

    /// The trace becomes the latest at once, so that it is found even if the recorder is killed.
    pub fn in_home(program: &OsStr) -> Result<Self> {
        let home = home()?;
        let name = Path::new(program).file_name().map_or(&b"trace"[..], OsStr::as_bytes);
        let name = OsStr::from_bytes(&name[..name.len().min(MAX_NAME)]);
        let path = create_numbered(&home, name).with_context(|| {
            format!("cannot make a trace directory in {home:?} (choose another place with -o)")
        })?;
        let trace = Self { path, origin: Origin::InHome };
        trace.become_latest();
        Ok(trace)
    }

    pub fn become_latest(&self) {
        if let Origin::InHome = self.origin
            && let Err(error) = self.set_latest(self.name())
        {
            let latest = self.path.with_file_name(LATEST);
            super::complain(format_args!("cannot update {latest:?}: {error}; replay by name"));
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes a trace that is not wanted after all.
    pub fn discard(self) {
        // The user is about to hear of a more important error than any of these.
        let _ = match self.origin {
            Origin::Existed => remove_contents(&self.path),
            Origin::Created | Origin::InHome => fs::remove_dir_all(&self.path),
        };
        if let Origin::InHome = self.origin {
            let _ = self.hand_on_latest();
        }
    }

    /// Other recordings may be discarded meanwhile, the one that this chooses included.
    fn hand_on_latest(&self) -> io::Result<()> {
        let latest = self.path.with_file_name(LATEST);
        while is_lost(&latest) {
            match newest_in(&self.path.with_file_name(""))? {
                Some(name) => self.set_latest(name.as_ref())?,
                None => fs::remove_file(&latest)?,
            }
        }
        Ok(())
    }

    fn name(&self) -> &Path {
        Path::new(self.path.file_name().unwrap_or_default())
    }

    /// Replaces the link in one step, by way of a name that no other recording uses.
    fn set_latest(&self, target: &Path) -> io::Result<()> {
        let temporary = self.path.with_added_extension("link");
        symlink(target, &temporary)?;
        fs::rename(&temporary, self.path.with_file_name(LATEST)).inspect_err(|_| {
            let _ = fs::remove_file(&temporary);
        })
    }
}

fn create_private(path: &Path, with_parents: bool) -> io::Result<()> {
    DirBuilder::new().mode(PRIVATE).recursive(with_parents).create(path)
}

/// Makes `NAME-N`, with an N above any in use. `mkdir` settles races between recordings.
fn create_numbered(home: &Path, name: &OsStr) -> io::Result<PathBuf> {
    create_private(home, true)?;
    let number_in = |entry: &OsStr| {
        let digits = entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"-")?;
        str::from_utf8(digits).ok()?.parse::<u32>().ok()
    };
    let highest = fs::read_dir(home)?.filter_map(|entry| number_in(&entry.ok()?.file_name())).max();
    let mut number = highest.map_or(0, |highest| u64::from(highest) + 1);
    loop {
        let mut numbered = name.to_owned();
        numbered.push(format!("-{number}"));
        let path = home.join(numbered);
        match create_private(&path, false) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            result => return result.map(|()| path),
        }
    }
}

fn remove_contents(directory: &Path) -> io::Result<()> {
    fs::read_dir(directory)?.try_for_each(|entry| {
        let path = entry?.path();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))
    })
}
