//! Bounds the fetch responses that an instance's readers hold, and their decompression.
//!
//! A response is read from its connection only once there is room for it. While one waits, the
//! readers of slow consumers drop what they hold.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{FetchMode, large::LargeRecords};
use crate::{
    memory::{MemoryBudget, Reservation},
    model::limits::MIB,
};

/// The semaphore counts in these.
const UNIT_BYTES: usize = 1024;
/// The window of zstd at its usual levels. A small response cannot fill it.
const DECOMPRESSION_BYTES: usize = 2 * MIB;
const USUAL_MAX_RATIO: usize = 32;
/// What a request asks for, and one batch of the size that brokers allow by default.
const USUAL_RESPONSE_BYTES: usize = 3 * MIB;

#[derive(Clone)]
pub struct FetchMemory {
    pub budget: MemoryBudget,
    pub large_records: Arc<LargeRecords>,
    units: Arc<Semaphore>,
    total_units: usize,
    /// One response at a time may be larger than all of `units`. The others go on meanwhile.
    oversize: Arc<Semaphore>,
    waiting: Arc<AtomicUsize>,
}

/// One response's share, until it is dropped.
pub struct ResponseMemory {
    _units: Option<OwnedSemaphorePermit>,
    oversize: Option<OwnedSemaphorePermit>,
    reservation: Reservation,
}

struct Waiting<'a>(&'a AtomicUsize);

impl FetchMemory {
    pub fn new(budget: &MemoryBudget) -> Self {
        let total_units = (budget.total() / 8 / UNIT_BYTES).clamp(1, u32::MAX as usize);
        Self {
            budget: budget.clone(),
            large_records: LargeRecords::new(budget),
            units: Arc::new(Semaphore::new(total_units)),
            total_units,
            oversize: Arc::new(Semaphore::new(1)),
            waiting: Arc::default(),
        }
    }

    /// What the responses of all readers that are behind may take.
    pub fn room(&self) -> usize {
        self.total_units * UNIT_BYTES
    }

    pub fn is_short(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// First come, first served.
    pub async fn acquire(&self, mode: FetchMode, response_bytes: usize) -> ResponseMemory {
        let bytes = response_bytes + DECOMPRESSION_BYTES.min(response_bytes * USUAL_MAX_RATIO);
        let (units, oversize) = match mode {
            // Its consumer may stall, and nothing would then make it give its room back.
            FetchMode::LongPoll => (None, None),
            // Many sessions depend on it.
            FetchMode::Shared if response_bytes <= USUAL_RESPONSE_BYTES => (None, None),
            _ if bytes / UNIT_BYTES > self.total_units => {
                (None, self.take(&self.oversize, 1).await)
            }
            _ => (self.take(&self.units, bytes / UNIT_BYTES).await, None),
        };
        ResponseMemory {
            _units: units,
            oversize,
            reservation: self.budget.count(response_bytes),
        }
    }

    /// For a response that has arrived, and decompresses this much at once.
    pub async fn add_block(&self, mode: FetchMode, memory: &mut ResponseMemory, bytes: usize) {
        if bytes > DECOMPRESSION_BYTES {
            if memory.oversize.is_none() && mode != FetchMode::LongPoll {
                memory.oversize = self.take(&self.oversize, 1).await;
            }
            memory.reservation.set(memory.reservation.bytes() + bytes);
        }
    }

    async fn take(&self, room: &Arc<Semaphore>, count: usize) -> Option<OwnedSemaphorePermit> {
        if let Ok(permit) = room.clone().try_acquire_many_owned(count as u32) {
            return Some(permit);
        }
        self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting);
        room.clone().acquire_many_owned(count as u32).await.ok()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
