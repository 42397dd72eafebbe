//! Bounds the fetch responses that an instance's readers hold, and their decompression.
//!
//! A response is read from its connection only once there is room for it. While one waits, the
//! readers of slow consumers drop what they hold.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    memory::{MemoryBudget, Reservation},
    model::limits::MIB,
};

/// The semaphore counts in these.
const UNIT_BYTES: usize = 1024;
/// The window of zstd at its usual levels. A small response cannot fill it.
const DECOMPRESSION_BYTES: usize = 2 * MIB;
const USUAL_MAX_RATIO: usize = 32;

#[derive(Clone)]
pub struct FetchMemory {
    pub budget: MemoryBudget,
    units: Arc<Semaphore>,
    total_units: usize,
    waiting: Arc<AtomicUsize>,
}

/// One response's share, until it is dropped.
pub struct ResponseMemory {
    _permit: Option<OwnedSemaphorePermit>,
    _reservation: Reservation,
}

struct Waiting<'a>(&'a AtomicUsize);

impl FetchMemory {
    pub fn new(budget: &MemoryBudget) -> Self {
        let total_units = (budget.total() / 8 / UNIT_BYTES).clamp(1, u32::MAX as usize);
        Self {
            budget: budget.clone(),
            units: Arc::new(Semaphore::new(total_units)),
            total_units,
            waiting: Arc::default(),
        }
    }

    pub fn is_short(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// First come, first served. A response that is larger than all the room has it alone.
    pub async fn acquire(&self, response_bytes: usize) -> ResponseMemory {
        let bytes = response_bytes + DECOMPRESSION_BYTES.min(response_bytes * USUAL_MAX_RATIO);
        let units = (bytes / UNIT_BYTES).min(self.total_units) as u32;
        let permit = match self.units.clone().try_acquire_many_owned(units) {
            Ok(permit) => Some(permit),
            Err(_) => {
                self.waiting.fetch_add(1, Relaxed);
                let _waiting = Waiting(&self.waiting);
                self.units.clone().acquire_many_owned(units).await.ok()
            }
        };
        ResponseMemory {
            _permit: permit,
            ..self.count(response_bytes)
        }
    }

    /// For the few readers that many consumers depend on, which never wait.
    pub fn count(&self, response_bytes: usize) -> ResponseMemory {
        let mut reservation = self.budget.empty_reservation();
        reservation.set(response_bytes);
        ResponseMemory {
            _permit: None,
            _reservation: reservation,
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
