//! The offsets log, `__consumer_offsets`: where a group's records are, what they say, and when it
//! was last active.

mod activity;
mod decode;
mod history;
mod operations;
mod reader;
mod search;
#[cfg(test)]
mod tests;
mod watch;

pub use activity::{Activity, GroupLog};
pub use decode::LogEntry;
pub(super) use decode::{Decoded, decode, head};
pub use history::{CommitHistory, Jump, Rebalances};
pub use operations::{Before, LastOperation, Operation, OperationFinder, OperationKind};
pub(super) use search::find_last;
use tokio::time::Instant;
pub use watch::{LogRecord, LogWatch, LogWatches};

use crate::{
    kafka::{Admin, Error, Fault},
    model::{Broker, OFFSETS_TOPIC, Problem, TopicPartition},
};

/// One item for each partition of the log, of which there is at least one.
pub async fn leaders(admin: &Admin, deadline: Instant) -> Result<Vec<Option<Broker>>, Problem> {
    let mut topic_metadata = admin
        .topic_metadata([OFFSETS_TOPIC.into()].into(), deadline)
        .await;
    let metadata = topic_metadata
        .remove(OFFSETS_TOPIC)
        .transpose()
        .map_err(unreadable)?;
    let brokers = metadata
        .iter()
        .flat_map(|metadata| &metadata.leaders)
        .map(|leader| Some(leader.as_ref()?.broker.clone()));
    let leaders = Some(Vec::from_iter(brokers)).filter(|leaders| !leaders.is_empty());
    leaders.ok_or_else(|| unreadable(Fault::Retriable.because("it has no partitions yet")))
}

pub async fn partitions(admin: &Admin, deadline: Instant) -> Result<Vec<TopicPartition>, Problem> {
    let count = leaders(admin, deadline).await?.len() as i32;
    Ok((0..count).map(reader::partition).collect())
}

fn unreadable(error: Error) -> Problem {
    let message = format!("{OFFSETS_TOPIC} cannot be read: {error}");
    error.fault.because(message).into()
}
