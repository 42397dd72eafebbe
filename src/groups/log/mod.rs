//! Kafka's offsets log: where a group's records are, what they say, and when it was last active.

mod activity;
mod decode;
mod tail;
#[cfg(test)]
mod tests;
mod watch;
mod wire;

pub use activity::Activity;
pub use decode::{Commit, Generation, assignment};
use tokio::time::Instant;
pub use watch::{Entry, Logged, Watch, Watches};

use crate::{
    kafka::{Admin, Error, Fault},
    model::{Broker, OFFSETS_TOPIC, Problem},
};

/// One item for each partition of the log, of which there is at least one.
pub async fn leaders(admin: &Admin, deadline: Instant) -> Result<Vec<Option<Broker>>, Problem> {
    let mut layouts = admin.layouts([OFFSETS_TOPIC.into()].into(), deadline).await;
    let layout = layouts
        .remove(OFFSETS_TOPIC)
        .transpose()
        .map_err(unreadable)?;
    let leaders = layout.map(|it| it.leaders).filter(|it| !it.is_empty());
    leaders.ok_or_else(|| unreadable(Fault::Passing.because("it has no partitions yet")))
}

fn unreadable(error: Error) -> Problem {
    let message = format!("{OFFSETS_TOPIC} cannot be read: {error}");
    error.fault.because(message).into()
}
