//! Keeps what a session knows of its group's retry topics current, and creates a topic that a write
//! finds missing.
//!
//! Invariant: a record goes to the retry topic only if the last check found that safe for its source,
//! and the group's commits mark the topic, so that the group's later sessions find it.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{Completion, Driver};
use crate::{
    groups::{
        ADMIN_TIMEOUT,
        own_topics::{RetryTopicCheck, RetryTopics, check_retry_topic, retry_topics},
        retry_until,
    },
    model::{Problem, Reason, TopicName, reserved_topic},
    session::{
        api::{Notice, Retries},
        context::Services,
        missing_topics::MissingTopic,
        state::Destination,
    },
};

/// Neither another session's commits nor a change of settings sends this one an event.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// A check reads all of the group's commits, so a large group's members check less often.
const CHECK_INTERVAL_PER_COMMIT: Duration = Duration::from_millis(10);
/// Records wait in place until a check has covered their topic, and has seen the mark that another
/// member may be the one to make.
const CHECK_INTERVAL_IN_DOUBT: Duration = Duration::from_secs(1);
/// A write that keeps failing would otherwise ask for its topic many times a second.
const CREATION_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct OwnTopics {
    /// Set if the session joins its group.
    reserved_name: Option<TopicName>,
    next_check: Option<Instant>,
    is_checking: bool,
    /// Of the retry topic that the session names.
    check: RetryTopicCheck,
    is_marked: bool,
    /// Why records wait in place, as the client was last told.
    warning: Option<String>,
    /// By [`Destination`].
    last_creation: [Option<Instant>; 2],
}

impl OwnTopics {
    pub fn of_member(group: &str, now: Instant) -> Self {
        Self {
            reserved_name: Some(reserved_topic::retry_topic(group)),
            next_check: Some(now + CHECK_INTERVAL),
            ..Self::default()
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_check.filter(|_| !self.is_checking)
    }
}

#[derive(Default)]
pub struct Findings {
    pub retry_topics: RetryTopics,
    /// Unset if the session names no retry topic, or that is missing.
    pub check: Option<RetryTopicCheck>,
    commit_count: usize,
}

pub async fn find(
    services: &Services,
    group: &str,
    retries: &Retries,
    sources: &[TopicName],
) -> Result<Findings, Problem> {
    let (admin, catalog) = (&services.admin, services.watcher.current());
    let deadline = tokio::time::Instant::now() + ADMIN_TIMEOUT;
    let commits = retry_until(deadline, |deadline| admin.committed_so_far(group, deadline)).await?;
    let mut findings = Findings {
        retry_topics: retry_topics(admin, &catalog, (group, &commits), deadline).await?,
        check: None,
        commit_count: commits.len(),
    };
    if let Some(topic) = retries.topic.as_ref().and_then(|name| catalog.get(name)) {
        let schedule = (retries.schedule.steps().len(), retries.schedule.longest());
        let check = |deadline| check_retry_topic(admin, topic, sources, schedule, deadline);
        findings.check = Some(retry_until(deadline, check).await.map_err(|problem| {
            problem.reason.because(format!(
                "the retry topic {} cannot be checked, which takes DescribeConfigs: {problem}",
                topic.name
            ))
        })?);
    }
    Ok(findings)
}

impl Driver<'_> {
    /// `has_changed` says whether the session's own topics have.
    pub(super) fn check_own_topics_if_affected(&mut self, now: Instant, has_changed: bool) {
        let Some(reserved) = &self.own_topics.reserved_name else {
            return;
        };
        let is_new = !self.subscription.is_retry_topic(reserved)
            && self.view.borrow().catalog.get(reserved).is_some();
        if is_new || has_changed && self.spec.retries.topic.is_some() {
            self.own_topics.next_check = Some(now);
        }
    }

