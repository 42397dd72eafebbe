//! One authenticated call: what it may do, and for how long.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{sync::watch, time::timeout};

use super::{
    AUDIT, Action, AuthConfig, Credentials, Grant, Kind,
    credentials::{ActiveConfig, AuthContext},
    rights::Rights,
};
use crate::model::{AclFilter, Filter, NewRecord, Problem, Reason, claimed_origins};

/// The wall clock may jump, so a long wait for an expiry is cut into these.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LOGGED_BYTES: usize = 2048;
/// More than any topic's name.
const QUOTED_BYTES: usize = 256;

#[derive(Clone)]
pub struct Caller {
    pub(super) credentials: Arc<Credentials>,
    pub(super) context: Arc<AuthContext>,
    pub(super) configs: watch::Receiver<Arc<ActiveConfig>>,
}

impl Caller {
    pub fn name(&self) -> &str {
        self.context
            .identity
            .principals
            .first()
            .map_or("", String::as_str)
    }

    pub fn peer(&self) -> String {
        let address = self.credentials.peer.address;
        match &self.context.first_address {
            Some(first) => format!("{first} through {address}"),
            None => address.to_string(),
        }
    }

    pub fn principals(&self) -> &[String] {
        &self.context.identity.principals
    }

    /// In seconds since 1970.
    pub fn expires(&self) -> Option<i64> {
        self.context.identity.expires
    }

    /// As it is now.
    pub fn config(&self) -> AuthConfig {
        self.configs.borrow().config.clone()
    }

    /// Those that name it, each with its line in the policy.
    pub fn grants(&self) -> Vec<(usize, Arc<Grant>)> {
        let policy = self.config().policy;
        policy.map_or(Vec::new(), |policy| {
            policy.grants_of(&self.context.identity)
        })
    }

    /// A bearer token with which this instance calls a peer's `method` for the caller.
    pub fn forwarding_token(&self, method: &str) -> Option<String> {
        (self.config().peer_secrets?).sign(&self.context.identity, self.peer(), method)
    }

    pub fn max_sessions(&self) -> Option<usize> {
        self.context.max_sessions
    }

    pub fn may(&self, action: Action, kind: Kind, name: &str) -> bool {
        self.context.rights.allow(action, kind, name)
    }

    /// It asks Kafka nothing, so a denial is the same whether or not the thing exists.
    pub fn require(&self, action: Action, kind: Kind, name: &str) -> Result<(), Problem> {
        match self.may(action, kind, name) {
            true => Ok(()),
            false => Err(self.deny(format!("{action} the {kind} {name:?}"))),
        }
    }

    /// For topics that the caller did not name, and so may not be told of.
    pub fn require_all_topics(
        &self,
        action: Action,
        mut topics: impl Iterator<Item = impl AsRef<str>>,
        that: &str,
    ) -> Result<(), Problem> {
        match topics.all(|topic| self.may(action, Kind::Topic, topic.as_ref())) {
            true => Ok(()),
            false => Err(self.deny(format!("{action} every topic that {that}"))),
        }
    }

    /// A replay or a retry delivers a record as if from the topic that its headers name, so to write
    /// those headers is to write to that topic.
    pub fn require_origins(&self, record: &NewRecord) -> Result<(), Problem> {
        let mut origins = claimed_origins(record);
        match origins.find(|origin| !self.may(Action::Produce, Kind::Topic, origin)) {
            None => Ok(()),
            Some(origin) => Err(self.deny(format!(
                "produce to the topic {:?}, which a `topicwire.` header names as the record's origin",
                &origin[..origin.floor_char_boundary(QUOTED_BYTES)]
            ))),
        }
    }

    pub fn require_some(&self, action: Action, kind: Kind) -> Result<(), Problem> {
        match self.context.rights.allow_some(action, kind) {
            true => Ok(()),
            false => Err(self.deny(format!("{action} any {kind}"))),
        }
    }

    pub fn require_writable(&self, what: &str) -> Result<(), Problem> {
        if !self.context.read_only {
            return Ok(());
        }
        let message = format!("{what} writes to Kafka, and this instance runs with --read-only");
        Err(self.refuse(Reason::ReadOnly.because(message)))
    }

    pub fn acl_filter(&self, action: Action, kind: Kind) -> AclFilter {
        match self.context.rights.clone() {
            Rights::All => AclFilter::default(),
            rights => AclFilter::new(move |name| rights.allow(action, kind, name)),
        }
    }

    /// Like [`Caller::acl_filter`], but by the rules in force at each use, for a call that takes
    /// long.
    pub fn live_acl_filter(&self, action: Action, kind: Kind) -> AclFilter {
        let credentials = self.credentials.clone();
        let configs = self.configs.clone();
        AclFilter::new(move |name| {
            let active = configs.borrow().clone();
            let context = active.authenticate(&credentials);
            context.is_ok_and(|context| context.rights.allow(action, kind, name))
        })
    }

    /// Refuses a filter that names what is not granted. Its pattern takes only what is.
    pub fn restrict(&self, action: Action, kind: Kind, filter: Filter) -> Result<Filter, Problem> {
        filter
            .names()
            .iter()
            .try_for_each(|name| self.require(action, kind, name))?;
        Ok(filter.within(self.acl_filter(action, kind)))
    }

    /// Logs a destructive call, and returns its cause for the lines that follow from it.
    pub fn audit(&self, request: &impl std::fmt::Debug) -> String {
        let caller = self.name();
        let peer = self.peer();
        let method = self.credentials.method;
        let request = format!("{request:?}");
        let request = &request[..request.floor_char_boundary(LOGGED_BYTES)];
        tracing::info!(target: AUDIT, caller, peer, method, request, "destructive call");
        format!("{method} from {peer} by {caller}")
    }

    /// Logs the call, and returns its cause. A dry run has none.
    pub fn audit_unless_dry(
        &self,
        request: &impl std::fmt::Debug,
        dry_run: bool,
    ) -> Result<Option<String>, Problem> {
        if dry_run {
            return Ok(None);
        }
        self.require_writable("anything but a dry run")?;
        Ok(Some(self.audit(request)))
    }

    /// Waits until its rights have changed, or its credentials are no longer good.
    pub async fn changed(mut self) -> Result<Self, Problem> {
        loop {
            let now = Timestamp::now().as_millisecond();
            let left = self
                .context
                .identity
                .expires
                .map(|at| at.saturating_mul(1000).saturating_sub(now));
            let wait = left.map_or(Duration::MAX, |ms| {
                LONGEST_WAIT.min(Duration::from_millis(ms.max(0) as u64))
            });
            if let Ok(Err(_)) = timeout(wait, self.configs.changed()).await {
                // The server is stopping, and ends its streams itself.
                std::future::pending::<()>().await;
            }
            let active = self.configs.borrow_and_update().clone();
            let context = active
                .authenticate(&self.credentials)
                .map_err(|error| self.refuse(error.into()))?;
            let before = std::mem::replace(&mut self.context, context);
            if before.rights != self.context.rights {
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
