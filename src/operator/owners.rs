//! What skips and pauses share: waiting for a partition's owner, and saying why it did not answer.

use std::time::Duration;

use tokio::time::Instant;

use super::messages::Pending;
use crate::{
    access::{Action::Consume, Caller, Kind::Topic},
    backoff::Backoff,
    groups::is_of_retry_topic,
    model::{GroupMember, Problem, Reason, Record, StoredOffsets, retry_record},
    session::NackReason,
};

pub const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
/// No attempt begins with less time than this left.
pub const LAST_ATTEMPT: Duration = Duration::from_millis(500);

pub fn native(member: &GroupMember, consequence: &str) -> Problem {
    Reason::NativeConsumer.because(format!(
        "the member {:?} at {} is a native consumer, {consequence}",
        member.client_id, member.host
    ))
}

/// Adds the likely cause to `problem`: a peer that refused the call, or else one that was silent.
pub fn because_of_peers(peers: Vec<Problem>, problem: Problem) -> Problem {
    let peer = peers
        .into_iter()
        .min_by_key(|peer| peer.reason == Reason::PeerUnavailable);
    peer.map_or(problem.clone(), |peer| {
        peer.reason.because(format!("{problem}; {peer}"))
    })
}

/// Takes the last nack's reason from the headers of a retry record, since sessions do not keep it.
pub fn add_stored_reason(
    pending: &mut Pending,
    caller: &Caller,
    record: &Record,
    commits: &StoredOffsets,
) {
    if pending.last_nack_reason.is_empty()
        && pending.withheld_reason.is_empty()
        && commits
            .get(&pending.query.partition.name)
            .is_some_and(is_of_retry_topic)
        && let Ok(retry) = retry_record::read(record, &pending.query.group)
    {
        let reason = NackReason {
            text: retry.reason,
            origin: retry.origin.partition.name.topic,
        };
        let sources = (commits.iter())
            .filter(|(_, stored)| !is_of_retry_topic(stored))
            .map(|(source, _)| &source.topic);
        if reason.is_readable(&caller.acl_filter(Consume, Topic), sources) {
            pending.last_nack_reason = reason.text.to_string();
        } else {
            pending.withheld_reason = reason.text.to_string();
        }
    }
}

pub enum Failure {
    /// Another attempt may succeed.
    Obstacle(Problem),
    Final(Problem),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Final(problem)
    }
}

/// Repeats `attempt` while it meets an obstacle. A peer's denial is final, since waiting cannot help.
pub async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    deadline: Instant,
    attempt: impl FnMut() -> F,
) -> Result<T, Problem> {
    let may_pass = |failure: &Failure| {
        matches!(failure, Failure::Obstacle(problem)
            if !matches!(problem.reason, Reason::AccessDenied | Reason::ReadOnly))
    };
    let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
    let outcome = backoff.retry(|| deadline - LAST_ATTEMPT, may_pass, attempt);
    (outcome.await).map_err(|(Failure::Obstacle(problem) | Failure::Final(problem))| problem)
}
