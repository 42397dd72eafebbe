//! Chooses the retry topic that a replay writes to, and gives a group one if it has none.

use std::time::Duration;

use tokio::time::Instant;

use super::DeadLetters;
use crate::{
    groups::{
        ADMIN_TIMEOUT, CommitMetadata, create_topic,
        description::describe,
        is_by_topicwire,
        own_topics::{Needs, may_read, plan, retry_topics},
        topics,
    },
    model::{
        GroupDescription, Problem, Protocol, Reason, StoredOffsets, Topic, TopicName,
        reserved_topic,
    },
};

pub struct Route {
    /// It is among `retry_topics`, unless it has yet to be created.
    pub destination: TopicName,
    /// All that the group has. Any of them may hold the copies of an earlier replay.
    pub(super) retry_topics: Vec<Topic>,
}

impl DeadLetters {
    /// Every session of the group reads all of its retry topics, so any will do. `named` chooses one.
    pub async fn route(&self, group: &str, named: Option<TopicName>) -> Result<Route, Problem> {
        let (admin, deadline) = (&self.groups.admin, Instant::now() + ADMIN_TIMEOUT);
        let (catalog, description, commits) = tokio::try_join!(
            topics(&self.groups.watcher, deadline),
            describe(admin, group, deadline),
            self.groups.committed(group, deadline)
        )?;
        require_sessions(group, &description, &commits)?;
        let found = retry_topics(admin, &catalog, (group, &commits), deadline).await?;
        let reserved = reserved_topic::retry_topic(group);
        let destination = match named {
            Some(name) if name == reserved || found.contains_key(&name) => name,
            Some(name) => {
                return Err(Reason::NoRetryTopic.because(format!(
                    "group {group:?} has not committed for {name} as its retry topic"
                )));
            }
            None if found.contains_key(&reserved) => reserved,
            None => found.keys().next().cloned().unwrap_or(reserved),
        };
        let retry_topics = found.keys().filter_map(|name| catalog.get(name).cloned());
        Ok(Route {
            destination,
            retry_topics: retry_topics.collect(),
        })
    }

    /// Creates the topic if need be. It keeps the copies for as long as the dead letters are kept,
    /// since they are the record of what has been replayed.
    pub(super) async fn destination(
        &self,
        route: &mut Route,
        dead_letter_topic: &TopicName,
    ) -> Result<Topic, Problem> {
        let name = &route.destination;
        if let Some(topic) = route.retry_topics.iter().find(|topic| topic.name == *name) {
            return Ok(topic.clone());
        }
        let (admin, deadline) = (&self.groups.admin, Instant::now() + ADMIN_TIMEOUT);
        let needs = Needs {
            name,
            sources: std::slice::from_ref(dead_letter_topic),
            has_pattern: false,
            partition_count: Some(1),
            longest_wait: Duration::ZERO,
        };
        let new = plan(admin, needs, deadline).await?;
        let (topic, _) = match create_topic(admin, &self.groups.watcher, &new, deadline).await {
            Err(problem) if problem.reason != Reason::KafkaUnavailable => {
                return Err(Reason::NoRetryTopic.because(format!(
                    "the group has no retry topic, and {problem}; create it with: {}",
                    new.command()
                )));
            }
            outcome => outcome?,
        };
        if !may_read(admin, name, deadline).await? {
            return Err(Reason::KafkaDenied.because(format!(
                "the server's Kafka account lacks Read on the topic {name}, so no session would get the records"
            )));
        }
        route.retry_topics.push(topic.clone());
        Ok(topic)
    }
}

/// Only a session that joins its group reads a retry topic.
fn require_sessions(
    group: &str,
    description: &GroupDescription,
    commits: &StoredOffsets,
) -> Result<(), Problem> {
    let members = &description.members;
    let is_by_member = |stored| {
        is_by_topicwire(stored)
            && CommitMetadata::read(&stored.metadata)
                .liveness_sequence
                .is_none()
    };
    let (reason, obstacle) = if description.protocol == Protocol::Share {
        (Reason::NoRetryTopic, "is a queue")
    } else if members.iter().any(|member| member.session_id().is_some()) {
        return Ok(());
    } else if !members.is_empty() {
        (Reason::NativeConsumer, "has only native consumers")
    } else if commits.values().any(is_by_member) {
        return Ok(());
    } else {
        (
            Reason::NoRetryTopic,
            "has no commit of a session that joined it",
        )
    };
    Err(reason.because(format!(
        "group {group:?} {obstacle}, so nothing would read the retry topic that a replay writes to"
    )))
}
