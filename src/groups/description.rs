//! Describes a group that any client may have made, without trusting its members' bytes.

use std::time::Duration;

use tokio::time::Instant;

use super::{log::assignment, retry::retry_until};
use crate::{
    kafka::{Admin, ClassicGroup},
    model::{GroupDescription, GroupState, Problem, Protocol, Reason},
};

const CLASSIC_DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct CheckedDescription {
    pub description: GroupDescription,
    /// One for each member whose partitions are unknown.
    pub problems: Vec<Problem>,
}

pub fn not_found(group: &str) -> Problem {
    Reason::GroupNotFound.because(format!("consumer group {group:?} does not exist"))
}

/// A group that Kafka does not know is dead.
pub async fn describe_checked(
    admin: &Admin,
    group: &str,
    deadline: Instant,
) -> Result<CheckedDescription, Problem> {
    let attempt = |deadline| async move {
        let description = match describe_if_unreadable(admin, group, deadline).await? {
            Some(checked) => return Ok(checked),
            None => admin.describe_group(group, deadline).await?,
        };
        let problems = Vec::new();
        Ok::<_, Problem>(CheckedDescription {
            description,
            problems,
        })
    };
    retry_until(deadline, attempt).await
}

/// Fails unless the group exists.
pub async fn describe_existing(
    admin: &Admin,
    group: &str,
    deadline: Instant,
) -> Result<CheckedDescription, Problem> {
    let checked = describe_checked(admin, group, deadline).await?;
    let exists = checked.description.state != GroupState::Dead;
    exists.then_some(checked).ok_or_else(|| not_found(group))
}

/// Describes a group that [`Admin::describe_group`] cannot, and gives `None` for any other.
/// One broker that is unavailable must not hide every group, so a request that fails finds nothing.
pub async fn describe_if_unreadable(
    admin: &Admin,
    group: &str,
    deadline: Instant,
) -> Result<Option<CheckedDescription>, Problem> {
    let now = Instant::now();
    let deadline = now + CLASSIC_DESCRIBE_TIMEOUT.min(deadline.duration_since(now) / 2);
    let described = admin.classic_groups(Some(group), deadline).await;
    let Some(classic) = described.unwrap_or_default().pop() else {
        return Ok(None);
    };
    let kind = &classic.protocol_type;
    if !matches!(kind.as_str(), "" | "consumer") {
        let message = format!("group {group:?} is no consumer group: its protocol is {kind:?}");
        return Err(Reason::GroupNotFound.because(message));
    }
    Ok(Some(CheckedDescription::from(classic)).filter(|checked| !checked.problems.is_empty()))
}

impl From<ClassicGroup> for CheckedDescription {
    fn from(group: ClassicGroup) -> Self {
        let mut members = Vec::new();
        let mut problems = Vec::new();
        for (mut member, bytes) in group.members {
            match assignment(&bytes) {
                Some(partitions) => member.partitions = partitions,
                None => problems.push(Reason::MemberUnreadable.because(format!(
                    "the assignment of member {:?} is not in the consumer protocol's format",
                    member.id
                ))),
            }
            members.push(member);
        }
        let description = GroupDescription {
            state: group.state,
            protocol: Protocol::Classic,
            assignor: group.assignor,
            members,
            coordinator: None,
        };
        CheckedDescription {
            description,
            problems,
        }
    }
}
