//! The members and commits of many groups.

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{sync::watch, time::Instant};

use super::Commits;
use crate::{
    groups::{Examined, Groups, not_found, patiently},
    kafka::Admin,
    model::{GroupState, ListedGroup, Problem, Protocol, Reason},
};

/// Leaves room for the sessions' own admin calls.
const AT_ONCE: usize = 128;
/// One broker that is away must not hold up the others' groups for longer.
const PATIENCE: Duration = Duration::from_secs(3);

/// The groups that the brokers list.
pub struct Roster {
    pub groups: Vec<ListedGroup>,
    /// Set if a broker's groups are missing.
    pub gap: Option<Problem>,
}

impl Roster {
    pub async fn read(groups: &Groups, deadline: Instant) -> Result<Self, Problem> {
        let mut listing = groups.list(deadline).await?;
        Ok(Self {
            groups: listing.groups,
            gap: listing.problems.pop(),
        })
    }

    pub fn lists(&self, id: &str) -> bool {
        self.find(id).is_some()
    }

    fn is_active_classic(&self, id: &str) -> bool {
        self.find(id)
            .is_some_and(|it| it.protocol == Protocol::Classic && !it.state.is_vacant())
    }

    fn find(&self, id: &str) -> Option<&ListedGroup> {
        let at = self.groups.binary_search_by(|it| it.id.as_str().cmp(id));
        self.groups.get(at.ok()?)
    }
}

pub(super) async fn read(
    admin: &Admin,
    roster: &Roster,
    ids: Vec<String>,
    deadline: Instant,
) -> Vec<(String, Result<Commits, Problem>)> {
    let mut classic = classic_groups(admin, roster, &ids, deadline).await;
    let admin = &admin
        .routed(ids.len(), deadline.min(Instant::now() + PATIENCE))
        .await;
    let last_answer = &watch::Sender::new(Instant::now());
    let read_one = |(at, id): (usize, String)| {
        let described = classic.remove(&id);
        async move {
            let deadline = deadline.min(*last_answer.borrow() + PATIENCE);
            let commits = read_one(admin, roster, &id, described, deadline).await;
            if !commits
                .as_ref()
                .is_err_and(|it| it.reason == Reason::KafkaUnavailable)
            {
                last_answer.send_replace(Instant::now());
            }
            (at, id, commits)
        }
    };
    let all = stream::iter(ids.into_iter().enumerate()).map(read_one);
    let mut all: Vec<_> = all.buffer_unordered(AT_ONCE).collect().await;
    all.sort_unstable_by_key(|(at, ..)| *at);
    all.into_iter()
        .map(|(_, id, commits)| (id, commits))
        .collect()
}

/// One request to each broker describes them all, and is safe whatever their members wrote.
async fn classic_groups(
    admin: &Admin,
    roster: &Roster,
    ids: &[String],
    deadline: Instant,
) -> HashMap<String, Examined> {
    let mut active = ids.iter().filter(|id| roster.is_active_classic(id));
    let only = match (active.next(), active.next()) {
        (None, _) => return HashMap::new(),
        (Some(id), None) => Some(id.as_str()),
        _ => None,
    };
    let described = admin
        .classic_groups(only, deadline.min(Instant::now() + PATIENCE))
        .await;
    let described = described.unwrap_or_default().into_iter();
    let active =
        described.filter(|it| it.state != GroupState::Dead && roster.is_active_classic(&it.id));
    active
        .map(|it| (it.id.clone(), Examined::from(it)))
        .collect()
}

async fn read_one(
    admin: &Admin,
    roster: &Roster,
    id: &str,
    described: Option<Examined>,
    deadline: Instant,
) -> Result<Commits, Problem> {
    let (state, members, all_readable) = match (described, roster.find(id), &roster.gap) {
        (Some(it), ..) => (
            it.description.state,
            Some(it.description.members),
            it.problems.is_empty(),
        ),
        (_, Some(listed), _) if listed.state.is_vacant() => (listed.state, Some(Vec::new()), true),
        // Describing it unseen could crash librdkafka, and its offsets matter more than its members.
        (_, Some(listed), _) if listed.protocol == Protocol::Classic => (listed.state, None, false),
        (_, None, Some(gap)) => return Err(gap.clone()),
        // Only its coordinator can say that a group is gone: a listing can miss it without a word.
        _ => match patiently(deadline, |deadline| admin.describe_group(id, deadline)).await? {
            it if it.state == GroupState::Dead => return Err(not_found(id)),
            it => (it.state, Some(it.members), true),
        },
    };
    Ok(Commits {
        offsets: patiently(deadline, |deadline| admin.committed_so_far(id, deadline)).await?,
        is_settled: state == GroupState::Stable && all_readable,
        state,
        members,
    })
}
