//! `topicwire check`: which rights Kafka's ACLs leave out, and which feature needs each.

use std::collections::BTreeSet;

use itertools::Itertools;
use tokio::time::Instant;

use super::{Options, setup};
use crate::{
    access::{Kind, review},
    groups::{ADMIN_TIMEOUT, broadcast, retry_until},
    kafka::{Admin, Client, Operation, Operations},
    model::{OFFSETS_TOPIC, Problem, TopicName},
    schemas::check_registry,
    topics::Watcher,
};

const SAMPLED_GROUPS: usize = 20;
const CLUSTER: &str = "the cluster";

/// What to check, beside what the policy lists. With nothing, what the account can see.
#[derive(clap::Args)]
#[command(next_help_heading = "What to check")]
pub struct Probe {
    /// A topic; repeatable [default: those that the policy lists, or else all that are visible]
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,

    /// A group; repeatable [default: those that the policy lists, or else 20 that are visible]
    #[arg(long, value_name = "ID")]
    group: Vec<String>,

    /// A broadcast's prefix; repeatable
    #[arg(long, value_name = "PREFIX")]
    broadcast: Vec<String>,
}

pub struct Finding {
    pub feature: &'static str,
    pub right: String,
    pub checked: usize,
    /// The names on which the right is missing.
    pub missing: Vec<String>,
}

type RightsByName = Vec<(String, Operations)>;

/// `remark` hears what is not a finding.
pub async fn check(
    options: Options,
    probe: Probe,
    remark: impl Fn(&str),
) -> anyhow::Result<Vec<Finding>> {
    let setup = tokio::task::block_in_place(|| setup::load(&options))?;
    setup.ignored.iter().for_each(|sentence| remark(sentence));
    remark("the settings are valid");
    review(&setup.authenticator.config())
        .iter()
        .for_each(|sentence| remark(sentence));
    let client = Client::new(setup.kafka.clone());
    let catalog = Watcher::start(&client).fresh().await?;
    remark(&format!("Kafka answers at {}", setup.kafka.bootstrap()));
    if let Some(registry) = setup.kafka.registry() {
        tokio::task::block_in_place(|| check_registry(&registry))?;
        remark(&format!(
            "the schema registry answers at {}",
            registry.urls.join(", ")
        ));
    }
    let admin = &Admin::new(&client);
    let soon = || Instant::now() + ADMIN_TIMEOUT;

    if options.lag_policy.is_some() {
        let (listed, _) = retry_until(soon(), |deadline| admin.list_groups(deadline)).await?;
        let config = &setup.monitor_config;
        let policy = config.policy.lock().clone();
        let monitored = listed
            .iter()
            .filter(|group| config.groups.matches(&group.id));
        let applied = Vec::from_iter(monitored.map(|group| policy.rule_for(&group.id)));
        for name in policy.unused(applied.iter()) {
            remark(&format!(
                "the lag policy's rule {name:?} applies to no group"
            ));
        }
    }

    let policy = setup.authenticator.config().policy;
    let chosen = |given: &[String], kind| -> BTreeSet<String> {
        let listed = policy
            .iter()
            .flat_map(|policy| policy.listed(kind))
            .filter(|_| given.is_empty());
        given.iter().chain(listed).cloned().collect()
    };
    let mut topics = chosen(&probe.topic, Kind::Topic);
    let mut groups = chosen(&probe.group, Kind::Group);
    if topics.is_empty() {
        topics.extend(
            catalog
                .topics()
                .filter(|topic| !topic.is_internal())
                .map(|topic| topic.name.to_string()),
        );
    }
    if groups.is_empty() {
        let (listed, _) = retry_until(soon(), |deadline| admin.list_groups(deadline)).await?;
        groups.extend(
            listed
                .into_iter()
                .map(|group| group.id)
                .sorted()
                .take(SAMPLED_GROUPS),
        );
    }

    let cluster = retry_until(soon(), |deadline| admin.cluster_rights(deadline)).await?;
    let cluster = vec![(CLUSTER.to_owned(), cluster)];
    let mut of_groups = RightsByName::new();
    for id in groups {
        of_groups.push((id.clone(), group_rights(admin, &id).await?));
    }
    let mut of_broadcasts = RightsByName::new();
    for prefix in probe.broadcast {
        let rights = group_rights(admin, &broadcast::new_id(&prefix)).await?;
        of_broadcasts.push((prefix, rights));
    }
    let of_topics = topic_rights(admin, topics, &remark).await?;
    let of_log = topic_rights(admin, [OFFSETS_TOPIC.to_owned()].into(), &remark).await?;

    use Operation::*;

    let writes = !options.read_only;
    let is_written_blind =
        |held: &Operations| held.contains(&Write) && !held.contains(&DescribeConfigs);
    if let Some((topic, _)) = of_topics
        .iter()
        .find(|(_, held)| writes && is_written_blind(held))
    {
        remark(&format!(
            "without DescribeConfigs on topics such as {topic}, Produce writes them in small batches"
        ));
    }
    let topics = ("topics", &of_topics);
    let groups = ("groups", &of_groups);
    let prefixes = ("groups by prefix", &of_broadcasts);
    let log = (OFFSETS_TOPIC, &of_log);
    // The last says whether the instance has the feature.
    let needs = [
        ("listing topics, and lag", Describe, topics, true),
        ("consuming, and time lag", Read, topics, true),
        ("Produce, and dead letters", Write, topics, writes),
        ("listing every group", Describe, (CLUSTER, &cluster), true),
        ("describing groups, and lag", Describe, groups, true),
        ("consuming in a group, and resets", Read, groups, writes),
        ("deleting and sweeping groups", Delete, groups, writes),
        ("broadcasts", Read, prefixes, writes),
        ("clearing up after broadcasts", Delete, prefixes, writes),
        (
            "the offsets log, commit intervals, min_idle and sweep rules",
            Read,
            log,
            true,
        ),
    ];
    let findings = needs.map(|(feature, operation, (resource, rights), is_used)| {
        let lacking = rights.iter().filter(|(_, held)| !held.contains(&operation));
        is_used.then(|| Finding {
            feature,
            right: format!("{operation:?} on {resource}"),
            checked: rights.len(),
            missing: lacking.map(|(name, _)| name.clone()).collect(),
        })
    });
    Ok(findings.into_iter().flatten().collect())
}

async fn group_rights(admin: &Admin, id: &str) -> Result<Operations, Problem> {
    let attempt = |deadline| admin.group_rights(id, deadline);
    retry_until(Instant::now() + ADMIN_TIMEOUT, attempt).await
}

async fn topic_rights(
    admin: &Admin,
    names: BTreeSet<String>,
    remark: impl Fn(&str),
) -> Result<RightsByName, Problem> {
    let asked = BTreeSet::from_iter(names.iter().map(|name| TopicName::from(&**name)));
    let found = retry_until(Instant::now() + ADMIN_TIMEOUT, |deadline| {
        admin.topic_rights(&asked, deadline)
    })
    .await?;
    let found = RightsByName::from_iter(
        found
            .into_iter()
            .map(|(name, rights)| (name.to_string(), rights)),
    );
    let known = BTreeSet::from_iter(found.iter().map(|rights| rights.0.clone()));
    for name in names.difference(&known) {
        remark(&format!(
            "topic {name} does not exist, so Kafka does not tell its rights"
        ));
    }
    Ok(found)
}
