//! The shared reader: one task, and one long poll for each broker, for every session that is at a
//! partition's end.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::fanout::FanoutBuffer;
use crate::{
    kafka::{FetchMode, Readers, SharedNotify},
    memory::MemoryBudget,
    model::Isolation,
};

const BYTES_PER_POLL: usize = 512 * 1024;

#[derive(Clone)]
pub struct SharedFetcher {
    buffer: Arc<Mutex<FanoutBuffer>>,
    /// The reader's.
    notify: SharedNotify,
}

/// One for each isolation level.
#[derive(Clone)]
pub struct SharedFetchers([SharedFetcher; 2]);

impl SharedFetchers {
    pub fn new(buffer_bytes: usize, budget: &MemoryBudget) -> Self {
        let buffer_bytes = buffer_bytes.min(budget.total() / 8);
        Self([(); 2].map(|()| SharedFetcher {
            buffer: Arc::new(Mutex::new(FanoutBuffer::new(buffer_bytes))),
            notify: SharedNotify::default(),
        }))
    }

    pub fn of(&self, isolation: Isolation) -> SharedFetcher {
        self.0[usize::from(isolation == Isolation::ReadUncommitted)].clone()
    }
}

impl SharedFetcher {
    /// Afterwards it wakes whoever the work concerns.
    pub fn with<T>(&self, work: impl FnOnce(&mut FanoutBuffer) -> T) -> T {
        let mut buffer = self.buffer.lock();
        let outcome = work(&mut buffer);
        let to_notify = buffer.take_notifications();
        let has_changes = buffer.has_changes();
        drop(buffer);
        to_notify
            .iter()
            .chain(has_changes.then_some(&self.notify))
            .for_each(|notify| notify.notify_one());
        outcome
    }

    /// Runs until it is dropped.
    pub async fn run(self, readers: Readers, isolation: Isolation, budget: MemoryBudget) {
        let mut reader = readers.open(
            "topicwire-shared",
            isolation,
            FetchMode::Shared,
            self.notify.clone(),
        );
        let mut memory = budget.empty_reservation();
        loop {
            match reader.is_drained() {
                true => self.notify.notified().await,
                false => tokio::task::yield_now().await,
            }
            let changes = self.buffer.lock().take_changes();
            reader.set_positions(changes);
            let events = reader.poll(BYTES_PER_POLL);
            memory.set(self.with(|buffer| {
                events
                    .into_iter()
                    .for_each(|event| buffer.on_reader_event(event));
                buffer.set_throttled(reader.is_throttled());
                buffer.report_progress(Instant::now());
                buffer.bytes_without_large()
            }));
        }
    }
}
