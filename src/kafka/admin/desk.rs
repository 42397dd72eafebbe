//! Runs admin calls, and replaces their handle when it cannot be trusted.
//!
//! The handle is a consumer with an unused group id, because librdkafka's group calls crash on
//! any other kind when a coordinator moves.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::kafka::{
    Error, Fault, KafkaConfig, Settings, SharedNotify,
    ffi::{ClassicGroup, Event, Handle, Request},
};

pub const CALLS_IN_FLIGHT: usize = 256;

const CALLS_PER_DESK: usize = 16;
const MOST_DESKS: usize = 6;
/// Outlasts the pause between two samples of lag.
const RUSH_MEMORY: Duration = Duration::from_secs(15);

/// A run of failures makes no more than one new handle in this time.
const SHORTEST_SERVICE: Duration = Duration::from_millis(500);

/// Reads the result for the caller, and says whether the call went well.
type Finish = Box<dyn FnOnce(Result<&Event, Error>) -> bool + Send>;

pub enum Work {
    /// Of this broker, or else of whichever librdkafka finds right.
    Ask(Request, Option<i32>, Finish),
    ClassicGroups(
        Option<String>,
        oneshot::Sender<Result<Vec<ClassicGroup>, Error>>,
    ),
}

impl Work {
    fn fail(self, error: Error) {
        match self {
            Self::Ask(.., finish) => drop(finish(Err(error))),
            Self::ClassicGroups(_, reply) => drop(reply.send(Err(error))),
        }
    }
}

pub struct Call {
    pub work: Work,
    pub deadline: Instant,
}

pub fn too_late() -> Error {
    Fault::Retriable.because("Kafka did not answer in time")
}

/// One handle. It is destroyed once it takes no new calls, and those on it have ended.
struct Desk {
    handle: Arc<Handle>,
    since: Instant,
    /// A call failed, so it may hold a pending request. Or it takes a dead broker for a
    /// coordinator, or for the controller that describes topics, which librdkafka does not correct
    /// by itself.
    is_suspect: Cell<bool>,
    /// A write is overdue. Only destroying the handle keeps it from reaching Kafka later.
    condemned: CancellationToken,
}

pub async fn serve(settings: &Settings, mut inbox: mpsc::Receiver<Call>) {
    let notify = SharedNotify::default();
    let mut running = FuturesUnordered::new();
    let mut desks = Vec::<Rc<Desk>>::new();
    let mut last_rush = Instant::now();
    loop {
        tokio::select! {
            call = inbox.recv(), if running.len() < CALLS_IN_FLIGHT => {
                let Some(call) = call else { return };
                if running.len() >= CALLS_PER_DESK {
                    last_rush = Instant::now();
                }
                let allowed = match &call.work {
                    Work::Ask(request, ..) if request.writes() => settings.check_writable(),
                    _ => Ok(()),
                };
                match allowed.and_then(|()| choose(&mut desks, settings, &notify)) {
                    Ok(desk) => running.push(desk.run(call)),
                    Err(error) => call.work.fail(error),
                }
            }
            Some(()) = running.next() => {
                desks.retain(|desk| !desk.must_go());
                if last_rush.elapsed() > RUSH_MEMORY {
                    desks.truncate(1);
                }
            }
            () = notify.notified() => desks.iter().for_each(|desk| drop(desk.handle.discard_events())),
        }
    }
}

/// A broker answers one request of a connection at a time, so a rush is spread over a few handles.
fn choose(
    desks: &mut Vec<Rc<Desk>>,
    settings: &Settings,
    notify: &SharedNotify,
) -> Result<Rc<Desk>, Error> {
    desks.retain(|desk| !desk.must_go());
    let quietest = desks.iter().min_by_key(|desk| Rc::strong_count(desk));
    match quietest
        .filter(|desk| Rc::strong_count(desk) <= CALLS_PER_DESK || desks.len() == MOST_DESKS)
    {
        Some(desk) => Ok(desk.clone()),
        None => Desk::open(settings, notify).inspect(|desk| desks.push(desk.clone())),
    }
}

impl Desk {
    fn open(settings: &Settings, notify: &SharedNotify) -> Result<Rc<Self>, Error> {
        Ok(Rc::new(Self {
            handle: Arc::new(Handle::consumer(settings, KafkaConfig::admin, notify)?),
            since: Instant::now(),
            is_suspect: Cell::new(false),
            condemned: CancellationToken::new(),
        }))
    }

    fn must_go(&self) -> bool {
        self.condemned.is_cancelled()
            || self.handle.is_outdated()
            || self.is_suspect.get() && self.since.elapsed() > SHORTEST_SERVICE
    }

    async fn run(self: Rc<Self>, Call { work, deadline }: Call) {
        // Ends before the caller's wait does, so that the answers of healthy brokers still reach
        // it.
        let left = deadline.duration_since(Instant::now());
        let time_limit = left - Duration::from_millis(200).min(left / 4);
        match work {
            _ if time_limit < Duration::from_millis(5) => work.fail(too_late()),
            Work::Ask(request, broker, finish) => {
                let asked = self.ask(&request, broker, finish, time_limit, deadline);
                self.condemned.run_until_cancelled(asked).await;
            }
            Work::ClassicGroups(only, reply) => {
                let handle = self.handle.clone();
                let look = move || {
                    reply
                        .send(handle.classic_groups(only.as_deref(), time_limit))
                        .is_ok()
                };
                spawn_blocking(look).await.ok();
            }
        }
    }

    async fn ask(
        &self,
        request: &Request,
        broker: Option<i32>,
        finish: Finish,
        time_limit: Duration,
        deadline: Instant,
    ) {
        let notify = SharedNotify::default();
        let queue = self.handle.new_queue(&notify);
        let answer = async {
            request.send_to(broker, &self.handle, &queue, time_limit)?;
            loop {
                match queue.poll() {
                    Some(event) => return Ok(event),
                    None => notify.notified().await,
                }
            }
        };
        let answer = timeout_at(deadline, answer).await;
        if answer.is_err() && request.writes() {
            self.condemned.cancel();
        }
        let answer = answer.unwrap_or_else(|_| Err(too_late()));
        let went_well = finish(answer.as_ref().map_err(Error::clone));
        if !went_well {
            self.is_suspect.set(true);
        }
    }
}
