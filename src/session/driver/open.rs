//! What must be settled with Kafka before a session sends Opened.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    MissingOffset, Notice, Spec,
    dead_letters::warn_of_missing_topic,
    placement::Placer,
    registry::Seat,
    subscription::{Subscription, check_exists},
};
use crate::{
    groups::{InitialOffsets, check_usable, choose_assignor, commit_initial_offsets},
    model::{Assignor, OffsetSpec, Problem, Reason},
    topics::View,
};

/// Long enough to wait out a rebalance that has a dead member in it.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Opening {
    pub placer: Placer,
    /// Set if the session joins a group.
    pub assignor: Option<Assignor>,
    pub notices: Vec<Notice>,
}

pub async fn prepare(seat: &Seat, spec: &Spec) -> Result<Opening, Problem> {
    let (services, deadline) = (&*seat.services, Instant::now() + PATIENCE);
    let at_open = services.watcher.fresh().await?;
    check_exists(&spec.source, &at_open)?;
    let notices = Vec::from_iter(warn_of_missing_topic(spec, &at_open));
    let mut opening = Opening {
        placer: Placer {
            admin: services.admin.clone(),
            group: spec.group.as_ref().map(|group| group.id.clone()),
            start: spec.start,
            missing_offset: MissingOffset::Start,
            start_offsets: spec.start_offsets.clone(),
            isolation: spec.isolation,
            at_open,
        },
        assignor: None,
        notices,
    };
    let mut pause = Duration::from_millis(50);
    loop {
        match enter_group(seat, spec, &mut opening).await {
            Err(problem)
                if problem.reason == Reason::KafkaUnavailable && Instant::now() < deadline =>
            {
                sleep(pause).await;
                pause = Duration::from_millis(500).min(pause * 2);
                // A topic may have been deleted meanwhile. One that was created stays new.
                let now = services.watcher.fresh().await?;
                let then = &mut opening.placer.at_open;
                *then = then.select(|topic| now.has(&topic.name, topic.id)).into();
            }
            outcome => return outcome.map(|()| opening),
        }
    }
}

async fn enter_group(seat: &Seat, spec: &Spec, opening: &mut Opening) -> Result<(), Problem> {
    let Some(group) = &spec.group else {
        return Ok(());
    };
    let services = &*seat.services;
    check_usable(&services.admin, &group.id).await?;
    let (joins, catalog) = (spec.joins(), &opening.placer.at_open);
    opening.assignor = match group.assignor {
        _ if !joins => None,
        Some(assignor) => Some(assignor),
        None => {
            let of_own_member = |client_id: &str| seat.assignor_of(client_id);
            Some(choose_assignor(&services.admin, &group.id, of_own_member).await?)
        }
    };
    let missing = spec.missing_offset.unwrap_or(if joins {
        MissingOffset::Earliest
    } else {
        MissingOffset::Start
    });
    let mut subscription = Subscription::new(spec);
    subscription.update(&View::of(catalog.clone()));
    let partitions: Vec<_> = subscription.partitions().into_keys().collect();
    let initial = InitialOffsets {
        group: &group.id,
        partitions: &partitions,
        catalog,
        start: spec.start,
        isolation: spec.isolation,
        joins,
        fill_gaps: missing == MissingOffset::Start,
    };
    let is_new = commit_initial_offsets(&services.admin, initial).await?;
    if !is_new || !partitions.is_empty() {
        opening.placer.missing_offset = missing;
    } else if spec.start != OffsetSpec::Earliest {
        opening
            .notices
            .push(Notice::general(Reason::StartNotStored.because(
            "no topic matches yet, so Kafka does not know the group; if this session ends before \
             one does, the next Open applies `start` afresh",
        )));
    }
    Ok(())
}
