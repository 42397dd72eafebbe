//! One admitted call: what it may do, and for how long.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{sync::watch, time::timeout};

use super::{
    AUDIT, Action, Credentials, Kind,
    gate::{Era, Standing},
    rights::Rights,
};
use crate::model::{Fence, Filter, Problem, Reason};

/// The wall clock may jump, so a long wait for an expiry is cut into these.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LOGGED_BYTES: usize = 2048;

#[derive(Clone)]
pub struct Caller {
    credentials: Arc<Credentials>,
    standing: Arc<Standing>,
    eras: watch::Receiver<Arc<Era>>,
}

impl Caller {
    pub(super) fn new(
        credentials: Credentials,
        standing: Arc<Standing>,
        eras: watch::Receiver<Arc<Era>>,
    ) -> Self {
        Self {
            credentials: credentials.into(),
            standing,
            eras,
        }
    }

    pub fn name(&self) -> &str {
        self.standing
            .identity
            .principals
            .first()
            .map_or("", String::as_str)
    }

    pub fn peer(&self) -> String {
        self.credentials.peer.address.to_string()
    }

    pub fn most_sessions(&self) -> Option<usize> {
        self.standing.most_sessions
    }

    pub fn may(&self, action: Action, kind: Kind, name: &str) -> bool {
        self.standing.rights.allow(action, kind, name)
    }

    /// It asks Kafka nothing, so a denial is the same whether or not the thing exists.
    pub fn require(&self, action: Action, kind: Kind, name: &str) -> Result<(), Problem> {
        match self.may(action, kind, name) {
            true => Ok(()),
            false => Err(self.deny(format!("{action} the {kind} {name:?}"))),
        }
    }

    pub fn require_some(&self, action: Action, kind: Kind) -> Result<(), Problem> {
        match self.standing.rights.allow_some(action, kind) {
            true => Ok(()),
            false => Err(self.deny(format!("{action} any {kind}"))),
        }
    }

    pub fn require_writable(&self, what: &str) -> Result<(), Problem> {
        if !self.standing.read_only {
            return Ok(());
        }
        let message = format!("{what} writes to Kafka, and this replica runs with --read-only");
        Err(self.refuse(Reason::ReadOnly.because(message)))
    }

    pub fn fence(&self, action: Action, kind: Kind) -> Fence {
        match self.standing.rights.clone() {
            Rights::All => Fence::default(),
            rights => Fence::new(move |name| rights.allow(action, kind, name)),
        }
    }

    /// Like [`Caller::fence`], but by the rules in force at each use, for a call that takes long.
    pub fn live_fence(&self, action: Action, kind: Kind) -> Fence {
        let (credentials, eras) = (self.credentials.clone(), self.eras.clone());
        Fence::new(move |name| {
            let era = eras.borrow().clone();
            let standing = era.judge(&credentials);
            standing.is_ok_and(|standing| standing.rights.allow(action, kind, name))
        })
    }

    /// Refuses a filter that names what is not granted. Its pattern takes only what is.
    pub fn confine(&self, action: Action, kind: Kind, filter: Filter) -> Result<Filter, Problem> {
        filter
            .names()
            .iter()
            .try_for_each(|name| self.require(action, kind, name))?;
        Ok(filter.within(self.fence(action, kind)))
    }

    /// Logs a destructive call, and returns its cause for the lines that follow from it.
    pub fn audit(&self, request: &impl std::fmt::Debug) -> String {
        let (caller, peer, method) = (self.name(), self.peer(), self.credentials.method);
        let request = format!("{request:?}");
        let request = &request[..request.floor_char_boundary(LOGGED_BYTES)];
        tracing::info!(target: AUDIT, caller, peer, method, request, "destructive call");
        format!("{method} from {peer} by {caller}")
    }

    /// Waits until its rights are others, or its credentials are no longer good.
    pub async fn changed(mut self) -> Result<Self, Problem> {
        loop {
            let now = Timestamp::now().as_millisecond();
            let left = self
                .standing
                .identity
                .expires
                .map(|at| at.saturating_mul(1000).saturating_sub(now));
            let wait = left.map_or(Duration::MAX, |ms| {
                LONGEST_WAIT.min(Duration::from_millis(ms.max(0) as u64))
            });
            if let Ok(Err(_)) = timeout(wait, self.eras.changed()).await {
                // The server is stopping, and ends its streams itself.
                std::future::pending::<()>().await;
            }
            let era = self.eras.borrow_and_update().clone();
            let standing = era
                .judge(&self.credentials)
                .map_err(|it| self.refuse(it.into()))?;
            let before = std::mem::replace(&mut self.standing, standing);
            if before.rights != self.standing.rights {
                return Ok(self);
            }
        }
    }

    pub fn refuse(&self, problem: Problem) -> Problem {
        self.credentials.refuse(Some(self.name()), problem)
    }

    fn deny(&self, what: String) -> Problem {
        self.refuse(Reason::AccessDenied.because(format!("{} may not {what}", self.name())))
    }
}

pub fn rights_changed() -> Problem {
    Reason::RightsChanged.because("the caller's rights have changed; open again")
}
