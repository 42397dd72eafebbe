//! Offset and group calls, made on one thread and one handle for the whole server.
//!
//! The handle is a consumer with an unused group id, because librdkafka's group calls crash on
//! any other kind when a coordinator moves.

use std::{collections::BTreeMap, io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    runtime,
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    Bell, Error, Fault, Settings,
    ffi::{Entry, Event, Handle, Request},
};
use crate::model::{GroupDescription, GroupState, Isolation, Partition, Position, StoredOffset};

const CALLS_IN_FLIGHT: usize = 256;

/// librdkafka merges the brokers' answers in quadratic time.
const PARTITIONS_PER_REQUEST: usize = 1000;

/// Reads the result for the caller, and says whether the call went well.
type Finish = Box<dyn FnOnce(Result<&Event, Error>) -> bool + Send>;

struct Call {
    request: Request,
    deadline: Instant,
    finish: Finish,
}

/// Its thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Admin {
    calls: mpsc::Sender<Call>,
}

impl Admin {
    pub fn start(settings: Settings) -> io::Result<Self> {
        let (calls, inbox) = mpsc::channel(CALLS_IN_FLIGHT);
        let runtime = runtime::Handle::current();
        std::thread::Builder::new()
            .name("kafka-admin".into())
            .spawn(move || runtime.block_on(serve(&settings, inbox)))?;
        Ok(Self { calls })
    }

    /// The offset at `position`, or `None` for a time after the last record. A partition whose
    /// leader did not answer is left out.
    pub async fn offsets(
        &self,
        partitions: &[Partition],
        position: Position,
        isolation: Isolation,
        deadline: Instant,
    ) -> Result<BTreeMap<Partition, Option<i64>>, Error> {
        const NO_SUCH_TIME: i64 = -1;
        let mut offsets = BTreeMap::new();
        for partitions in partitions.chunks(PARTITIONS_PER_REQUEST) {
            let request = Request::ListOffsets {
                partitions: partitions.to_vec(),
                position,
                isolation,
            };
            let entries = match self.call(request, deadline, |e| e.listed_offsets()).await {
                Err(error) if error.is_permanent() => return Err(error),
                answer => answer.unwrap_or_default(),
            };
            for entry in entries {
                match (entry.outcome, entry.stored.cursor.offset, position) {
                    (Err(error), ..) if error.is_permanent() => {
                        let message = format!("{}: {error}", entry.partition);
                        return Err(error.fault.because(message));
                    }
                    (Ok(()), offset @ 0.., _) => offsets.insert(entry.partition, Some(offset)),
                    (Ok(()), NO_SUCH_TIME, Position::Time(_)) => {
                        offsets.insert(entry.partition, None)
                    }
                    _ => None,
                };
            }
        }
        // The handle may not know yet of a new partition or leader. This tells it, for the retry.
        let unanswered = partitions.iter().filter(|p| !offsets.contains_key(p));
        if let Some(refresh) = Request::refresh(unanswered.map(|p| &p.topic)) {
            self.call(refresh, deadline, |_| Ok(())).await.ok();
        }
        Ok(offsets)
    }

    /// Whether the broker checks no rights. In doubt, no.
    pub async fn is_open_to_all(&self, broker: i32, deadline: Instant) -> bool {
        let read = |event: &Event| event.setting("authorizer.class.name");
        let authorizer = self.call(Request::BrokerSettings(broker), deadline, read);
        matches!(authorizer.await, Ok(Some(name)) if name.is_empty())
    }

