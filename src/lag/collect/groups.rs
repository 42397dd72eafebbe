//! The members and commits of many groups.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::Commits;
use crate::{
    groups::{Listing, describe_existing, for_many, retry_until},
    kafka::Admin,
    model::{GroupState, Problem, Protocol, StoredOffsets},
};

/// One broker that is unavailable must not hold up the others' groups for longer.
const GROUP_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn read(
    admin: &Admin,
    listing: &Listing,
    ids: Vec<String>,
    deadline: Instant,
) -> Vec<(String, Result<Commits, Problem>)> {
    let read_one = |index: usize, deadline| read_one(admin, listing, &ids[index], deadline);
    let all = for_many(0..ids.len(), (GROUP_REQUEST_TIMEOUT, deadline), read_one).await;
    ids.into_iter().zip(all).collect()
}

async fn read_one(
    admin: &Admin,
    listing: &Listing,
    id: &str,
    deadline: Instant,
) -> Result<Commits, Problem> {
    let (state, protocol, members, all_readable) = match (listing.find(id), listing.gap()) {
        (Some(listed), _) if listed.state.has_no_members() => {
            (listed.state, listed.protocol, Vec::new(), true)
        }
        (None, Some(gap)) => return Err(gap.clone()),
        // Only its coordinator can say that a group is gone: a listing can miss it without a word.
        _ => {
            let group = describe_existing(admin, id, deadline).await?;
            (
                group.state,
                group.protocol,
                group.members,
                group.unreadable_members.is_empty(),
            )
        }
    };
    let mut share_lags = None;
    let offsets: StoredOffsets = if protocol == Protocol::Share {
        let offsets = retry_until(deadline, |deadline| admin.share_offsets(id, deadline)).await?;
        share_lags =
            Some(BTreeMap::from_iter(offsets.iter().filter_map(
                |(partition, offset)| Some((partition.clone(), offset.lag?)),
            )));
        offsets
            .into_iter()
            .map(|(partition, offset)| (partition, offset.into()))
            .collect()
    } else {
        retry_until(deadline, |deadline| admin.committed_so_far(id, deadline)).await?
    };
    Ok(Commits {
        offsets: offsets.into_iter().collect(),
        share_lags,
        expected: Vec::new(),
        is_stable: state == GroupState::Stable && all_readable,
        state,
        members,
    })
}
