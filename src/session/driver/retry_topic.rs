//! Checks at Open that a retry topic can keep every record until it is due.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    groups::retry_until,
    kafka::Admin,
    model::{Problem, Reason, Topic},
    session::api::{Retries, RetrySchedule},
    topics::Catalog,
};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Also sets the longest delay that the topic allows.
pub async fn check(admin: &Admin, catalog: &Catalog, retries: &mut Retries) -> Result<(), Problem> {
    let Some(retry_topic) = &mut retries.topic else {
        return Ok(());
    };
    let name = &retry_topic.name;
    let topic = (catalog.get(name)).ok_or_else(|| {
        Reason::TopicNotFound.because(format!("the retry topic {name} does not exist"))
    })?;
    let describe = |deadline| admin.topic_settings(name, deadline);
    let settings = retry_until(Instant::now() + DESCRIBE_TIMEOUT, describe).await;
    let settings = settings.map_err(|problem| {
        problem.reason.because(format!(
            "the retry topic {name} cannot be checked, which takes DescribeConfigs: {}",
            problem.message
        ))
    })?;
    let max_delay = max_delay(topic, &settings, &retries.schedule);
    retry_topic.max_delay = max_delay.map_err(|fault| {
        Reason::RetryTopicUnfit.because(format!("the retry topic {name} {fault}"))
    })?;
    Ok(())
}

fn max_delay(
    topic: &Topic,
    settings: &HashMap<String, String>,
    schedule: &RetrySchedule,
) -> Result<Duration, String> {
    let setting = |name| settings.get(name).map_or("", String::as_str);
    let retention: i64 = (setting("retention.ms").parse())
        .map_err(|_| "has no retention.ms that Kafka would tell".to_owned())?;
    let max_delay =
        u64::try_from(retention).map_or(Duration::MAX, |ms| Duration::from_millis(ms / 2));
    let steps = schedule.steps().len();
    if setting("cleanup.policy").contains("compact") {
        Err("is compacted, which would delete retries that share a key".into())
    } else if schedule.longest() > max_delay {
        Err(format!(
            "has retention.ms={retention}, and needs {}: twice the longest backoff",
            2 * schedule.longest().as_millis()
        ))
    } else if (topic.partition_count as usize) < steps {
        Err(format!(
            "needs {steps} partitions, one for each different backoff, and has {}",
            topic.partition_count
        ))
    } else {
        Ok(max_delay)
    }
}
