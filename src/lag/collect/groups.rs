//! The members and commits of many groups.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::Commits;
use crate::{
    groups::{CheckedDescription, Listing, for_many, not_found, retry_until},
    kafka::Admin,
    model::{GroupState, Problem, Protocol},
};

/// One broker that is unavailable must not hold up the others' groups for longer.
const GROUP_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

fn is_active_classic(listing: &Listing, id: &str) -> bool {
    (listing.find(id)).is_some_and(|listing| {
        listing.protocol == Protocol::Classic && !listing.state.has_no_members()
    })
}

pub(super) async fn read(
    admin: &Admin,
    listing: &Listing,
    ids: Vec<String>,
    deadline: Instant,
) -> Vec<(String, Result<Commits, Problem>)> {
    let mut classic = classic_groups(admin, listing, &ids, deadline).await;
    let admin = &admin
        .routed(
            ids.len(),
            deadline.min(Instant::now() + GROUP_REQUEST_TIMEOUT),
        )
        .await;
    let read_one = |id: String, deadline| {
        let described = classic.remove(&id);
        async move { read_one(admin, listing, &id, described, deadline).await }
    };
    let all = for_many(ids.clone(), (GROUP_REQUEST_TIMEOUT, deadline), read_one).await;
    ids.into_iter().zip(all).collect()
}

/// One request to each broker describes them all, and is safe whatever their members wrote.
async fn classic_groups(
    admin: &Admin,
    listing: &Listing,
    ids: &[String],
    deadline: Instant,
) -> HashMap<String, CheckedDescription> {
    let mut active = ids.iter().filter(|id| is_active_classic(listing, id));
    let only = match (active.next(), active.next()) {
        (None, _) => return HashMap::new(),
        (Some(id), None) => Some(id.as_str()),
        _ => None,
    };
    let described = admin
        .classic_groups(only, deadline.min(Instant::now() + GROUP_REQUEST_TIMEOUT))
        .await;
    let described = described.unwrap_or_default().into_iter();
    let active = described
        .filter(|group| group.state != GroupState::Dead && is_active_classic(listing, &group.id));
    active
        .map(|group| (group.id.clone(), CheckedDescription::from(group)))
        .collect()
}

async fn read_one(
    admin: &Admin,
    listing: &Listing,
    id: &str,
    described: Option<CheckedDescription>,
    deadline: Instant,
) -> Result<Commits, Problem> {
    let (state, members, all_readable) = match (described, listing.find(id), listing.gap()) {
        (Some(checked), ..) => (
            checked.description.state,
            Some(checked.description.members),
            checked.problems.is_empty(),
        ),
        (_, Some(listed), _) if listed.state.has_no_members() => {
            (listed.state, Some(Vec::new()), true)
        }
        // Describing it unseen could crash librdkafka, and its offsets matter more than its
        // members.
        (_, Some(listed), _) if listed.protocol == Protocol::Classic => (listed.state, None, false),
        (_, None, Some(gap)) => return Err(gap.clone()),
        // Only its coordinator can say that a group is gone: a listing can miss it without a word.
        _ => match retry_until(deadline, |deadline| admin.describe_group(id, deadline)).await? {
            group if group.state == GroupState::Dead => return Err(not_found(id)),
            group => (group.state, Some(group.members), true),
        },
    };
    Ok(Commits {
        offsets: retry_until(deadline, |deadline| admin.committed_so_far(id, deadline)).await?,
        is_stable: state == GroupState::Stable && all_readable,
        state,
        members,
    })
}
