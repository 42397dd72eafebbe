//! Creates a topic, and waits until the instance can use it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::time::Instant;

use super::{retry_until, topics};
use crate::{
    kafka::{Admin, Creation},
    model::{NewTopic, Problem, Reason, Topic},
    topics::Watcher,
};

/// Returns the topic, and whether this call created it.
pub async fn create_topic(
    admin: &Admin,
    watcher: &Watcher,
    new: &NewTopic,
    deadline: Instant,
) -> Result<(Topic, bool), Problem> {
    let name = &new.name;
    if let Some(topic) = topics(watcher, deadline).await?.get(name) {
        return Ok((topic.clone(), false));
    }
    // An attempt that had no clear answer may be what created the topic.
    let is_in_doubt = &AtomicBool::new(false);
    let attempt = |deadline| async move {
        let outcome = admin.create_topic(new, false, deadline).await;
        outcome.inspect_err(|_| is_in_doubt.store(true, Relaxed))
    };
    let creation = retry_until(deadline, attempt).await.map_err(|problem| {
        problem.reason.because(match problem.reason {
            Reason::KafkaDenied => {
                format!("the server's Kafka account lacks Create on the topic {name}")
            }
            Reason::KafkaUnavailable => {
                format!("it is unknown whether topic {name} was created: {problem}")
            }
            _ => format!("Kafka does not create topic {name}: {problem}"),
        })
    })?;
    let is_created = matches!(creation, Creation::Created(_)) || is_in_doubt.load(Relaxed);
    let find = |_| async move {
        let found = topics(watcher, deadline).await?.get(name).cloned();
        found.ok_or_else(|| {
            Reason::KafkaUnavailable.because(format!(
                "topic {name} exists, but Kafka does not list it yet"
            ))
        })
    };
    Ok((retry_until(deadline, find).await?, is_created))
}
