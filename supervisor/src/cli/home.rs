//! Where traces live: the trace home, the names in it, and its `latest-trace` link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, str};

use anyhow::{Context, Result, ensure};

use crate::trace::{self, LATEST, Trace};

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

/// All that is in the home, links aside. Not all of it need be traces.
pub fn entries() -> Result<Vec<PathBuf>> {
    let home = home()?;
    match entries_of(&home) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {home:?}")),
    }
}

fn entries_of(home: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(home)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| !path.is_symlink()).collect())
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
    let traces = entries_of(home)?.into_iter().filter_map(|path| {
        Some((Trace::open(&path).ok()?.header().started, path.file_name()?.to_owned()))
    });
    Ok(traces.max().map(|(_, name)| name))
}

/// A directory for one recording. It starts empty, but the program may write to it too.
pub struct NewTrace {
    path: PathBuf,
    origin: Origin,
    identity: Option<Identity>,
}

/// A directory's device, inode and time of birth, which tell it from one that takes its place.
type Identity = (u64, u64, Option<SystemTime>);

fn identity(path: &Path) -> Option<Identity> {
    path.metadata().ok().map(|status| (status.dev(), status.ino(), status.created().ok()))
}

enum Origin {
    Existed,
    Created,
    InHome,
}

impl NewTrace {
    fn new(path: PathBuf, origin: Origin) -> Self {
        Self { identity: identity(&path), path, origin }
    }

    /// A directory that exists keeps its mode, since the trace's files are private themselves.
    pub fn at(path: PathBuf) -> Result<Self> {
        let cannot =
            || format!("cannot make the trace directory {path:?} (choose another with -o)");
        if !path.exists() {
            create_private(&path, true).with_context(cannot)?;
            return Ok(Self::new(path, Origin::Created));
        }
        ensure!(
            fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()),
            "{path:?} already exists and is not an empty directory, and Backspin overwrites \
             nothing; remove it, or choose another with -o"
        );
        Ok(Self::new(path, Origin::Existed))
    }

    /// The trace becomes the latest at once, so that it is found even if the recorder is killed.
    pub fn in_home(program: &OsStr) -> Result<Self> {
        let home = home()?;
        let name = Path::new(program).file_name().map_or(&b"trace"[..], OsStr::as_bytes);
        let name = OsStr::from_bytes(&name[..name.len().min(MAX_NAME)]);
        let path = create_numbered(&home, name).with_context(|| {
            format!("cannot make a trace directory in {home:?} (choose another place with -o)")
        })?;
        let trace = Self::new(path, Origin::InHome);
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

    /// Removes a trace that is not wanted after all. What the program put there stays.
    pub fn discard(self) {
        if identity(&self.path) != self.identity {
            return;
        }
        // The user is about to hear of a more important error than any of these.
        let _ = trace::discard(&self.path);
        if !matches!(self.origin, Origin::Existed) {
            let _ = fs::remove_dir(&self.path);
        }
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
        let latest = self.path.with_file_name(LATEST);
        if latest.symlink_metadata().is_ok_and(|status| !status.is_symlink()) {
            return Err(io::Error::other("it is not a link, so Backspin did not make it"));
        }
        let temporary = self.path.with_added_extension("link");
        symlink(target, &temporary)?;
        fs::rename(&temporary, latest).inspect_err(|_| {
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

/// The command that replays the trace at `path`, for the user to paste.
pub fn replay_command(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or(path.into());
    format!("backspin replay {}", super::text::shell_word(path.as_os_str()))
}
