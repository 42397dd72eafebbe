//! Bounds sessions: by the flags, by caller, and by what the process can hold.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    access::Caller,
    kafka::Settings,
    memory::{Holder, MemoryBudget, Reservation},
    model::{Problem, Reason},
};

/// For the producer, and as much again for the connections that all sessions share.
const COMMON_HANDLES: usize = 16;
const SPARE_THREADS: usize = 128;
const SPARE_DESCRIPTORS: usize = 64;
/// What an idle session takes, and an eighth more.
const GROUPLESS_SESSION_BYTES: usize = 72 * 1024;
/// The same with a thread and a librdkafka client.
const GROUP_SESSION_BYTES: usize = 512 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sessions: usize,
    /// Of those, how many may have a group, and so threads of their own.
    pub members: usize,
    pub threads: usize,
    pub descriptors: usize,
}

#[derive(Default)]
struct Counts {
    groupless: usize,
    members: usize,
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
    is_member: bool,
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
        is_member: bool,
    ) -> Result<SessionPermit, Problem> {
        let full = |cause: String| Reason::TooManySessions.because(cause);
        let mut counts = self.counts.lock();
        let name = caller.name();
        let held = counts.by_caller.get(name).copied().unwrap_or_default();
        if let Some(most) = caller.max_sessions().filter(|&most| held >= most) {
            return Err(caller.refuse(full(format!("{name} has its limit of {most} sessions"))));
        }
        let members = counts.members + usize::from(is_member);
        let groupless = counts.groupless + usize::from(!is_member);
        if let Some(shortage) = self.shortage(members, groupless) {
            return Err(full(format!("this instance {shortage}")));
        }
        let memory = self.budget.reserve(match is_member {
            true => GROUP_SESSION_BYTES,
            false => GROUPLESS_SESSION_BYTES,
        })?;
        counts.members = members;
        counts.groupless = groupless;
        counts.by_caller.insert(name.to_owned(), held + 1);
        Ok(SessionPermit {
            holder: Holder::new(&self.budget),
            permits: self.clone(),
            caller: name.to_owned(),
            is_member,
            _memory: memory,
        })
    }

    /// It counts a gRPC connection for each session.
    fn shortage(&self, members: usize, groupless: usize) -> Option<String> {
        let capacity = self.capacity;
        let (threads, descriptors) = self.kafka.cost_of_handle();
        let handles = COMMON_HANDLES + members;
        if members + groupless > capacity.sessions {
            Some(format!("has its limit of {} sessions", capacity.sessions))
        } else if members > capacity.members {
            Some(format!(
                "has its limit of {} sessions with a group",
                capacity.members
            ))
        } else if SPARE_DESCRIPTORS + members + groupless + handles * descriptors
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
}

impl Drop for SessionPermit {
    fn drop(&mut self) {
        let mut counts = self.permits.counts.lock();
        counts.members -= usize::from(self.is_member);
        counts.groupless -= usize::from(!self.is_member);
        if let Some((caller, held @ 2..)) = counts.by_caller.remove_entry(&self.caller) {
            counts.by_caller.insert(caller, held - 1);
        }
    }
}
