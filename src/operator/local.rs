//! Carries out an operator's command on this instance's sessions, whichever instance took the call.
//!
//! Invariant: each method checks the caller's rights itself, since a peer's policy may differ.

use std::time::Duration;

use tokio::{sync::oneshot, time::timeout};

use super::messages::*;
use crate::{
    access::{
        Action::{Administer, Consume, Describe},
        Caller,
        Kind::{Group, Topic},
    },
    model::{Filter, Problem},
    session::{NackReason, OperatorCommand, RecordCommand, Sessions, Summary},
};

/// A session that takes longer to answer is asked again in the next attempt.
const SESSION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct LocalSessions(pub Sessions);

impl LocalSessions {
    /// The sessions that the caller may see, sorted by id. With `groups`, only those of these groups.
    pub fn list(&self, caller: &Caller, groups: Option<Filter>) -> Result<Vec<Summary>, Problem> {
        let groups = groups.map(|groups| caller.restrict(Describe, Group, groups));
        let groups = groups.transpose()?;
        let wanted = self.0.list(|session| match &groups {
            Some(groups) => session
                .group_id
                .as_ref()
                .is_some_and(|id| groups.matches(id)),
            None => is_visible(caller, session),
        });
        Ok(wanted
            .into_iter()
            .map(|session| restricted(caller, session))
            .collect())
    }

    /// Returns `None` if no session here answers for the partition.
    pub async fn record(
        &self,
        caller: &Caller,
        query: &RecordQuery,
    ) -> Result<Option<RecordAnswer>, Problem> {
        let skip = (query.skip_reason.as_ref()).map(|reason| skip_cause(caller, reason));
        let action = if skip.is_some() { Administer } else { Describe };
        caller.require(action, Group, &query.group)?;
        caller.require(action, Topic, &query.partition.name.topic)?;
        let owners = self.0.list(|session| {
            session.group_id.as_ref() == Some(&query.group)
                && session.partitions.contains(&query.partition.name)
        });
        caller.audit_unless_dry(query, skip.is_none() || owners.is_empty())?;
        let command = RecordCommand {
            partition: query.partition.clone(),
            offset: query.offset,
            logged: query.logged,
            skip,
        };
        for session in owners {
            let (reply, answer) = oneshot::channel();
            send(&session, OperatorCommand::Record(command.clone(), reply)).await;
            let mut report = match timeout(SESSION_TIMEOUT, answer).await {
                Ok(Ok(Some(Ok(report)))) => report,
                Ok(Ok(Some(Err(not_pending)))) => return Ok(Some(Err(not_pending.to_string()))),
                _ => continue,
            };
            let readable = caller.acl_filter(Consume, Topic);
            let withheld =
                (report.last_nack_reason).take_if(|reason| !session.shows(reason, &readable));
            let text = |reason: NackReason| reason.text.to_string();
            return Ok(Some(Ok(Box::new(Pending {
                query: query.clone(),
                offset: report.offset,
                stage: report.stage,
                attempts: report.attempts,
                last_nack_reason: report.last_nack_reason.map(text).unwrap_or_default(),
                withheld_reason: withheld.map(text).unwrap_or_default(),
                owner: Some(self.show(caller, session)),
            }))));
        }
        Ok(None)
    }

    pub async fn set_pause(&self, caller: &Caller, command: &PauseCommand) -> Result<(), Problem> {
        command.check_rights(caller)?;
        let sessions = (self.0).list(|session| session.group_id.as_ref() == Some(&command.group));
        caller.audit_unless_dry(command, sessions.is_empty())?;
        let change = command.change(caller);
        for session in sessions {
            let set = OperatorCommand::SetPause(change.clone(), command.partitions.clone());
            send(&session, set).await;
        }
        Ok(())
    }

    /// Returns `None` if the session is not here, or if the caller may not see it.
    pub async fn end(
        &self,
        caller: &Caller,
        command: &EndCommand,
    ) -> Result<Option<FleetSession>, Problem> {
        let mut found = (self.0)
            .list(|session| session.id == command.session_id && is_visible(caller, session));
        let Some(session) = found.pop() else {
            return Ok(None);
        };
        if let Some(group) = &session.group_id {
            caller.require(Administer, Group, group)?;
        } else {
            caller.require_some(Administer, Topic)?;
            caller.require_all_topics(Administer, session.topic_names(), "the session reads")?;
        }
        if caller.audit_unless_dry(command, command.dry_run)?.is_some() {
            send(&session, OperatorCommand::End(caller.name().to_owned())).await;
        }
        Ok(Some(self.show(caller, session)))
    }

    fn show(&self, caller: &Caller, session: Summary) -> FleetSession {
        let session = restricted(caller, session);
        FleetSession {
            id: session.id.clone(),
            dead_letter_topic: session.dead_letter_topic.clone(),
            details: Details::Local(session.into(), self.0.instance().to_owned()),
        }
    }
}

fn restricted(caller: &Caller, session: Summary) -> Summary {
    let topics = caller.acl_filter(Describe, Topic);
    session.restricted(&topics, &caller.acl_filter(Consume, Topic))
}

fn is_visible(caller: &Caller, session: &Summary) -> bool {
    match &session.group_id {
        Some(id) => caller.may(Describe, Group, id),
        None => {
            session.caller == caller.name()
                || session.is_within(&caller.acl_filter(Describe, Topic))
        }
    }
}

/// A failure is ignored, because a session that has ended needs no command.
async fn send(session: &Summary, command: OperatorCommand) {
    let sent = (session.operator).send_timeout(command.into(), SESSION_TIMEOUT);
    sent.await.ok();
}
