//! The shared reader: one thread and one fetch, for every groupless session that is at a
//! partition's end.

use std::{collections::HashMap, io, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::fanout::FanoutBuffer;
use crate::{
    background,
    kafka::{self, Pace, Reader, Settings, SharedNotify},
    memory::{MemoryBudget, Reservation},
    model::{Isolation, TopicId, TopicName},
    topics::{View, Watcher},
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
    /// Their threads end with `shutdown`.
    pub fn start(
        settings: &Settings,
        watcher: &Watcher,
        buffer_bytes: usize,
        budget: &MemoryBudget,
        shutdown: &CancellationToken,
    ) -> io::Result<Self> {
        let buffer_bytes = buffer_bytes.min(budget.total() / 8);
        let start = |isolation| {
            let shared = SharedFetcher {
                buffer: Arc::new(Mutex::new(FanoutBuffer::new(buffer_bytes))),
                notify: SharedNotify::default(),
            };
            let fetch_loop = FetchLoop {
                shared: shared.clone(),
                settings: settings.clone(),
                watcher: watcher.clone(),
                isolation,
                reader: None,
                known: HashMap::new(),
                view: None,
                memory: budget.empty_reservation(),
            };
            let shutdown = shutdown.clone();
            background::spawn_thread("shared-reader", || {
                shutdown.run_until_cancelled_owned(fetch_loop.run())
            })?;
            io::Result::Ok(shared)
        };
        Ok(Self([
            start(Isolation::ReadCommitted)?,
            start(Isolation::ReadUncommitted)?,
        ]))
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
}

struct FetchLoop {
    shared: SharedFetcher,
    settings: Settings,
    watcher: Watcher,
    isolation: Isolation,
    /// Only while somebody listens.
    reader: Option<Reader>,
    /// Every topic that the reader has read, as librdkafka remembers it.
    known: HashMap<TopicName, Option<TopicId>>,
    view: Option<watch::Receiver<View>>,
    /// What the buffer holds.
    memory: Reservation,
}

impl FetchLoop {
    async fn run(mut self) {
        loop {
            self.memory.set(self.shared.buffer.lock().bytes());
            let changed = async { self.view.as_mut()?.changed().await.ok() };
            let is_busy = self
                .reader
                .as_ref()
                .is_some_and(|reader| !reader.is_drained());
            tokio::select! {
                biased;
                Some(()) = changed => self.follow_cluster(),
                () = tokio::task::yield_now(), if is_busy => {}
                () = self.shared.notify.notified() => {}
            }
            if let Err(error) = self.apply_changes() {
                tracing::warn!(cause = error.message, "the shared reader failed");
                self.shared.with(|buffer| buffer.close_unless(|_, _| false));
                self.discard_reader();
            }
            let Some(reader) = &mut self.reader else {
                continue;
            };
            let events = reader.poll(BYTES_PER_POLL);
            if reader.needs_replacement() {
                self.watcher
                    .eventually_fresh(&reader.replaced_topics())
                    .await;
                self.follow_cluster();
                self.discard_reader();
            } else if !events.is_empty() {
                self.shared.with(|buffer| {
                    events
                        .into_iter()
                        .for_each(|event| buffer.on_reader_event(event))
                });
            }
        }
    }

    /// Old leader epochs could stall a new topic of the same name, so that takes a new reader.
    fn follow_cluster(&mut self) {
        let catalog = self.watcher.current();
        self.shared
            .with(|buffer| buffer.close_unless(|partition, id| catalog.has(&partition.topic, id)));
        if !self.known.iter().all(|(name, id)| catalog.has(name, *id)) {
            self.discard_reader();
        }
    }

    fn discard_reader(&mut self) {
        self.known.clear();
        if let Some(reader) = self.reader.take() {
            drop(background::run_detached(move || drop(reader)));
        }
        self.shared.with(FanoutBuffer::fetch_again);
    }

    fn apply_changes(&mut self) -> Result<(), kafka::Error> {
        if !self.shared.buffer.lock().has_changes() {
            return Ok(());
        }
        self.view.get_or_insert_with(|| self.watcher.follow());
        self.follow_cluster();
        let (changes, is_idle) = self.shared.with(|buffer| {
            let changes = buffer.take_changes();
            let started = changes.iter().filter(|(_, position)| position.is_some());
            self.known.extend(
                started.map(|(partition, _)| (partition.topic.clone(), buffer.topic_id(partition))),
            );
            (changes, buffer.is_empty())
        });
        if is_idle {
            self.view = None;
            self.discard_reader();
            return Ok(());
        }
        let settings = &self.settings;
        let notify = self.shared.notify.clone();
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(Reader::new(
                settings,
                None,
                "topicwire-shared",
                self.isolation,
                Pace::Brisk,
                notify,
            )?),
        };
        reader.set_positions(&changes)
    }
}
