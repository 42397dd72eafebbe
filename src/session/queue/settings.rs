//! Gives a new share group the settings that a queue needs, and checks those of any other.
//!
//! Kafka's defaults would deliver aborted records, and skip the jobs that are already waiting.

use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    access::{AUDIT, Caller},
    groups::{ADMIN_TIMEOUT, retry_until},
    kafka::{self, Admin, Fault, ShareConfig},
    model::{GroupState, OffsetSpec, Problem, Protocol, Reason, text::shell_word},
    session::{api::Spec, context::Services},
};

const TO_EARLIEST: [Setting; 1] = [(ShareConfig::OFFSET_RESET, ShareConfig::EARLIEST)];

type Setting = (&'static str, &'static str);

/// Returns the settings that the group has, or will have once every broker has heard of them.
pub async fn prepare_group(
    services: &Services,
    (spec, caller): (&Spec, &Caller),
    group: &str,
    deadline: Instant,
) -> Result<ShareConfig, Problem> {
    let admin = &services.admin;
    let start = own_start(spec, group)?;
    let read = |deadline| ShareConfig::read(&services.client, admin, group, deadline);
    // This also refuses a Kafka that has no share groups.
    let mut config = retry_until(deadline, read).await?;
    let described = retry_until(deadline, |deadline| admin.describe_group(group, deadline)).await?;
    let is_known = described.state != GroupState::Dead;
    if is_known && described.protocol != Protocol::Share {
        return Err(Reason::WrongGroupType.because(format!(
            "group {group:?} is not a share group, so it cannot be a queue; use another id"
        )));
    }
    let mut has_begun = !described.members.is_empty();
    if is_known {
        let offsets =
            retry_until(deadline, |deadline| admin.share_offsets(group, deadline)).await?;
        has_begun |= !offsets.is_empty();
        // Another session may have configured the group, and joined it, since the first look.
        config = retry_until(deadline, read).await?;
    }
    let is_new = !has_begun && config.own_keys.is_empty();
    let needs = needed_settings(spec, start, &config, has_begun, is_new);
    if is_new {
        configure(admin, group, &needs, false).await?;
        let settings = list(&needs);
        tracing::info!(target: AUDIT, caller = caller.name(), group, settings, "configured a new queue");
        config.isolation = spec.isolation;
        config.offset_reset = start.unwrap_or(ShareConfig::EARLIEST).into();
    } else if !needs.is_empty() {
        return Err(Reason::QueueUnfit.because(format!(
            "the share group's settings contradict this session; change the session, or run: {}",
            command(group, &needs)
        )));
    }
    if config.starts_at_end() {
        configure(admin, group, &TO_EARLIEST, true).await?;
    }
    Ok(config)
}

/// For a group that begins at `latest`, once it has a partition that is younger than its session.
pub async fn start_at_earliest(admin: &Admin, group: &str) -> Result<(), Problem> {
    configure(admin, group, &TO_EARLIEST, false).await?;
    tracing::info!(target: AUDIT, group, settings = list(&TO_EARLIEST), "configured a queue for its new partitions");
    Ok(())
}

fn own_start(spec: &Spec, group: &str) -> Result<Option<&'static str>, Problem> {
    match spec.start {
        _ if !spec.has_own_start => Ok(None),
        OffsetSpec::Earliest => Ok(Some(ShareConfig::EARLIEST)),
        OffsetSpec::Latest => Ok(Some(ShareConfig::LATEST)),
        OffsetSpec::Time(_) => {
            let example = command(group, &[(ShareConfig::OFFSET_RESET, "by_duration:PT1H")]);
            let fault = format!(
                "a queue takes no time; leave it unset, and give the group one, such as: {example}"
            );
            Err(Problem::invalid("open.start", fault))
        }
    }
}

/// The settings that the group lacks. A new group is given its start even where that is the default,
/// so that later sessions can tell that somebody chose it.
fn needed_settings(
    spec: &Spec,
    start: Option<&'static str>,
    config: &ShareConfig,
    has_begun: bool,
    is_new: bool,
) -> Vec<Setting> {
    let has_chosen_start = config.own_keys.contains(ShareConfig::OFFSET_RESET);
    let start = match start {
        // `latest` applies only to a group that has not begun, as it does in a consumer group.
        Some(ShareConfig::LATEST) if has_begun => None,
        None if !has_begun && !has_chosen_start => Some(ShareConfig::EARLIEST),
        start => start,
    };
    let settings = [
        (start.filter(|&start| is_new || start != config.offset_reset))
            .map(|start| (ShareConfig::OFFSET_RESET, start)),
        (is_new || spec.isolation != config.isolation)
            .then(|| (ShareConfig::ISOLATION, spec.isolation.into())),
        (!config.renews_locks).then_some((ShareConfig::RENEWAL, "true")),
    ];
    settings.into_iter().flatten().collect()
}

/// With `only_checks`, Kafka says whether it would allow the change.
async fn configure(
    admin: &Admin,
    group: &str,
    settings: &[Setting],
    only_checks: bool,
) -> Result<(), Problem> {
    let explain = |error: kafka::Error| {
        match error.fault {
        Fault::Denied | Fault::PolicyViolation => Reason::QueueUnfit.because(format!(
            "the share group needs other settings, or it would skip jobs or deliver aborted ones, and \
             Kafka does not let the server's account change them ({error}); run: {}",
            command(group, &with_earliest_start(settings))
        )),
        _ => error.into(),
    }
    };
    let attempt = |deadline| async move {
        (admin
            .set_group_settings(group, settings, only_checks, deadline)
            .await)
            .map_err(explain)
    };
    retry_until(Instant::now() + ADMIN_TIMEOUT, attempt).await
}

/// A group cannot stay at `latest` where the server may not change that for a new partition.
fn with_earliest_start(settings: &[Setting]) -> Vec<Setting> {
    let others = settings
        .iter()
        .filter(|(key, _)| *key != ShareConfig::OFFSET_RESET);
    TO_EARLIEST.iter().chain(others).copied().collect()
}

fn list(settings: &[Setting]) -> String {
    (settings.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
}

fn command(group: &str, settings: &[Setting]) -> String {
    let group = shell_word(group).unwrap_or("GROUP".into());
    format!(
        "kafka-configs.sh --bootstrap-server BROKER --alter --entity-type groups --entity-name {group} --add-config {}",
        list(settings)
    )
}
