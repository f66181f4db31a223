//! Finds separate debug info where gdb would, and takes only a file that belongs to the binary.

use std::path::{Path, PathBuf};

use super::catalog::path_of;
use super::elf::Elf;

/// The place of debug info under a folder such as `/usr/lib/debug`.
pub fn build_id_path(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_at_checked(1)?;
    Some(format!(".build-id/{}/{}.debug", hex::encode(first), hex::encode(rest)).into())
}

/// The debug info of `binary`, which was at `path` when it was recorded.
pub fn find(binary: &Elf, path: &Path, folders: &[PathBuf]) -> Option<(PathBuf, Elf)> {
    let belongs = |found: &Elf| match (&binary.build_id, &binary.debug_link) {
        (Some(_), _) => found.build_id == binary.build_id,
        (None, link) => link.as_ref().is_some_and(|(_, crc)| found.crc().ok() == Some(*crc)),
    };
    let by_id = by_build_id(binary.build_id.as_deref(), folders);
    first_of(by_id.chain(by_link(binary, path, folders)), |it| it.has_dwarf && belongs(it))
}

/// The file with the build id `id`, which debug info at `path` calls `name`.
pub fn find_shared(
    name: &[u8],
    id: &[u8],
    path: &Path,
    folders: &[PathBuf],
) -> Option<(PathBuf, Elf)> {
    let named = path.canonicalize().unwrap_or(path.into()).with_file_name(path_of(name));
    let candidates = [named].into_iter().chain(by_build_id(Some(id), folders));
    first_of(candidates, |found| found.build_id.as_deref() == Some(id))
}

fn by_build_id(id: Option<&[u8]>, folders: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    let place = id.and_then(build_id_path);
    folders.iter().filter_map(move |folder| Some(folder.join(place.as_ref()?)))
}

fn by_link(binary: &Elf, path: &Path, folders: &[PathBuf]) -> Vec<PathBuf> {
    let (Some((name, _)), Some(beside)) = (&binary.debug_link, path.parent()) else {
        return Vec::new();
    };
    let relative = beside.strip_prefix("/").unwrap_or(beside);
    let installed = folders.iter().flat_map(|folder| [folder.join(relative), folder.clone()]);
    let places = [beside.into(), beside.join(".debug")].into_iter().chain(installed);
    places.map(|place| place.join(path_of(name))).collect()
}

fn first_of(
    mut candidates: impl Iterator<Item = PathBuf>,
    belongs: impl Fn(&Elf) -> bool,
) -> Option<(PathBuf, Elf)> {
    candidates.find_map(|path| Elf::open(&path).filter(&belongs).map(|elf| (path, elf)))
}