    pub async fn describe_group(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<GroupDescription, Error> {
        let read = |event: &Event| match event.group_description() {
            Err(error) if error.fault == Fault::UnknownGroup => Ok(GroupDescription {
                state: GroupState::Vacant,
                broker_assigns: false,
                assignor: String::new(),
                members: Vec::new(),
                coordinator: None,
            }),
            other => other,
        };
        (self.call(Request::DescribeGroup(group.into()), deadline, read)).await
    }

    /// What the group has committed for `partitions`, or for any partition.
    pub async fn committed(
        &self,
        group: &str,
        partitions: Option<Vec<Partition>>,
        deadline: Instant,
    ) -> Result<BTreeMap<Partition, StoredOffset>, Error> {
        let read = |event: &Event| {
            let entries = match event.group_offsets() {
                Err(error) if error.fault == Fault::UnknownGroup => Vec::new(),
                other => other?,
            };
            first_error(&entries)?;
            let stored = entries.into_iter().filter(|e| e.stored.cursor.offset >= 0);
            Ok(stored.map(|e| (e.partition, e.stored)).collect())
        };
        let request = Request::GroupOffsets(group.into(), partitions);
        self.call(request, deadline, read).await
    }

    /// Commits for a group that has no members. Nothing is sent to Kafka after `deadline`.
    pub async fn set_offsets(
        &self,
        group: &str,
        offsets: Vec<(Partition, StoredOffset)>,
        deadline: Instant,
    ) -> Result<(), Error> {
        let request = Request::SetGroupOffsets(group.into(), offsets);
        (self.call(request, deadline, |e| first_error(&e.offsets_set()?))).await
    }

    async fn call<T: Send + 'static>(
        &self,
        request: Request,
        deadline: Instant,
        read: impl FnOnce(&Event) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let finish = Box::new(move |event: Result<&Event, Error>| {
            let result = event.and_then(read);
            let went_well = !matches!(&result, Err(error) if error.fault == Fault::Passing);
            // The caller may have stopped waiting.
            reply.send(result).ok();
            went_well
        });
        let call = Call {
            request,
            deadline,
            finish,
        };
        let exchange = async {
            self.calls.send(call).await.ok()?;
            answer.await.ok()
        };
        match timeout_at(deadline, exchange).await {
            Ok(Some(result)) => result,
            Ok(None) => Err(Fault::Passing.because("the call to Kafka was interrupted")),
            Err(_) => Err(too_late()),
        }
    }
}

fn first_error(entries: &[Entry]) -> Result<(), Error> {
    entries.iter().try_for_each(|entry| entry.outcome.clone())
}

fn too_late() -> Error {
    Fault::Passing.because("Kafka did not answer in time")
}

async fn serve(settings: &Settings, mut inbox: mpsc::Receiver<Call>) {
    while let Some(first) = inbox.recv().await {
        let bell = Bell::default();
        match Handle::consumer(&settings.admin(), &bell) {
            Ok(handle) => serve_on(&handle, &bell, first, &mut inbox).await,
            Err(error) => drop((first.finish)(Err(error))),
        }
    }
}

/// Returns when the handle must go, which interrupts the calls on it.
async fn serve_on(handle: &Handle, bell: &Bell, first: Call, inbox: &mut mpsc::Receiver<Call>) {
    let mut running = FuturesUnordered::from_iter([run(handle, first)]);
    loop {
        tokio::select! {
            call = inbox.recv(), if running.len() < CALLS_IN_FLIGHT => match call {
                Some(call) => running.push(run(handle, call)),
                None => return,
            },
            Some(handle_is_sound) = running.next() => if !handle_is_sound {
                return;
            },
            () = bell.notified() => drop(handle.discard_events()),
        }
    }
}

/// Says whether the handle may be kept. After a failed group call it may hold a request that is
/// still pending, or a stale coordinator, which librdkafka never forgets by itself.
async fn run(handle: &Handle, call: Call) -> bool {
    // Ends before the caller's wait does, so that the answers of healthy brokers still reach it.
    const MARGIN: Duration = Duration::from_millis(200);
    let patience = (call.deadline.duration_since(Instant::now())).saturating_sub(MARGIN);
    if patience.is_zero() {
        (call.finish)(Err(too_late()));
        return true;
    }
    let bell = Bell::default();
    let queue = handle.new_queue(&bell);
    let answer = async {
        call.request.send(handle, &queue, patience)?;
        loop {
            match queue.poll() {
                Some(event) => return Ok(event),
                None => bell.notified().await,
            }
        }
    };
    let answer = (timeout_at(call.deadline, answer).await).unwrap_or_else(|_| Err(too_late()));
    let went_well = (call.finish)(answer.as_ref().map_err(Error::clone));
    went_well || !call.request.goes_to_coordinator()
}
