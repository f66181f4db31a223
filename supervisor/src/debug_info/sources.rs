//! Decides which of the files that debug info names may be packed.
//!
//! Debug info can name any file, such as a private key. So a source is taken only if it really lies
//! under a folder that the user gave, once every link and every `..` in its path has been followed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub struct SourceFolder {
    real: PathBuf,
}

pub enum Source {
    /// `root` is the start of the name that stands for the folder.
    Found { path: PathBuf, root: Option<PathBuf> },
    /// Its name is under the folder, but there is no such file.
    Missing,
    /// Its name is under the folder, but a link leads out of it.
    LinkedOutside,
}

impl SourceFolder {
    pub fn new(path: &Path) -> Result<Self> {
        let real =
            path.canonicalize().with_context(|| format!("cannot read --sources {path:?}"))?;
        ensure!(real.is_dir(), "--sources takes a directory, which {path:?} is not");
        Ok(Self { real })
    }

    /// Whether the user would expect the file that has this name to be packed.
    fn is_named_here(&self, name: &Path) -> bool {
        let is_inside =
            |folder: &Path| folder.canonicalize().is_ok_and(|it| it.starts_with(&self.real));
        // The folders before a `..` say nothing of where the file is.
        let last_dots =
            name.ancestors().find(|folder| folder.ends_with("..")).unwrap_or(Path::new("/"));
        name.ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(last_dots))
            .any(|it| it.is_absolute() && is_inside(it))
    }

    /// `None` for a file that has nothing to do with this folder. A build that hides its own path
    /// leaves relative names, which are taken to start here.
    pub fn find(&self, name: &Path) -> Option<Source> {
        let is_named_here = || self.is_named_here(name);
        match self.real.join(name).canonicalize() {
            Ok(path) if path.starts_with(&self.real) && path.is_file() => {
                let is_root = |it: &&Path| {
                    it.is_absolute() && it.canonicalize().is_ok_and(|it| it == self.real)
                };
                Some(Source::Found { path, root: name.ancestors().find(is_root).map(Into::into) })
            }
            Ok(path) if !path.starts_with(&self.real) => {
                is_named_here().then_some(Source::LinkedOutside)
            }
            // Compilers list things that are not files, such as `<built-in>`.
            _ if name.as_os_str().as_encoded_bytes().ends_with(b">") => None,
            _ => is_named_here().then_some(Source::Missing),
        }
    }
}
