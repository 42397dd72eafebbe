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
    Bell, Error, Fault, Settings,
    ffi::{ClassicGroup, Event, Handle, Request},
};

pub const CALLS_IN_FLIGHT: usize = 256;

/// A run of failures makes no more than one new handle in this time.
const SHORTEST_SERVICE: Duration = Duration::from_millis(500);

/// Reads the result for the caller, and says whether the call went well.
type Finish = Box<dyn FnOnce(Result<&Event, Error>) -> bool + Send>;

pub enum Work {
    Ask(Request, Finish),
    ClassicGroup(String, oneshot::Sender<Result<Option<ClassicGroup>, Error>>),
}

impl Work {
    fn fail(self, error: Error) {
        match self {
            Self::Ask(_, finish) => drop(finish(Err(error))),
            Self::ClassicGroup(_, reply) => drop(reply.send(Err(error))),
        }
    }
}

pub struct Call {
    pub work: Work,
    pub deadline: Instant,
}

pub fn too_late() -> Error {
    Fault::Passing.because("Kafka did not answer in time")
}

/// One handle. It is destroyed once it takes no new calls, and those on it have ended.
struct Desk {
    handle: Arc<Handle>,
    since: Instant,
    /// A group call failed, so it may hold a pending request, or a stale coordinator, which
    /// librdkafka never forgets by itself.
    is_suspect: Cell<bool>,
    /// A write is overdue. Only destroying the handle keeps it from reaching Kafka later.
    condemned: CancellationToken,
}

pub async fn serve(settings: &Settings, mut inbox: mpsc::Receiver<Call>) {
    let (bell, mut running) = (Bell::default(), FuturesUnordered::new());
    let mut desk: Option<Rc<Desk>> = None;
    loop {
        tokio::select! {
                   call = inbox.recv(), if running.len() < CALLS_IN_FLIGHT => {
                       let Some(call) = call else { return };
                       let sound = desk.take().filter(|it| !it.must_go());
        match sound.map_or_else(|| Desk::open(settings, &bell), Ok) {
                           Ok(open) => running.push(desk.insert(open).clone().run(call)),
                           Err(error) => call.work.fail(error),
                       }
                   }
                   Some(()) = running.next() => drop(desk.take_if(|it| it.must_go())),
                   () = bell.notified() => desk.iter().for_each(|it| drop(it.handle.discard_events())),
               }
    }
}

impl Desk {
    fn open(settings: &Settings, bell: &Bell) -> Result<Rc<Self>, Error> {
        Ok(Rc::new(Self {
            handle: Arc::new(Handle::consumer(&settings.admin(), bell)?),
            since: Instant::now(),
            is_suspect: Cell::new(false),
            condemned: CancellationToken::new(),
        }))
    }

    fn must_go(&self) -> bool {
        self.condemned.is_cancelled()
            || self.is_suspect.get() && self.since.elapsed() > SHORTEST_SERVICE
    }

    async fn run(self: Rc<Self>, Call { work, deadline }: Call) {
        // Ends before the caller's wait does, so that the answers of healthy brokers still reach it.
        let left = deadline.duration_since(Instant::now());
        let patience = left - Duration::from_millis(200).min(left / 4);
        match work {
            _ if patience < Duration::from_millis(5) => work.fail(too_late()),
            Work::Ask(request, finish) => {
                let asked = self.ask(&request, finish, patience, deadline);
                self.condemned.run_until_cancelled(asked).await;
            }
            Work::ClassicGroup(id, reply) => {
                let handle = self.handle.clone();
                let look = move || reply.send(handle.classic_group(&id, patience)).is_ok();
                spawn_blocking(look).await.ok();
            }
        }
    }

    async fn ask(&self, request: &Request, finish: Finish, patience: Duration, deadline: Instant) {
        let bell = Bell::default();
        let queue = self.handle.new_queue(&bell);
        let answer = async {
            request.send(&self.handle, &queue, patience)?;
            loop {
                match queue.poll() {
                    Some(event) => return Ok(event),
                    None => bell.notified().await,
                }
            }
        };
        let answer = timeout_at(deadline, answer).await;
        if answer.is_err() && request.writes() {
            self.condemned.cancel();
        }
        let answer = answer.unwrap_or_else(|_| Err(too_late()));
        let went_well = finish(answer.as_ref().map_err(Error::clone));
        if !went_well && request.goes_to_coordinator() {
            self.is_suspect.set(true);
        }
    }
}
