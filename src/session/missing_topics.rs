//! Creates a session's dead-letter topic or retry topic, if it is missing.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{api::Spec, context::Services, state::Destination, subscription::Subscription};
use crate::{
    access::{Action::Create, Caller, Kind::Topic},
    groups::{
        ADMIN_TIMEOUT, create_topic,
        own_topics::{Needs, plan},
    },
    model::{Problem, Reason, TopicName, reserved_topic},
    topics::Catalog,
};

/// Without a backoff, these keep delays of seconds, minutes and hours apart.
const PARTITIONS_WITHOUT_BACKOFF: usize = 4;

pub struct MissingTopic {
    name: TopicName,
    role: &'static str,
    partition_count: Option<i32>,
    longest_wait: Duration,
    has_pattern: bool,
    is_groups_own: bool,
}

impl MissingTopic {
    /// Unset if the session names no such topic, or the instance has seen it.
    pub fn of(services: &Services, spec: &Spec, to: Destination) -> Option<Self> {
        let schedule = &spec.retries.schedule;
        let (name, role, partition_count, longest_wait) = match to {
            Destination::DeadLetters => {
                (&spec.dead_letter_topic, "dead-letter", None, Duration::ZERO)
            }
            Destination::Retries => {
                let steps = Some(schedule.steps().len()).filter(|&steps| steps > 0);
                let count = steps.unwrap_or(PARTITIONS_WITHOUT_BACKOFF) as i32;
                (
                    &spec.retries.topic,
                    "retry",
                    Some(count),
                    schedule.longest(),
                )
            }
        };
        let name = name
            .clone()
            .filter(|name| services.watcher.current().get(name).is_none())?;
        Some(Self {
            is_groups_own: spec.is_reserved_for_group(&name),
            has_pattern: spec.source.has_pattern(),
            name,
            role,
            partition_count,
            longest_wait,
        })
    }

    /// If it may not, the problem is TOPIC_NOT_FOUND, with the command that creates a fit topic.
    pub async fn create(
        &self,
        services: &Services,
        caller: &Caller,
        sources: &[TopicName],
    ) -> Result<(), Problem> {
        let Self { name, role, .. } = self;
        let deadline = Instant::now() + ADMIN_TIMEOUT;
        let needs = Needs {
            name,
            sources,
            has_pattern: self.has_pattern,
            partition_count: self.partition_count,
            longest_wait: self.longest_wait,
        };
        let new = plan(&services.admin, needs, deadline).await?;
        let obstacle = if reserved_topic::is_reserved(name) && !self.is_groups_own {
            format!(
                "names that begin with {} are reserved",
                reserved_topic::PREFIX
            )
        } else if !self.is_groups_own && !caller.may(Create, Topic, name) {
            format!("{} lacks the right `create` on it", caller.name())
        } else {
            match create_topic(&services.admin, &services.watcher, &new, deadline).await {
                Ok((_, is_created)) => {
                    if is_created {
                        caller.audit(&new);
                    }
                    return Ok(());
                }
                Err(problem) if problem.reason == Reason::KafkaUnavailable => return Err(problem),
                Err(problem) => problem.message,
            }
        };
        Err(Reason::TopicNotFound.because(format!(
            "the {role} topic {name} does not exist, and {obstacle}; create it with: {}",
            new.command()
        )))
    }
}

/// Fails unless the session's dead-letter topic, if it has one, exists and would keep dead letters.
pub async fn prepare_dead_letter_topic(
    services: &Services,
    spec: &Spec,
    caller: &Caller,
    catalog: &Arc<Catalog>,
) -> Result<(), Problem> {
    if let Some(missing) = MissingTopic::of(services, spec, Destination::DeadLetters) {
        let sources = Subscription::matched_once(spec, catalog).sources();
        return missing.create(services, caller, &sources).await;
    }
    let Some(topic) = spec
        .dead_letter_topic
        .as_ref()
        .and_then(|name| catalog.get(name))
    else {
        return Ok(());
    };
    let checked = services.producer.check_keeps_copies(topic).await;
    checked.map_err(|error| {
        Reason::KafkaRefused.because(format!(
            "the dead-letter topic {} is unfit: {error}",
            topic.name
        ))
    })
}
