//! What operators' commands share: who can take them, and waiting for a partition's owner.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    access::{
        Action::{Administer, Consume},
        Caller,
        Kind::{Group, Topic},
    },
    backoff::Backoff,
    groups::{broadcast, is_of_retry_topic},
    grpc::{fields, fleet::Pending, group::group_id},
    model::{GroupMember, Problem, Reason, Record, StoredOffsets, TopicPartition, retry_record},
    session::NackReason,
};

pub const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
/// Leaves a last attempt the time to be made.
const LAST_ATTEMPT: Duration = Duration::from_millis(500);

pub fn administered_group<'a>(caller: &Caller, id: &'a str) -> Result<&'a str, Problem> {
    caller.require(Administer, Group, group_id("group_id", id)?)?;
    let fault = "a broadcast keeps its progress in memory; its session can be ended";
    fields::ensure(!broadcast::is_generated(id), "group_id", fault).map(|()| id)
}

pub fn native(member: &GroupMember, consequence: &str) -> Problem {
    Reason::NativeConsumer.because(format!(
        "the member {:?} at {} is a native consumer, {consequence}",
        member.client_id, member.host
    ))
}

/// A peer that refused, or else one that was silent, is the likely cause of `problem`.
pub fn because_of_peers(peers: Vec<Problem>, problem: Problem) -> Problem {
    let peer = peers
        .into_iter()
        .min_by_key(|peer| peer.reason == Reason::PeerUnavailable);
    peer.map_or(problem.clone(), |peer| {
        peer.reason.because(format!("{problem}; {peer}"))
    })
}

/// A session does not keep the reason that a record of the retry topic came with.
pub fn add_stored_reason(
    pending: &mut Pending,
    caller: &Caller,
    (partition, record): (&TopicPartition, &Record),
    (group, commits): (&str, &StoredOffsets),
) {
    if pending.shown.last_nack_reason.is_empty()
        && pending.withheld_reason.is_empty()
        && commits.get(partition).is_some_and(is_of_retry_topic)
        && let Ok(retry) = retry_record::read(record, group)
    {
        let reason = NackReason {
            text: retry.reason,
            origin: retry.origin.partition.name.topic,
        };
        let sources = (commits.iter())
            .filter(|(_, stored)| !is_of_retry_topic(stored))
            .map(|(source, _)| &source.topic);
        if reason.is_readable(&caller.acl_filter(Consume, Topic), sources) {
            pending.shown.last_nack_reason = reason.text.to_string();
        } else {
            pending.withheld_reason = reason.text.to_string();
        }
    }
}

pub struct Attempts {
    backoff: Backoff,
    deadline: Instant,
}

impl Attempts {
    pub fn until(deadline: Instant) -> Self {
        let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        Self { backoff, deadline }
    }

    /// Waits before the next attempt. Fails with `obstacle` if there is no time for one, or if
    /// waiting cannot help.
    pub async fn wait(&mut self, obstacle: Problem) -> Result<(), Problem> {
        let delay = self.backoff.next_delay();
        let is_denied = matches!(obstacle.reason, Reason::AccessDenied | Reason::ReadOnly);
        if is_denied || Instant::now() + delay + LAST_ATTEMPT >= self.deadline {
            return Err(obstacle);
        }
        sleep(delay).await;
        Ok(())
    }

    /// For a write from outside the group, which a member that joins may have beaten.
    pub async fn wait_after(&mut self, problem: Problem) -> Result<(), Problem> {
        match problem.reason {
            Reason::GroupHasMembers | Reason::KafkaUnavailable => self.wait(problem).await,
            _ => Err(problem),
        }
    }
}
