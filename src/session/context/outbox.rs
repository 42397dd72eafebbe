//! Events on their way from a session's loop to its stream, bounded in bytes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::permits::SessionPermit;
use crate::{
    kafka::SharedNotify,
    memory::Holder,
    model::{FetchPosition, Problem, Reason, TopicIdPartition, limits},
    session::api::Event,
};

/// No new batch is made while this much waits.
const BATCH_BYTES: usize = 512 * 1024;

#[derive(Default)]
struct State {
    events: VecDeque<(Event, usize)>,
    batch_bytes: usize,
    other_bytes: usize,
    /// The last record that the stream has taken.
    written_id: u64,
    ending: Option<Result<(), Problem>>,
    abandoned: bool,
}

impl State {
    /// Folds it into the newer `positions`, so that a slow client does not pile such events up.
    fn take_unread_progress(&mut self, positions: &mut BTreeMap<TopicIdPartition, FetchPosition>) {
        let is_progress = |(event, _): &mut (Event, _)| matches!(event, Event::Progress { .. });
        if self.ending.is_none()
            && let Some((
                Event::Progress {
                    positions: mut older,
                    ..
                },
                weight,
            )) = self.events.pop_back_if(is_progress)
        {
            self.other_bytes -= weight;
            older.append(positions);
            *positions = older;
        }
    }

    fn bytes_like(&mut self, event: &Event) -> &mut usize {
        match event {
            Event::Batch(..) | Event::Checkpoint { .. } => &mut self.batch_bytes,
            _ => &mut self.other_bytes,
        }
    }
}

struct Shared {
    state: Mutex<State>,
    filled: Notify,
    session: SharedNotify,
    /// Unread events are memory too, so they keep the session's permit.
    permit: Arc<SessionPermit>,
}

/// The session's end. Dropping it ends the stream, with an internal error unless told otherwise.
pub struct Outbox(Arc<Shared>);

/// The stream's end. Dropping it tells the session that the client is gone.
pub struct Events(Arc<Shared>);

/// How far the stream has got.
pub struct WriteProgress {
    pub room: usize,
    /// Of events other than batches.
    pub unread_bytes: usize,
    pub written_id: u64,
    pub abandoned: bool,
    /// The client causes events, such as replies, and does not read them.
    pub overflowing: bool,
}

pub fn outbox(session: SharedNotify, permit: Arc<SessionPermit>) -> (Outbox, Events) {
    let shared = Arc::new(Shared {
        state: Mutex::default(),
        filled: Notify::new(),
        session,
        permit,
    });
    (Outbox(shared.clone()), Events(shared))
}

impl Outbox {
    pub fn push(&self, mut event: Event) {
        let mut state = self.0.state.lock();
        if let Event::Progress { positions, .. } = &mut event {
            state.take_unread_progress(positions);
        }
        let weight = weight(&event);
        if state.abandoned {
            return;
        } else if state.other_bytes > limits::UNREAD_EVENT_BYTES {
            // No later event may follow one that was dropped.
            state
                .ending
                .get_or_insert_with(|| Err(unread(limits::UNREAD_EVENT_BYTES)));
        }
        if state.ending.is_none() {
            *state.bytes_like(&event) += weight;
            state.events.push_back((event, weight));
            self.0.filled.notify_one();
        }
    }

    pub fn progress(&self) -> WriteProgress {
        let state = self.0.state.lock();
        WriteProgress {
            room: match state.abandoned {
                true => 0,
                false => BATCH_BYTES.saturating_sub(state.batch_bytes),
            },
            unread_bytes: state.other_bytes,
            written_id: state.written_id,
            abandoned: state.abandoned,
            overflowing: state.ending.is_some(),
        }
    }

    /// The stream ends so, after the events that wait.
    pub fn end(&self, ending: Result<(), Problem>) {
        self.0.state.lock().ending.get_or_insert(ending);
        self.0.filled.notify_one();
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.end(Err(
            Reason::Internal.because("the session stopped unexpectedly")
        ));
    }
}

pub fn unread(limit: usize) -> Problem {
    Reason::EventsUnread.because(format!(
        "over {} MiB of replies and other events went unread; read the stream while sending",
        limit / limits::MIB
    ))
}

impl Events {
    /// Knows the session's large records.
    pub fn holder(&self) -> Arc<Holder> {
        self.0.permit.holder.clone()
    }

    /// `None` is a clean end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>, Problem> {
        loop {
            if let Some(next) = self.try_next() {
                return next;
            }
            self.0.filled.notified().await;
        }
    }

    fn try_next(&self) -> Option<Result<Option<Event>, Problem>> {
        let mut state = self.0.state.lock();
        let Some((event, weight)) = state.events.pop_front() else {
            return Some(state.ending.clone()?.map(|()| None));
        };
        *state.bytes_like(&event) -= weight;
        if let Event::Batch(batch) = &event {
            state.written_id = batch.last_id().unwrap_or(state.written_id);
        }
        if matches!(event, Event::Batch(_) | Event::Checkpoint { .. }) {
            self.0.session.notify_one();
        }
        Some(Ok(Some(event)))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.0.state.lock().abandoned = true;
        self.0.session.notify_one();
    }
}

/// Roughly the memory that the event takes.
fn weight(event: &Event) -> usize {
    const PER_PARTITION: usize = 48;
    size_of::<Event>()
        + match event {
            Event::Batch(batch) => batch.bytes + batch.receipt.len(),
            Event::Checkpoint { receipt, .. } => receipt.len(),
            Event::TopicsMatched { added, removed } => {
                (added.len() + removed.len()) * PER_PARTITION
            }
            Event::Assigned(starts, _) => starts.len() * PER_PARTITION,
            Event::Shared(partitions) => partitions.len() * PER_PARTITION,
            Event::Committed(offsets) => offsets.len() * PER_PARTITION,
            Event::Progress { positions, .. } => positions.len() * PER_PARTITION,
            Event::Revoking(partitions, _)
            | Event::Drained(partitions, _)
            | Event::Revoked { partitions, .. } => partitions.len() * PER_PARTITION,
            Event::Reply {
                command_id,
                problem,
                ignored_ids,
            } => {
                command_id.len()
                    + size_of_val(&ignored_ids[..])
                    + problem.as_ref().map_or(0, |problem| problem.message.len())
            }
            Event::Notice(notice) => notice.problem.message.len(),
            Event::Opened { .. } | Event::CaughtUp | Event::Move | Event::Readiness(_) => 0,
        }
}
