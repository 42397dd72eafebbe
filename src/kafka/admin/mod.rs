//! Offset and group calls, made on one thread for the whole server.

mod cluster;
mod desk;
mod groups;
mod rights;
mod routes;

use std::{io, sync::Arc};

use cluster::OffsetLookups;
pub use cluster::{MetadataByTopic, TopicMetadata};
use desk::{CALLS_IN_FLIGHT, Call, Work, too_late};
pub use rights::{Operation, Operations};
use routes::Routes;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    Error, Fault, Settings,
    ffi::{Event, Request},
};
use crate::background;

/// Its thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Admin {
    calls: mpsc::Sender<Call>,
    routes: Option<Arc<Routes>>,
    offset_lookups: Arc<OffsetLookups>,
}

impl Admin {
    pub fn start(settings: Settings) -> io::Result<Self> {
        let (calls, inbox) = mpsc::channel(CALLS_IN_FLIGHT);
        let serve = async move || desk::serve(&settings, inbox).await;
        background::spawn_thread("kafka-admin", serve)?;
        Ok(Self {
            calls,
            routes: None,
            offset_lookups: Arc::default(),
        })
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
            let went_well = !matches!(&result, Err(error) if error.fault == Fault::Retriable);
            // The caller may have stopped waiting.
            reply.send(result).ok();
            went_well
        });
        let route = self.routes.as_ref().zip(request.group());
        let broker = route.and_then(|(routes, group)| routes.coordinator(group));
        let result = self
            .exchange(Work::Ask(request, broker, finish), answer, deadline)
            .await;
        if broker.is_some()
            && result
                .as_ref()
                .is_err_and(|error| error.fault == Fault::Retriable)
        {
            self.routes.iter().for_each(|routes| routes.doubt());
        }
        result
    }

    async fn exchange<T>(
        &self,
        work: Work,
        answer: oneshot::Receiver<Result<T, Error>>,
        deadline: Instant,
    ) -> Result<T, Error> {
        let exchange = async {
            self.calls.send(Call { work, deadline }).await.ok()?;
            answer.await.ok()
        };
        match timeout_at(deadline, exchange).await {
            Ok(Some(result)) => result,
            Ok(None) => Err(Fault::Retriable.because("the call to Kafka was interrupted")),
            Err(_) => Err(too_late()),
        }
    }
}
