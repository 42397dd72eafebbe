//! Bounds sessions and their readers: by the flags, by caller, and by what the process can hold.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use crate::{
    access::Caller,
    kafka::Settings,
    memory::{MemoryBudget, Reservation},
    model::{Problem, Reason},
    sync::lock,
};

/// For the admin calls, the watchers, the producer and the shared readers.
const COMMON_HANDLES: usize = 16;
const SPARE_THREADS: usize = 128;
const SPARE_DESCRIPTORS: usize = 64;
const MOST_LEASES: usize = 1000;
/// What an idle session takes.
const GROUPLESS_SESSION_BYTES: usize = 64 * 1024;
/// The same with a thread and two librdkafka clients.
const GROUP_SESSION_BYTES: usize = 768 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sessions: usize,
    /// Of those, how many may have a group, and so threads of their own.
    pub members: usize,
    pub threads: usize,
    pub descriptors: usize,
}

#[derive(Default)]
struct Tally {
    listeners: usize,
    members: usize,
    leases: usize,
    by_caller: HashMap<String, usize>,
}

struct Shared {
    capacity: Capacity,
    kafka: Settings,
    budget: MemoryBudget,
    tally: Mutex<Tally>,
    /// Held by the first of those who wait for a lease.
    queue: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Clone)]
pub struct Slots(Arc<Shared>);

/// One session's place, until it is dropped.
pub struct Slot {
    slots: Slots,
    caller: String,
    is_member: bool,
    _memory: Reservation,
}

/// A listener's right to a reader of its own, until it is dropped.
pub struct Lease(Slots);

impl Slots {
    pub fn new(capacity: Capacity, kafka: Settings, budget: MemoryBudget) -> Self {
        let (tally, queue, freed) = Default::default();
        Self(Arc::new(Shared {
            capacity,
            kafka,
            budget,
            tally,
            queue,
            freed,
        }))
    }

    pub fn take(&self, caller: &Caller, is_member: bool) -> Result<Slot, Problem> {
        let full = |cause: String| Reason::TooManySessions.because(cause);
        let (mut tally, name) = (lock(&self.0.tally), caller.name());
        let held = tally.by_caller.get(name).copied().unwrap_or_default();
        if let Some(most) = caller.max_sessions().filter(|&most| held >= most) {
            return Err(caller.refuse(full(format!("{name} has its limit of {most} sessions"))));
        }
        let (members, listeners) = (
            tally.members + usize::from(is_member),
            tally.listeners + usize::from(!is_member),
        );
        if let Some(shortage) = self.shortage(members, listeners) {
            return Err(full(format!("this replica {shortage}")));
        }
        let memory = self.0.budget.reserve(match is_member {
            true => GROUP_SESSION_BYTES,
            false => GROUPLESS_SESSION_BYTES,
        })?;
        (tally.members, tally.listeners) = (members, listeners);
        tally.by_caller.insert(name.to_owned(), held + 1);
        Ok(Slot {
            slots: self.clone(),
            caller: name.to_owned(),
            is_member,
            _memory: memory,
        })
    }

    /// It counts a connection for each session, and keeps room for listeners that fall behind.
    fn shortage(&self, members: usize, listeners: usize) -> Option<String> {
        let (capacity, (threads, descriptors)) = (self.0.capacity, self.0.kafka.cost_of_handle());
        let handles = COMMON_HANDLES + 2 * members + listeners.min(self.most_leases());
        if members + listeners > capacity.sessions {
            Some(format!("has its limit of {} sessions", capacity.sessions))
        } else if members > capacity.members {
            Some(format!(
                "has its limit of {} sessions with a group",
                capacity.members
            ))
        } else if SPARE_DESCRIPTORS + members + listeners + handles * descriptors
            > capacity.descriptors
        {
            Some(format!(
                "would pass its limit of {} open files",
                capacity.descriptors
            ))
        } else if SPARE_THREADS + members + handles * threads > capacity.threads {
            Some(format!(
                "would pass its limit of {} threads",
                capacity.threads
            ))
        } else {
            None
        }
    }

    /// A quarter of what the process can hold.
    fn most_leases(&self) -> usize {
        let (capacity, (threads, descriptors)) = (self.0.capacity, self.0.kafka.cost_of_handle());
        ((capacity.threads / threads).min(capacity.descriptors / descriptors) / 4)
            .clamp(1, MOST_LEASES)
    }

    /// First come, first served.
    pub async fn lease_reader(&self) -> Lease {
        let _first = self.0.queue.lock().await;
        while self.leases() >= self.most_leases() {
            self.0.freed.notified().await;
        }
        lock(&self.0.tally).leases += 1;
        Lease(self.clone())
    }

    pub fn leases(&self) -> usize {
        lock(&self.0.tally).leases
    }

    pub fn are_readers_short(&self) -> bool {
        self.0.queue.try_lock().is_err()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut tally = lock(&self.slots.0.tally);
        tally.members -= usize::from(self.is_member);
        tally.listeners -= usize::from(!self.is_member);
        if let Some((caller, held @ 2..)) = tally.by_caller.remove_entry(&self.caller) {
            tally.by_caller.insert(caller, held - 1);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.0.tally).leases -= 1;
        self.0.0.freed.notify_one();
    }
}