    pub(super) fn check_own_topics_if_due(&mut self, now: Instant) {
        let is_due = self.own_topics.deadline().is_some_and(|due| due <= now);
        let Some(group) = self.spec.kind.group_id().filter(|_| is_due) else {
            return;
        };
        self.own_topics.next_check = None;
        self.own_topics.is_checking = true;
        let services = &*self.context.services;
        let (group, retries) = (group.to_owned(), self.spec.retries.clone());
        // A topic that a Resubscribe has dropped can still have nacks while it drains.
        let owned = self
            .session
            .owned()
            .map(|partition| partition.topic.clone());
        let sources = Vec::from_iter(self.subscription.topics().into_iter().chain(owned).unique());
        self.spawn(async move {
            let findings = Box::pin(find(services, &group, &retries, &sources)).await;
            Completion::OwnTopicsChecked(findings.map(Box::new))
        });
    }

    pub(super) fn on_own_topics_checked(
        &mut self,
        now: Instant,
        findings: Result<Box<Findings>, Problem>,
    ) {
        let has_failed = findings
            .as_ref()
            .is_err_and(|problem| problem.reason == Reason::KafkaUnavailable);
        let findings = match findings {
            Ok(findings) => *findings,
            // The last findings still hold, as far as anybody can tell.
            Err(_) if has_failed => Findings::default(),
            Err(problem) => {
                self.set_check(RetryTopicCheck::default());
                self.warn_of_retry_topic(Some(problem.message));
                Findings::default()
            }
        };
        self.apply_check(findings.check);
        self.add_retry_topics(findings.retry_topics);
        let is_in_doubt = has_failed || !self.own_topics.is_marked;
        let base = if is_in_doubt && self.spec.retries.topic.is_some() {
            CHECK_INTERVAL_IN_DOUBT
        } else {
            CHECK_INTERVAL
        };
        let interval = base + CHECK_INTERVAL_PER_COMMIT * findings.commit_count as u32;
        self.own_topics.is_checking = false;
        self.own_topics.next_check.get_or_insert(now + interval);
    }

    pub(super) fn add_retry_topics(&mut self, found: RetryTopics) {
        self.note_mark(|topic| found.contains_key(topic));
        if !self.session.is_closing() && self.subscription.add_retry_topics(found) {
            self.on_cluster_changed();
            self.update_scope();
        }
    }

    pub(super) fn apply_check(&mut self, check: Option<RetryTopicCheck>) {
        let (Some(check), Some(topic)) = (check, &self.spec.retries.topic) else {
            return;
        };
        let fault = check.misfit.as_ref().or(check.risk.as_ref());
        self.warn_of_retry_topic(fault.map(|fault| format!("the retry topic {topic} {fault}")));
        self.set_check(check);
    }

    /// `is_marked` says whether a commit is known to mark the topic that the session names.
    pub(super) fn note_mark(&mut self, is_marked: impl FnOnce(&TopicName) -> bool) {
        if !self.own_topics.is_marked && self.spec.retries.topic.as_ref().is_some_and(is_marked) {
            self.own_topics.is_marked = true;
            (self.session).set_retry_topic_check(self.own_topics.check.clone());
        }
    }

    fn set_check(&mut self, check: RetryTopicCheck) {
        if self.own_topics.is_marked {
            self.session.set_retry_topic_check(check.clone());
        }
        self.own_topics.check = check;
    }

    fn warn_of_retry_topic(&mut self, warning: Option<String>) {
        let is_news = self.own_topics.warning != warning;
        if let (true, Some(cause), Some(topic)) = (is_news, &warning, &self.spec.retries.topic) {
            let problem = Reason::RetryTopicUnfit
                .because(format!("nacked records wait in place, since {cause}"));
            self.session
                .actions
                .notify(Notice::on_topic(topic, problem));
        }
        self.own_topics.warning = warning;
    }

    /// The write's own notice tells the client of a topic that stays missing.
    pub(super) fn create_if_missing(&mut self, now: Instant, to: Destination) {
        let services = &*self.context.services;
        let last = &mut self.own_topics.last_creation[to as usize];
        let is_due = last.is_none_or(|last| now - last >= CREATION_INTERVAL);
        let Some(missing) = MissingTopic::of(services, &self.spec, to).filter(|_| is_due) else {
            return;
        };
        *last = Some(now);
        let (caller, sources) = (self.permissions.caller.clone(), self.subscription.sources());
        self.spawn(async move {
            Box::pin(missing.create(services, &caller, &sources))
                .await
                .ok();
            Completion::TopicCreationEnded
        });
    }
}
