//! The requests to Kafka that must succeed before a session sends Opened.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::retry_topic;
use crate::{
    backoff::Backoff,
    groups::{InitialOffsets, choose_assignor, commit_initial_offsets, describe_usable},
    model::{Assignor, OffsetSpec, Problem, Reason, limits},
    session::{
        api::{MissingOffset, Notice, SessionKind, Spec},
        context::SessionContext,
        offsets::StartOffsetResolver,
        subscription::{Subscription, check_exists},
    },
    topics::{Catalog, View},
};

/// Long enough to wait out a rebalance that has a dead member in it.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Prepared {
    pub resolver: StartOffsetResolver,
    /// Set if the session joins a group.
    pub assignor: Option<Assignor>,
    pub notices: Vec<Notice>,
}

pub async fn prepare(context: &SessionContext, spec: &mut Spec) -> Result<Prepared, Problem> {
    let services = &*context.services;
    let deadline = Instant::now() + OPEN_TIMEOUT;
    let at_open = services.watcher.fresh().await?;
    check_exists(&spec.source, spec, &at_open)?;
    retry_topic::check(&services.admin, &at_open, &mut spec.retries).await?;
    let notices = Vec::from_iter(warn_of_missing_topic(spec, &at_open));
    let mut prepared = Prepared {
        resolver: StartOffsetResolver {
            admin: services.admin.clone(),
            group: (spec.kind.group_id())
                .filter(|_| spec.kind.resumes_from_commits())
                .map(str::to_owned),
            start: spec.start,
            missing_offset: MissingOffset::Start,
            start_offsets: spec.start_offsets.clone(),
            isolation: spec.isolation,
            retry_topic: spec.retries.topic_name().cloned(),
            at_open,
        },
        assignor: None,
        notices,
    };
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    loop {
        match enter_group(context, spec, &mut prepared).await {
            Err(problem)
                if problem.reason == Reason::KafkaUnavailable && Instant::now() < deadline =>
            {
                sleep(backoff.next_delay()).await;
                // A topic may have been deleted meanwhile. One that was created stays new.
                let now = services.watcher.fresh().await?;
                let then = &mut prepared.resolver.at_open;
                *then = then.select(|topic| now.has(&topic.name, topic.id)).into();
            }
            outcome => return outcome.map(|()| prepared),
        }
    }
}

async fn enter_group(
    context: &SessionContext,
    spec: &Spec,
    prepared: &mut Prepared,
) -> Result<(), Problem> {
    let Some(group) = &prepared.resolver.group else {
        return Ok(());
    };
    let services = &*context.services;
    let description = describe_usable(&services.admin, group).await?;
    let joins = spec.kind.joins();
    let catalog = &prepared.resolver.at_open;
    prepared.assignor = match spec.kind {
        SessionKind::Member(_, Some(assignor)) => Some(assignor),
        SessionKind::Member(_, None) => {
            let of_own_member = |client_id: &str| context.assignor_of(client_id);
            Some(choose_assignor(group, description, of_own_member)?)
        }
        _ => None,
    };
    check_drain_timeout(spec, prepared.assignor)?;
    let missing = spec.missing_offset.unwrap_or(if joins {
        MissingOffset::Earliest
    } else {
        MissingOffset::Start
    });
    let mut subscription = Subscription::of(spec);
    subscription.update(&View::of(catalog.clone()));
    let partitions: Vec<_> = subscription
        .partitions()
        .into_iter()
        .map(|id| id.name)
        .filter(|partition| Some(&partition.topic) != spec.retries.topic_name())
        .collect();
    let initial = InitialOffsets {
        group,
        partitions: &partitions,
        catalog,
        start: spec.start,
        isolation: spec.isolation,
        joins,
        fill_gaps: missing == MissingOffset::Start,
    };
    let is_new = commit_initial_offsets(&services.admin, initial).await?;
    if !is_new || !partitions.is_empty() {
        prepared.resolver.missing_offset = missing;
    } else if spec.start != OffsetSpec::Earliest && spec.retries.topic.is_none() {
        prepared
            .notices
            .push(Notice::general(Reason::StartNotStored.because(
            "no topic matches yet, so Kafka does not know the group; if this session ends before \
             one does, the next Open applies `start` afresh",
        )));
    }
    Ok(())
}

fn check_drain_timeout(spec: &Spec, assignor: Option<Assignor>) -> Result<(), Problem> {
    let is_long = spec.delivery.drain_timeout > limits::CLASSIC_DRAIN_TIMEOUT;
    match assignor.filter(|&assignor| is_long && assignor != Assignor::Broker) {
        None => Ok(()),
        Some(assignor) => Err(Problem::invalid(
            "open.drain_timeout",
            format!(
                "one above {:?} needs ASSIGNOR_BROKER; with {assignor}, the group's next rebalance \
                 would wait for the drain",
                limits::CLASSIC_DRAIN_TIMEOUT
            ),
        )),
    }
}

fn warn_of_missing_topic(spec: &Spec, catalog: &Catalog) -> Option<Notice> {
    let topic = (spec.dead_letter_topic.as_ref()).filter(|topic| catalog.get(topic).is_none())?;
    let problem = Reason::DeadLetterFailed.because(format!(
        "the dead-letter topic {topic} does not exist; a record that is bound for it holds back \
         its partition's commit until it is created"
    ));
    Some(Notice::on_topic(topic, problem))
}
