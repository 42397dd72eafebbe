//! Bounds sessions: by the flags, by caller, and by what the process can hold.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    access::Caller,
    kafka::Settings,
    memory::{Holder, MemoryBudget, Reservation},
    model::{Problem, Reason},
};

/// For each broker: the connections that all sessions share, and the producers' sockets and pipes.
const DESCRIPTORS_PER_ADDRESS: usize = 48;
const SPARE_DESCRIPTORS: usize = 160;
/// What an idle session takes, with some room to spare.
const GROUPLESS_SESSION_BYTES: usize = 72 * 1024;
const GROUP_SESSION_BYTES: usize = 100 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sessions: usize,
    pub descriptors: usize,
}

#[derive(Default)]
struct Counts {
    sessions: usize,
    by_caller: HashMap<String, usize>,
}

pub struct Permits {
    capacity: Capacity,
    kafka: Settings,
    budget: MemoryBudget,
    counts: Mutex<Counts>,
}

/// Counts one session against the limits, until it is dropped.
pub struct SessionPermit {
    pub holder: Arc<Holder>,
    permits: Arc<Permits>,
    caller: String,
    _memory: Reservation,
}

impl Permits {
    pub fn new(capacity: Capacity, kafka: Settings, budget: MemoryBudget) -> Self {
        Self {
            capacity,
            kafka,
            budget,
            counts: Mutex::default(),
        }
    }

    pub fn acquire(
        self: &Arc<Self>,
        caller: &Caller,
        has_group: bool,
    ) -> Result<SessionPermit, Problem> {
        let full = |cause: String| Reason::TooManySessions.because(cause);
        let mut counts = self.counts.lock();
        let name = caller.name();
        let held = counts.by_caller.get(name).copied().unwrap_or_default();
        if let Some(most) = caller.max_sessions().filter(|&most| held >= most) {
            return Err(caller.refuse(full(format!("{name} has its limit of {most} sessions"))));
        }
        if let Some(shortage) = self.shortage(counts.sessions + 1) {
            return Err(full(format!("this instance {shortage}")));
        }
        let memory = self.budget.reserve(match has_group {
            true => GROUP_SESSION_BYTES,
            false => GROUPLESS_SESSION_BYTES,
        })?;
        counts.sessions += 1;
        counts.by_caller.insert(name.to_owned(), held + 1);
        Ok(SessionPermit {
            holder: Holder::new(&self.budget),
            permits: self.clone(),
            caller: name.to_owned(),
            _memory: memory,
        })
    }

    /// It counts a gRPC connection for each session.
    fn shortage(&self, sessions: usize) -> Option<String> {
        let capacity = self.capacity;
        let shared = SPARE_DESCRIPTORS + DESCRIPTORS_PER_ADDRESS * self.kafka.address_count();
        if sessions > capacity.sessions {
            Some(format!("has its limit of {} sessions", capacity.sessions))
        } else if shared + sessions > capacity.descriptors {
            Some(format!(
                "would pass its limit of {} open files",
                capacity.descriptors
            ))
        } else {
            None
        }
    }
}

impl Drop for SessionPermit {
    fn drop(&mut self) {
        let mut counts = self.permits.counts.lock();
        counts.sessions -= 1;
        if let Some((caller, held @ 2..)) = counts.by_caller.remove_entry(&self.caller) {
            counts.by_caller.insert(caller, held - 1);
        }
    }
}
