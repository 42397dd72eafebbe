//! Opens sessions, gives each its task, and lists them.

use std::{sync::Arc, time::SystemTime};

use tokio::sync::mpsc;
use tracing::Instrument;

use super::{
    api::{Request, Spec, Takeover},
    context::{Events, Inbox, Services, SessionContext, Summary, outbox::outbox, shutting_down},
    driver,
    fetch::SharedFetchers,
    permissions::SessionPermissions,
    state::Stats,
};
use crate::{
    access::{AUDIT, Caller},
    kafka::SharedNotify,
    model::Problem,
};

/// Commands wait here while the session is busy. Their sender bounds their size.
const WAITING_REQUESTS: usize = 256;
const WAITING_OPERATOR_COMMANDS: usize = 8;

#[derive(Clone)]
pub struct Sessions {
    services: Arc<Services>,
    shared_fetchers: SharedFetchers,
}

impl Sessions {
    pub fn new(services: Services, shared_fetchers: SharedFetchers) -> Self {
        Self {
            services: Arc::new(services),
            shared_fetchers,
        }
    }

    pub fn instance(&self) -> &str {
        &self.services.instance
    }

    /// Adds a figure up over the open sessions.
    pub fn total(&self, of: fn(&Summary) -> usize) -> usize {
        let summaries = self.services.summaries.lock();
        summaries.values().map(|summary| of(&summary.lock())).sum()
    }

    /// Sorted by id.
    pub fn list(&self, is_wanted: impl Fn(&Summary) -> bool) -> Vec<Summary> {
        let summaries = self.services.summaries.lock();
        let locked = summaries.values().map(|summary| summary.lock());
        locked
            .filter(|summary| is_wanted(summary))
            .map(|summary| summary.clone())
            .collect()
    }

    /// Starts a session. What Kafka refuses arrives as the end of its events.
    pub fn open(
        &self,
        (mut spec, takeover): (Spec, Option<Box<Takeover>>),
        command_id: String,
        caller: Caller,
    ) -> Result<(mpsc::Sender<Request>, Events), Problem> {
        let running = self.services.tasks.token();
        if self.services.shutdown.is_cancelled() {
            return Err(shutting_down());
        }
        let permissions = SessionPermissions::new(caller.clone(), &spec);
        spec.source = permissions.restrict(spec.source)?;
        let permit = self
            .services
            .permits
            .acquire(&caller, spec.kind.resumes_from_commits())?;
        let id = format!("{:016x}", fastrand::u64(..));
        let group = spec.kind.group_id();
        if spec.kind.resumes_from_commits() || spec.kind.is_queue() {
            // What this session acks, the group's other workers never get.
            tracing::info!(
                target: AUDIT,
                caller = caller.name(),
                peer = caller.peer(),
                method = "Subscribe",
                group,
                client = spec.client_id,
                session = id,
                "committing for a group"
            );
        }
        let span = tracing::info_span!(
            "session",
            id,
            client = spec.client_id,
            group,
            caller = caller.name()
        );
        let (operator, operator_commands) = mpsc::channel(WAITING_OPERATOR_COMMANDS);
        let summary = Summary {
            id: id.clone(),
            client_id: spec.client_id.clone(),
            caller: caller.name().to_owned(),
            peer: caller.peer(),
            group_id: group.map(str::to_owned),
            assignor: None,
            open_time: SystemTime::now(),
            topics: Vec::new(),
            partitions: Vec::new(),
            stats: Stats::default(),
            has_own_reader: false,
            dead_letter_topic: spec.dead_letter_topic.clone(),
            operator,
        };
        let context = SessionContext {
            id,
            services: self.services.clone(),
            notify: SharedNotify::default(),
            permit: Arc::new(permit),
            summary: Arc::new(summary.into()),
        };
        let shared = self.shared_fetchers.of(spec.isolation);
        let (outbox, events) = outbox(context.notify.clone(), context.permit.clone());
        let (sender, requests) = mpsc::channel(WAITING_REQUESTS);
        let session = async move {
            let inbox = Inbox::new(requests, operator_commands);
            let outcome = driver::run(
                &context,
                &outbox,
                inbox,
                (spec, takeover),
                permissions,
                shared,
                command_id,
            )
            .await;
            match &outcome {
                Ok(()) => tracing::info!("closed"),
                Err(problem) => tracing::info!(
                    reason = problem.reason.name(),
                    cause = problem.message,
                    "ended"
                ),
            }
            drop(context);
            outbox.end(outcome);
            drop(running);
        };
        tokio::spawn(session.instrument(span));
        Ok((sender, events))
    }
}
