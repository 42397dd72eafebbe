//! How many sessions, and how much memory, the flags and the system allow.

use std::{fs::read_to_string, path::Path};

use crate::session::Capacity;

/// Raises the limit on open files as far as it goes.
pub fn capacity(max_sessions: u32) -> Capacity {
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).ok();
    Capacity {
        sessions: max_sessions as usize,
        descriptors: (descriptors.and_then(|limit| limit.try_into().ok())).unwrap_or(usize::MAX),
    }
}

/// Half of the memory that the process may use. The allocator and librdkafka need the rest.
pub fn default_memory_budget() -> usize {
    const WITHOUT_PROCFS: usize = 4 << 30;
    memory_limit(Path::new("/")).map_or(WITHOUT_PROCFS, |limit| limit / 2)
}

/// The least of the machine's memory and the limits of the process's cgroup and its ancestors.
fn memory_limit(root: &Path) -> Option<usize> {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let meminfo = read("proc/meminfo");
    let mut words = meminfo
        .split_whitespace()
        .skip_while(|&word| word != "MemTotal:");
    let machine = words
        .nth(1)
        .and_then(|kibibytes| kibibytes.parse::<usize>().ok());
    let mut limits = Vec::from_iter(machine.map(|kibibytes| kibibytes * 1024));
    for line in read("proc/self/cgroup").lines() {
        let (mount, file, cgroup) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", cgroup] => ("sys/fs/cgroup", "memory.max", cgroup),
            [_, "memory", cgroup] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", cgroup),
            _ => continue,
        };
        // A container may see its own cgroup as the root, under the host's name for it.
        for folder in Path::new(cgroup).ancestors() {
            let limit = read(&format!("{mount}{}/{file}", folder.display()));
            limits.extend(limit.trim().parse::<usize>().ok());
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let machine = [("proc/meminfo", "MemTotal:   8000 kB\nMemFree: 1 kB\n")];
        for (path, content) in machine.iter().chain(files) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        memory_limit(root.path())
    }

    #[test]
    fn the_memory_limit_is_the_least_that_applies() {
        assert_eq!(limit_with(&[]), Some(8_192_000));
        let unlimited = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
        ];
        assert_eq!(limit_with(&unlimited), Some(8_192_000));
        let in_a_slice = [
            ("proc/self/cgroup", "0::/a.slice/b.service\n"),
            ("sys/fs/cgroup/a.slice/b.service/memory.max", "7000\n"),
            ("sys/fs/cgroup/a.slice/memory.max", "5000\n"),
        ];
        assert_eq!(limit_with(&in_a_slice), Some(5000));
        let version_1 = [
            ("proc/self/cgroup", "5:pids:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n"),
        ];
        assert_eq!(limit_with(&version_1), Some(6000));
    }
}
