//! How much more memory, and how many more tasks, a process's cgroups allow. Both versions are read.

use std::io;
use std::path::{Path, PathBuf};

use super::dir::ProcDir;
use super::fields::read_text;
use super::system::machine_memory;

/// The files that limit memory, each with the one that gives its use: version 2, and then version 1.
const MEMORY_LIMITS: [[&str; 2]; 4] = [
    ["memory.max", "memory.current"],
    ["memory.high", "memory.current"],
    ["memory.limit_in_bytes", "memory.usage_in_bytes"],
    ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
];

/// The directories of a process's cgroups and of their ancestors, as far as they can be seen.
pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    pub fn of(process: ProcDir) -> io::Result<Self> {
        let memberships = read_text(&process.path("cgroup")).unwrap_or_default();
        Ok(Self::find(&memberships, &read_text("/proc/self/mountinfo")?))
    }

    fn find(memberships: &str, mounts: &str) -> Self {
        let lists = |list: &str, name: &str| list.split(',').any(|it| it == name);
        let mut directories = Vec::new();
        for mount in mounts.lines() {
            let words: Vec<_> = mount.split(' ').collect();
            let [_, _, _, root, place, .., kind, _, options] = words[..] else { continue };
            let is_mounted = |controllers: &str| match kind {
                "cgroup2" => controllers.is_empty(),
                "cgroup" => {
                    ["memory", "pids"].iter().any(|it| lists(controllers, it) && lists(options, it))
                }
                _ => false,
            };
            for membership in memberships.lines() {
                if let [_, controllers, path] = membership.splitn(3, ':').collect::<Vec<_>>()[..]
                    && is_mounted(controllers)
                    && let Ok(path) = Path::new(path).strip_prefix(root)
                {
                    directories.extend(path.ancestors().map(|it| Path::new(place).join(it)));
                }
            }
        }
        Self(directories)
    }

    /// The bytes that can be added before any of them, or the machine, runs out.
    pub fn spare_memory(&self) -> u64 {
        let spare_in = |directory: &PathBuf| {
            let pairs = MEMORY_LIMITS.iter();
            let rooms = pairs.filter_map(|[limit, used]| room(directory, limit, used));
            Some(rooms.min()?.saturating_add(idle_cache(directory)))
        };
        let machine = machine_memory().map_or(0, |memory| memory.available);
        self.0.iter().filter_map(spare_in).fold(machine, u64::min)
    }

    pub fn spare_tasks(&self) -> u64 {
        let rooms = self.0.iter().filter_map(|it| room(it, "pids.max", "pids.current"));
        rooms.min().unwrap_or(u64::MAX)
    }
}

/// `None` if there is no such limit.
fn room(directory: &Path, limit: &str, used: &str) -> Option<u64> {
    let number = |name| text(directory, name)?.trim().parse::<u64>().ok();
    Some(number(limit)?.saturating_sub(number(used)?))
}

/// The cached pages of files that the kernel would drop before it killed anything.
fn idle_cache(directory: &Path) -> u64 {
    let stat = text(directory, "memory.stat").unwrap_or_default();
    let field = |name: &str| {
        stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    };
    // Version 1 has both, and only the first covers descendants.
    let either = |names: [&str; 2]| field(names[0]).or_else(|| field(names[1])).unwrap_or(0u64);
    let unwritten = either(["total_dirty", "file_dirty"]);
    either(["total_inactive_file", "inactive_file"]).saturating_sub(unwritten)
}

fn text(directory: &Path, name: &str) -> Option<String> {
    read_text(directory.join(name).to_str()?).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_limit_of_any_ancestor_counts() {
        let top = tempfile::tempdir().unwrap();
        let files = [
            ("two/pod/memory.max", "9000"),
            ("two/pod/memory.current", "8000"),
            ("two/pod/memory.stat", "active_file 7\ninactive_file 500\nfile_dirty 100"),
            ("two/pod/app/memory.max", "max"),
            ("two/pod/app/memory.current", "10"),
            ("two/pod/app/pids.max", "20"),
            ("two/pod/app/pids.current", "17"),
            ("one/memory.limit_in_bytes", "5000"),
            ("one/memory.usage_in_bytes", "4000"),
            ("one/memory.stat", "inactive_file 1\ntotal_inactive_file 30"),
        ];
        for (name, contents) in files {
            fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
            fs::write(top.path().join(name), contents).unwrap();
        }
        let top = top.path().display();
        let mounts = format!(
            "1 0 0:1 / {top}/two rw shared:4 - cgroup2 cgroup2 rw\n\
             2 0 0:2 /docker/7 {top}/one rw - cgroup cgroup rw,memory"
        );
        let two = Cgroups::find("0::/pod/app", &mounts);
        assert_eq!((two.spare_memory(), two.spare_tasks()), (1400, 3));
        let one = Cgroups::find("5:cpu:/pod\n4:memory:/docker/7", &mounts);
        assert_eq!((one.spare_memory(), one.spare_tasks()), (1030, u64::MAX));
    }
}
