//! Gives a new share group the settings that a queue needs, and checks those of any other.
//!
//! Kafka's defaults would deliver aborted records, and skip the jobs that are already waiting.
//!
//! Invariant: no session reads for a group that begins at `latest`. Kafka applies that setting at a
//! partition's first fetch, so it would skip the first jobs of every later partition. In its place,
//! the current partitions' ends are stored as the group's offsets, and the group becomes `earliest`.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use tokio::time::Instant;

use super::{all_watermarks, retry_until};
use crate::{
    kafka::{self, Admin, Fault, ShareConfig, Watermarks},
    model::{
        GroupState, Isolation, OffsetSpec, Problem, Protocol, Reason, TopicPartition,
        text::shell_word,
    },
};

const EARLIEST: Setting = (ShareConfig::OFFSET_RESET, ShareConfig::EARLIEST);
const OPTIONAL_WRITE_TIMEOUT: Duration = Duration::from_secs(3);

type Setting = (&'static str, &'static str);

/// What a session asks of its share group.
pub struct QueueNeeds<'a> {
    pub group: &'a str,
    /// Those that the session matches now.
    pub partitions: &'a [TopicPartition],
    /// Unset unless the client chose one.
    pub start: Option<OffsetSpec>,
    pub isolation: Isolation,
}

/// Returns the group's settings, and those that this call has given it.
pub async fn prepare_queue(
    admin: &Admin,
    needs: QueueNeeds<'_>,
    deadline: Instant,
) -> Result<(ShareConfig, Vec<Setting>), Problem> {
    let QueueNeeds {
        group,
        partitions,
        start,
        isolation,
    } = needs;
    if let Some(OffsetSpec::Time(_)) = start {
        let example = command(group, &[(ShareConfig::OFFSET_RESET, "by_duration:PT1H")]);
        let fault = format!(
            "a queue takes no time; leave it unset, and give the group one, such as: {example}"
        );
        return Err(Problem::invalid("open.start", fault));
    }
    let read = |deadline| ShareConfig::read(admin, group, deadline);
    // This also refuses a Kafka that has no share groups.
    let mut config = retry_until(deadline, read).await?;
    let described = retry_until(deadline, |deadline| admin.describe_group(group, deadline)).await?;
    let is_known = described.state != GroupState::Dead;
    if is_known && described.protocol != Protocol::Share {
        return Err(Reason::WrongGroupType.because(format!(
            "group {group:?} is not a share group, so it cannot be a queue; use another id"
        )));
    }
    let mut offsets = BTreeMap::new();
    if is_known {
        offsets = retry_until(deadline, |deadline| admin.share_offsets(group, deadline)).await?;
        // Another session may have configured the group, and joined it, since the first look.
        config = retry_until(deadline, read).await?;
    }
    let has_begun = !described.members.is_empty() || !offsets.is_empty();
    let is_new = !has_begun && config.own_keys.is_empty();
    let has_chosen_start = has_begun || config.own_keys.contains(ShareConfig::OFFSET_RESET);
    let (wants_earliest, skips_backlog) = match start {
        Some(OffsetSpec::Latest) => (false, config.starts_at_end()),
        None if has_chosen_start => (false, config.starts_at_end()),
        _ => (true, false),
    };
    let contradictions = [
        (wants_earliest && config.offset_reset != ShareConfig::EARLIEST).then_some(EARLIEST),
        (isolation != config.isolation).then(|| (ShareConfig::ISOLATION, isolation.into())),
        (!config.renews_locks).then_some((ShareConfig::RENEWAL, "true")),
    ];
    let mut needs = Vec::from_iter(contradictions.into_iter().flatten());
    // A session that opens beside the group's first may see its offsets before its settings.
    let is_being_prepared = skips_backlog
        && start.is_some()
        && config.own_keys.is_empty()
        && described.members.is_empty();
    if !needs.is_empty() && !is_new && !is_being_prepared {
        return Err(Reason::QueueUnfit.because(format!(
            "the share group's settings contradict this session; change the session, or run: {}",
            command(group, &needs)
        )));
    }
    let mut unbegun = partitions.to_vec();
    unbegun.retain(|partition| !offsets.contains_key(partition) && described.members.is_empty());
    if skips_backlog {
        begin_at(
            admin,
            group,
            &unbegun,
            |log| log.last_stable_offset,
            deadline,
        )
        .await?;
        needs.push(EARLIEST);
    }
    if !needs.is_empty() {
        configure(admin, group, &needs, deadline).await?;
        config.isolation = isolation;
    }
    // Kafka stores no offset until a job is acked, and without one neither lag nor retention's losses
    // show. Reading does not depend on it, so a failure is no reason to refuse the session.
    if !skips_backlog && (is_new || config.offset_reset == ShareConfig::EARLIEST) {
        let deadline = deadline.min(Instant::now() + OPTIONAL_WRITE_TIMEOUT);
        (begin_at(admin, group, &unbegun, |log| log.log_start_offset, deadline).await).ok();
    }
    Ok((config, needs))
}

/// Kafka takes offsets only for a group without members. One that has some has begun already.
async fn begin_at(
    admin: &Admin,
    group: &str,
    partitions: &[TopicPartition],
    offset_of: fn(&Watermarks) -> i64,
    deadline: Instant,
) -> Result<(), Problem> {
    if partitions.is_empty() {
        return Ok(());
    }
    let logs = all_watermarks(admin, partitions, deadline).await?;
    let starts = Vec::from_iter(
        logs.iter()
            .map(|(partition, log)| (partition, offset_of(log))),
    );
    match retry_until(deadline, |deadline| {
        admin.set_share_offsets(group, &starts, deadline)
    })
    .await
    {
        Err(problem) if problem.reason == Reason::GroupHasMembers => Ok(()),
        outcome => outcome,
    }
}

async fn configure(
    admin: &Admin,
    group: &str,
    settings: &[Setting],
    deadline: Instant,
) -> Result<(), Problem> {
    let explain = |error: kafka::Error| {
        match error.fault {
        Fault::Denied | Fault::PolicyViolation => Reason::QueueUnfit.because(format!(
            "the share group needs other settings, or it would skip jobs or deliver aborted ones, and \
             Kafka does not let the server's account change them ({error}); run: {}",
            command(group, settings)
        )),
        _ => error.into(),
    }
    };
    let attempt = |deadline| async move {
        (admin.set_group_settings(group, settings, deadline).await).map_err(explain)
    };
    retry_until(deadline, attempt).await
}

fn command(group: &str, settings: &[Setting]) -> String {
    let settings = (settings.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
    let group = shell_word(group).unwrap_or("GROUP".into());
    format!(
        "kafka-configs.sh --bootstrap-server BROKER --alter --entity-type groups --entity-name {group} --add-config {settings}"
    )
}
