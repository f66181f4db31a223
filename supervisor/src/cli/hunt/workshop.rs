//! Where the runs of a hunt record.
//!
//! That is the directory of the hunt's trace, unless it lies in the working directory. A test that
//! walks its own tree would there meet the files of other runs as they come and go, and fail for that.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::trace::HUNTED;

pub struct Workshop {
    path: PathBuf,
    is_temporary: bool,
}

impl Workshop {
    pub fn for_trace(trace: &Path) -> Self {
        match Self::elsewhere(trace) {
            Some(path) => {
                // Without it, the runs only copy what they could have shared with their home.
                let _ = trace.canonicalize().and_then(|trace| symlink(trace, path.join(HUNTED)));
                Self { path, is_temporary: true }
            }
            None => Self { path: trace.into(), is_temporary: false },
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn elsewhere(trace: &Path) -> Option<PathBuf> {
        let here = env::current_dir().ok()?;
        let is_in_view = |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(&here));
        if !is_in_view(trace) {
            return None;
        }
        let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
        // On the trace's own file system nothing has to be copied. Failing that, the first of these
        // is the least likely to be in memory.
        let places = ["/var/tmp".into(), env::temp_dir(), "/tmp".into()];
        let nearby = places.iter().filter(|place| device(place) == device(trace));
        let mut builder = tempfile::Builder::new();
        builder.prefix("backspin-hunt-").permissions(fs::Permissions::from_mode(0o700));
        let mut places = nearby.chain(&places).filter(|place| !is_in_view(place));
        places.find_map(|place| builder.tempdir_in(place).ok()).map(tempfile::TempDir::keep)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        // It stays if it holds a trace that could not be moved.
        if self.is_temporary {
            let _ = fs::remove_file(self.path.join(HUNTED));
            let _ = fs::remove_dir(&self.path);
        }
    }
}
