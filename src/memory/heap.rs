//! Makes the allocator give freed memory back to the system.
//!
//! Left alone, glibc keeps up to 64 MiB in each of eight arenas for each of the machine's cores,
//! once it has seen large blocks.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::MemoryBudget;
use crate::model::limits::MIB;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Steady traffic would only take less than this again.
const WORTH_TRIMMING_BYTES: usize = 8 * MIB;
/// The budget does not see all that is freed, such as connections, threads, and the spare capacity
/// that an idle session gives up.
const LONGEST_TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Call it before the process has a second thread.
pub fn configure_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::configure();
}

impl MemoryBudget {
    /// Trims the heap whenever the use has stayed well below its peak for a whole interval, and
    /// now and then besides. Runs until it is dropped.
    pub async fn trim_heap(self) {
        let mut peak = 0;
        let mut last_trim = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let recent = self.0.peak.swap(0, Relaxed).max(self.used());
            peak = recent.max(peak);
            if peak > recent + WORTH_TRIMMING_BYTES || last_trim.elapsed() >= LONGEST_TRIM_INTERVAL
            {
                (peak, last_trim) = (recent, Instant::now());
                spawn_blocking(trim).await.ok();
            }
        }
    }
}

fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::malloc_trim(0);
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
mod glibc {
    use std::{ffi::c_int, thread::available_parallelism};

    const M_TRIM_THRESHOLD: c_int = -1;
    const M_MMAP_THRESHOLD: c_int = -3;
    const M_ARENA_MAX: c_int = -8;
    /// Above the usual fetch response, which should not cost page faults each time.
    const MMAP_BYTES: c_int = 3 << 20;
    const TRIM_BYTES: c_int = 2 * MMAP_BYTES;
    const ARENAS_PER_CORE: usize = 2;

    // Both take only numbers, and lock what they change.
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        pub safe fn malloc_trim(pad: usize) -> c_int;
    }

    pub fn configure() {
        let cores = available_parallelism().map_or(1, usize::from);
        mallopt(M_MMAP_THRESHOLD, MMAP_BYTES);
        mallopt(M_TRIM_THRESHOLD, TRIM_BYTES);
        mallopt(M_ARENA_MAX, (cores * ARENAS_PER_CORE) as c_int);
    }
}
