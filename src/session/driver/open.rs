//! The requests to Kafka that must succeed before a session sends Opened.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};
use twox_hash::XxHash64;

use super::own_topics::{Findings, find};
use crate::{
    access::Caller,
    backoff::Backoff,
    groups::{
        GroupFilter, InitialOffsets, QueueNeeds, all_watermarks, check_peeked, choose_assignor,
        commit_initial_offsets, describe_usable, mark_retry_topic, prepare_queue, retry_until,
    },
    kafka::{Fault, Predecessor, ShareConfig, Transactions, require_all},
    model::{Assignor, OffsetSpec, Problem, Reason, ResumeOffset, TopicPartition, limits},
    session::{
        api::{MissingOffset, Notice, SessionKind, Spec, Takeover},
        context::{OPEN_TIMEOUT, SessionContext},
        group::Entry,
        missing_topics::{MissingTopic, prepare_dead_letter_topic},
        offsets::{StartOffsetResolver, end_notice, end_offsets, last_records},
        state::Destination,
        subscription::{Subscription, check_exists},
    },
    topics::Catalog,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Prepared {
    pub resolver: StartOffsetResolver,
    /// Set if the session joins a group.
    pub entry: Option<Entry>,
    pub notices: Vec<Notice>,
    pub findings: Findings,
    pub transactions: Option<Arc<Transactions>>,
    /// Set for a queue.
    pub share_config: Option<ShareConfig>,
}

pub async fn prepare(
    context: &SessionContext,
    spec: &mut Spec,
    takeover: Option<&Takeover>,
    caller: &Caller,
) -> Result<Prepared, Problem> {
    let services = &*context.services;
    if spec.delivery.is_transactional || spec.kind.is_queue() {
        services.client.wait_for_turn().await;
    }
    let deadline = Instant::now() + OPEN_TIMEOUT;
    if spec.decodes {
        services.registry.config()?;
    }
    if let Some(group) = &spec.peeked_group {
        check_peeked(&services.admin, group, deadline).await?;
    }
    let at_open = services.watcher.fresh().await?;
    check_exists(&spec.source, spec, &at_open)?;
    let share_config = prepare_share_group(context, spec, caller, &at_open, deadline).await?;
    let mut notices = Vec::new();
    let findings = prepare_own_topics(context, spec, caller, &at_open, &mut notices).await?;
    notices.extend(resolve_range(context, spec, &at_open, deadline).await?);
    let instance_id = &instance_id(spec, takeover);
    let mut prepared = Prepared {
        resolver: StartOffsetResolver {
            admin: services.admin.clone(),
            group: (spec.kind.group_id())
                .filter(|_| spec.kind.resumes_from_commits())
                .map(str::to_owned),
            start: spec.start,
            missing_offset: MissingOffset::Start,
            start_offsets: spec.start_offsets.clone(),
            end: spec.end.clone(),
            peeked_group: spec.peeked_group.clone(),
            filter: GroupFilter::new(
                spec.filter_hash(),
                spec.replaces_filter,
                &services.admin,
                &services.readers,
            )
            .into(),
            isolation: spec.isolation,
            at_open,
        },
        entry: None,
        notices,
        findings,
        share_config,
        transactions: start_transactions(context, spec, instance_id.as_deref(), deadline).await?,
    };
    let spec = &*spec;
    let backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    let is_outage = |problem: &Problem| problem.reason == Reason::KafkaUnavailable;
    let attempts = backoff.retry_with(
        &mut prepared,
        || deadline,
        is_outage,
        |prepared| async move {
            let outcome = enter_group(context, spec, (instance_id, takeover), prepared).await;
            // A topic may have been deleted meanwhile. One that was created stays new.
            if outcome.as_ref().is_err_and(is_outage)
                && let Ok(now) = services.watcher.fresh().await
            {
                let then = &mut prepared.resolver.at_open;
                *then = then.select(|topic| now.has(&topic.name, topic.id)).into();
            }
            (prepared, outcome)
        },
    );
    attempts.await?;
    Ok(prepared)
}

/// Only a static member can be taken over, so a client that names none gets an id at random.
fn instance_id(spec: &Spec, takeover: Option<&Takeover>) -> Option<String> {
    let inherited = |takeover: &Takeover| match &takeover.member {
        Some((id, _)) => id.clone(),
        None => format!("topicwire-{:032x}", fastrand::u128(..)),
    };
    spec.instance_id.clone().or(takeover.map(inherited))
}

async fn prepare_share_group(
    context: &SessionContext,
    spec: &Spec,
    caller: &Caller,
    catalog: &Arc<Catalog>,
    deadline: Instant,
) -> Result<Option<ShareConfig>, Problem> {
    let SessionKind::Queue(group) = &spec.kind else {
        return Ok(None);
    };
    let needs = QueueNeeds {
        group,
        partitions: &partitions_of(spec, catalog),
        start: spec.has_own_start.then_some(spec.start),
        isolation: spec.isolation,
    };
    let (config, changed) = prepare_queue(&context.services.admin, needs, deadline).await?;
    if !changed.is_empty() {
        caller.audit(&(group, changed));
    }
    Ok(Some(config))
}

async fn start_transactions(
    context: &SessionContext,
    spec: &Spec,
    instance_id: Option<&str>,
    deadline: Instant,
) -> Result<Option<Arc<Transactions>>, Problem> {
    let Some(group) = spec
        .kind
        .group_id()
        .filter(|_| spec.delivery.is_transactional)
    else {
        return Ok(None);
    };
    let services = &*context.services;
    let prefix = &services.transactional_id_prefix;
    // The group's generation is what fences an earlier owner. A static member's id lasts, so that
    // its successor aborts an open transaction at once. A hash cannot spell another group's id.
    let of_member = instance_id.map(|id| format!("{:016x}", XxHash64::oneshot(0, id.as_bytes())));
    let id = format!(
        "{prefix}{group}-{}",
        of_member.as_ref().unwrap_or(&context.id)
    );
    let client = services
        .client
        .with_client_id(&context.kafka_client_id(&spec.client_id));
    match Transactions::start(&client, id, group.to_owned(), deadline).await {
        Ok(transactions) => Ok(Some(transactions.into())),
        Err(error) if error.fault == Fault::Denied => Err(Reason::KafkaDenied.because(format!(
            "`transactional` needs the server's Kafka account to have Write on transactional ids \
             with the prefix {prefix:?}"
        ))),
        Err(error) => Err((error.fault)
            .because(format!("Kafka begins no transaction: {error}"))
            .into()),
    }
}

/// Without the retry topic's.
fn partitions_of(spec: &Spec, catalog: &Arc<Catalog>) -> Vec<TopicPartition> {
    let names = Subscription::matched_once(spec, catalog)
        .partitions()
        .into_iter()
        .map(|id| id.name);
    (names.filter(|partition| Some(&partition.topic) != spec.retries.topic.as_ref())).collect()
}

/// Turns `last` into start offsets, and looks at whether the logs have reached `end`.
async fn resolve_range(
    context: &SessionContext,
    spec: &mut Spec,
    catalog: &Arc<Catalog>,
    deadline: Instant,
) -> Result<Option<Notice>, Problem> {
    if spec.last.is_none() && spec.end.is_none() {
        return Ok(None);
    }
    let services = &*context.services;
    let (admin, isolation, end) = (&services.admin, spec.isolation, spec.end.as_ref());
    let partitions = &partitions_of(spec, catalog);
    let logs = &all_watermarks(admin, partitions, deadline).await?;
    if let Some(count) = spec.last {
        let lookup = |deadline| async move {
            require_all(
                partitions,
                end_offsets(admin, end, logs, isolation, deadline).await,
            )
        };
        let ends = retry_until(deadline, lookup).await?;
        let starts = last_records(&services.readers, count as usize, &ends, logs, isolation);
        let starts = timeout_at(deadline, starts).await.map_err(|_| {
            Reason::KafkaUnavailable.because(format!(
                "the last {count} records were not found in {OPEN_TIMEOUT:?}"
            ))
        })??;
        spec.start_offsets
            .extend(starts.into_iter().map(|(partition, position)| {
                let topic_id = catalog.topic_of(&partition).and_then(|topic| topic.id);
                (partition, ResumeOffset { position, topic_id })
            }));
    }
    Ok(end.and_then(|end| end_notice(end, logs, isolation)))
}

async fn enter_group(
    context: &SessionContext,
    spec: &Spec,
    (instance_id, takeover): (&Option<String>, Option<&Takeover>),
    prepared: &mut Prepared,
) -> Result<(), Problem> {
    let Some(group) = &prepared.resolver.group else {
        return Ok(());
    };
    let services = &*context.services;
    let description = describe_usable(&services.admin, group).await?;
    let joins = spec.kind.joins();
    let catalog = &prepared.resolver.at_open;
    let predecessor = (description.members.iter())
        .find(|member| Some(&member.instance_id) == instance_id.as_ref())
        .map(|member| Predecessor {
            member_id: member.id.clone(),
            topics_hash: member.topics_hash,
            partitions: (takeover.iter().flat_map(|it| it.partitions.keys()).cloned()).collect(),
        });
    let inherited = (predecessor.as_ref().and(takeover)).and_then(|it| Some(it.member.as_ref()?.1));
    let assignor = match spec.kind {
        SessionKind::Member(_, Some(assignor)) => Some(assignor),
        SessionKind::Member(_, None) => {
            let of_own_member = |client_id: &str| context.assignor_of(client_id).or(inherited);
            Some(choose_assignor(group, description, of_own_member)?)
        }
        _ => None,
    };
    check_drain_timeout(spec, assignor)?;
    prepared.entry = assignor.map(|assignor| Entry {
        assignor,
        instance_id: instance_id.clone(),
        predecessor,
    });
    let missing = spec.missing_offset.unwrap_or(if joins {
        MissingOffset::Earliest
    } else {
        MissingOffset::Start
    });
    let mut partitions = partitions_of(spec, catalog);
    let retry_topics = &prepared.findings.retry_topics;
    partitions.retain(|partition| !retry_topics.contains_key(&partition.topic));
    let filter = &prepared.resolver.filter;
    let commits = (services.admin)
        .committed_so_far(group, Instant::now() + LOOKUP_TIMEOUT)
        .await?;
    filter.check(group, &commits, &partitions).await?;
    let initial = InitialOffsets {
        group,
        partitions: &partitions,
        catalog,
        start: spec.start,
        isolation: spec.isolation,
        joins,
        filter: filter.hash,
        fill_gaps: missing == MissingOffset::Start,
    };
    let is_new = commit_initial_offsets(&services.admin, initial).await?;
    if let Some(name) =
        (spec.retries.topic.as_ref()).filter(|&name| !retry_topics.contains_key(name))
        && let Some(topic) = services.watcher.current().get(name)
        && mark_retry_topic(&services.admin, group, topic).await
    {
        (prepared.findings.retry_topics).insert(name.clone(), topic.id);
    }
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

/// Creates the topics for failed records, and finds the group's other retry topics.
async fn prepare_own_topics(
    context: &SessionContext,
    spec: &Spec,
    caller: &Caller,
    catalog: &Arc<Catalog>,
    notices: &mut Vec<Notice>,
) -> Result<Findings, Problem> {
    let services = &*context.services;
    let sources = || Subscription::matched_once(spec, catalog).sources();
    if let Some(missing) = MissingTopic::of(services, spec, Destination::Retries) {
        missing.create(services, caller, &sources()).await?;
    }
    if let Some(topic) = &spec.dead_letter_topic
        && let Err(problem) = prepare_dead_letter_topic(services, spec, caller, catalog).await
    {
        // A group can keep a record until somebody mends the topic, but Kafka would drop a queue's.
        if spec.kind.is_queue() {
            return Err(problem);
        }
        let problem = Reason::DeadLetterFailed.because(format!(
            "a dead letter will hold back its partition's commit, since {problem}"
        ));
        notices.push(Notice::on_topic(topic, problem));
    }
    let Some(group) = spec.kind.group_id().filter(|_| spec.kind.joins()) else {
        return Ok(Findings::default());
    };
    let findings = find(services, group, &spec.retries, &sources()).await?;
    let misfit = findings
        .check
        .as_ref()
        .and_then(|check| check.misfit.as_ref());
    if let Some((topic, misfit)) = spec.retries.topic.as_ref().zip(misfit) {
        return Err(Reason::RetryTopicUnfit.because(format!("the retry topic {topic} {misfit}")));
    }
    Ok(findings)
}
