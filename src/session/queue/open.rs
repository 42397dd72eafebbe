//! What must hold before a queue session sends Opened.

use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    access::Caller,
    groups::retry_until,
    kafka::ShareConfig,
    model::{GroupState, OffsetSpec, Problem, Protocol, Reason, text::shell_word},
    session::{
        api::{Notice, Spec},
        context::{OPEN_TIMEOUT, SessionContext},
        missing_topics::prepare_dead_letter_topic,
        subscription::check_exists,
    },
};

pub async fn prepare(
    context: &SessionContext,
    spec: &Spec,
    caller: &Caller,
    group: &str,
) -> Result<(ShareConfig, Vec<Notice>), Problem> {
    let services = &*context.services;
    services.client.wait_for_turn(1.0).await;
    let deadline = Instant::now() + OPEN_TIMEOUT;
    if spec.decodes {
        services.registry.config()?;
    }
    let catalog = services.watcher.fresh().await?;
    check_exists(&spec.source, spec, &catalog)?;
    let read = |deadline| ShareConfig::read(&services.client, &services.admin, group, deadline);
    let config = retry_until(deadline, read).await?;
    let described = retry_until(deadline, |deadline| {
        services.admin.describe_group(group, deadline)
    })
    .await?;
    if described.state != GroupState::Dead && described.protocol != Protocol::Share {
        let message = format!(
            "group {group:?} is not a share group, so it cannot be a queue; use another id"
        );
        return Err(Reason::WrongGroupType.because(message));
    }
    check_agrees(spec, group, &config)?;
    // A queue cannot keep a record until somebody mends the topic, so it does not open without it.
    prepare_dead_letter_topic(services, spec, caller, &catalog).await?;
    let mut notices = Vec::new();
    if spec.dead_letter_topic.is_none() && !spec.delivery.auto_ack {
        notices.push(Notice::general(Reason::QueueMayDrop.because(format!(
            "Kafka drops a record that {} sessions have taken without an ack; set \
             `retry.dead_letter_topic` to keep it",
            config.delivery_limit
        ))));
    }
    if spec.source.has_pattern() && config.offset_reset == "latest" {
        notices.push(Notice::general(Reason::QueueMayDrop.because(format!(
            "the queue begins each new topic at its end, and so misses its first records; to change that: {}",
            command(group, "share.auto.offset.reset=earliest")
        ))));
    }
    Ok((config, notices))
}

fn check_agrees(spec: &Spec, group: &str, config: &ShareConfig) -> Result<(), Problem> {
    let start = match spec.start {
        _ if !spec.has_own_start => None,
        OffsetSpec::Earliest => Some("earliest"),
        OffsetSpec::Latest => Some("latest"),
        OffsetSpec::Time(_) => {
            let fault = format!(
                "a queue takes no time; leave it unset, and give the group one, such as: {}",
                command(group, "share.auto.offset.reset=by_duration:PT1H")
            );
            return Err(Problem::invalid("open.start", fault));
        }
    };
    let settings = [
        ("share.auto.offset.reset", &*config.offset_reset, start),
        (
            "share.isolation.level",
            config.isolation.into(),
            Some(spec.isolation.into()),
        ),
        (
            "share.renew.acknowledge.enable",
            &config.renews_locks.to_string(),
            Some("true"),
        ),
    ];
    let (has, needs): (Vec<_>, Vec<_>) = (settings.iter())
        .filter_map(|(key, has, needs)| {
            Some((
                format!("{key}={has}"),
                format!("{key}={}", needs.filter(|needs| needs != has)?),
            ))
        })
        .unzip();
    if needs.is_empty() {
        return Ok(());
    }
    Err(Reason::QueueUnfit.because(format!(
        "the share group has {}, which this session contradicts; change the session, or run: {}",
        has.iter().join(" and "),
        command(group, &needs.join(","))
    )))
}

fn command(group: &str, settings: &str) -> String {
    let group = shell_word(group).unwrap_or("GROUP".into());
    format!(
        "kafka-configs.sh --bootstrap-server BROKER --alter --entity-type groups --entity-name {group} --add-config {settings}"
    )
}
