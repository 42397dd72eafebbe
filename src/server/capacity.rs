//! How many sessions the flags and the system allow.

use rlimit::Resource;

use crate::session::Capacity;

const SESSIONS: usize = 20_000;
const SESSIONS_WITH_A_GROUP: usize = 1000;
/// A thread's stack, its guards and its share of the heap are each a mapping.
const MAPPINGS_PER_THREAD: usize = 4;

/// Raises the limit on open files as far as it goes.
pub fn capacity(max_sessions: Option<u32>) -> Capacity {
    let stated = max_sessions.map(|it| it as usize);
    let limit = |limit: std::io::Result<u64>| limit.ok().and_then(|it| usize::try_from(it).ok());
    let setting = |path| {
        std::fs::read_to_string(path)
            .ok()?
            .trim()
            .parse::<usize>()
            .ok()
    };
    let threads = [
        limit(Resource::NPROC.get_soft()),
        setting("/sys/fs/cgroup/pids.max"),
        setting("/proc/sys/vm/max_map_count").map(|it| it / MAPPINGS_PER_THREAD),
    ];
    Capacity {
        sessions: stated.unwrap_or(SESSIONS),
        members: stated.unwrap_or(SESSIONS_WITH_A_GROUP),
        threads: threads.into_iter().flatten().min().unwrap_or(usize::MAX),
        descriptors: limit(rlimit::increase_nofile_limit(u64::MAX)).unwrap_or(usize::MAX),
    }
}
