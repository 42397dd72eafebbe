//! Describes a group that any client may have made, and refuses one of the wrong type.

use tokio::time::Instant;

use super::retry::retry_until;
use crate::{
    kafka::Admin,
    model::{GroupDescription, GroupState, Problem, Protocol, Reason, is_consumer_protocol},
};

pub fn not_found(group: &str) -> Problem {
    Reason::GroupNotFound.because(format!("consumer group {group:?} does not exist"))
}

/// A group that Kafka does not know is dead.
pub async fn describe(
    admin: &Admin,
    group: &str,
    deadline: Instant,
) -> Result<GroupDescription, Problem> {
    let description =
        retry_until(deadline, |deadline| admin.describe_group(group, deadline)).await?;
    require_consumers(group, &description).map(|()| description)
}

/// Fails unless the group exists.
pub async fn describe_existing(
    admin: &Admin,
    group: &str,
    deadline: Instant,
) -> Result<GroupDescription, Problem> {
    let description = describe(admin, group, deadline).await?;
    let exists = description.state != GroupState::Dead;
    exists
        .then_some(description)
        .ok_or_else(|| not_found(group))
}

pub fn require_consumers(group: &str, description: &GroupDescription) -> Result<(), Problem> {
    match description.protocol_type.as_str() {
        kind if is_consumer_protocol(kind) => Ok(()),
        kind => Err(Reason::GroupNotFound.because(format!(
            "group {group:?} is no consumer group: its protocol is {kind:?}"
        ))),
    }
}

/// For all that changes a group's offsets. What a share group has settled cannot be logged and restored.
pub fn refuse_share_group(group: &str, protocol: Protocol) -> Result<(), Problem> {
    match protocol {
        Protocol::Share => Err(Reason::WrongGroupType.because(format!(
            "group {group:?} is a share group, which has no committed offsets; change it with \
             kafka-share-groups.sh"
        ))),
        _ => Ok(()),
    }
}

/// One for each member whose partitions are unknown.
pub fn unreadable_members(description: &GroupDescription) -> Vec<Problem> {
    let problem = |id| {
        Reason::MemberUnreadable.because(format!(
            "the assignment of member {id:?} is not in the consumer protocol's format"
        ))
    };
    description.unreadable_members.iter().map(problem).collect()
}
