//! Each situation, and what its on-call engineer wants. A group reads the topic of its own name.

use std::{future::pending, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture};
use serde_json::json;

use crate::{
    stage::{END, ONSET, RESTART, Stage},
    support::{v1::lag_service_client::LagServiceClient, *},
};

/// Only what cannot be told without one, and an owner.
pub const POLICY: &str = "groups = ['nightly']\nmax_gap = '150s'\n\
    [[rule]]\ngroup_pattern = '.*'\nowner = 'payments'";
pub const SWEEP_RULE: &str = "pay-ledger=3650d";
const STEADY: (u32, i64) = (20, 0);

#[derive(Clone, Copy)]
pub enum Want {
    Quiet,
    /// One page is allowed whenever nothing shows its commit interval.
    QuietOnceLearnt,
    /// With its cause.
    Ticket(&'static str),
    /// With its cause, and the most samples from the onset that the monitor may take.
    Page(&'static str, u64),
}

pub struct Situation {
    pub group: &'static str,
    pub want: Want,
    pub script: for<'a> fn(&'a Stage, &'static str) -> LocalBoxFuture<'a, ()>,
}

macro_rules! situations {
    ($($group:literal: $want:expr, $script:ident;)*) => {
        pub const SITUATIONS: &[Situation] = {
            use Want::*;
            &[$(Situation {
                group: $group,
                want: $want,
                script: |stage, group| $script(stage, group).boxed_local(),
            }),*]
        };
    };
}

situations! {
    "healthy": Quiet, healthy;
    "short-pause": Quiet, short_pause;
    "hangs": Page("not_moving", 12), hangs;
    "stops": Page("no_members", 12), stops;
    "one-partition": Page("stuck_partition", 12), one_partition;
    "half-pace": Ticket("too_slow"), half_pace;
    "rare-member": QuietOnceLearnt, rare_member;
    "flink-like": QuietOnceLearnt, flink_like;
    "nightly": Quiet, nightly;
    "never-commits": Ticket("no_commits"), never_commits;
    "old-stamps": Quiet, old_stamps;
    "hanging-transaction": Page("hanging_transaction", 60), hanging_transaction;
    "slow-transactions": Quiet, slow_transactions;
    "shared-id": Ticket("unread_topic"), shared_id;
    "left-for-good": Ticket("unread_topic"), left_for_good;
    "overtaken": Page("retention", 20), overtaken;
    "crawls": Ticket("too_slow"), crawls;
    "rebalance-loop": Page("rebalance_loop", 12), rebalance_loop;
    "rewound": Ticket("rewind"), rewound;
    "pay-ledger": Page("no_members", 12), stops;
    "future-stamps": Page("not_moving", 12), future_stamps;
    "bad-deploy": Page("dead_letters", 12), bad_deploy;
    "long-jobs": Quiet, long_jobs;
    "scheduled-retries": Quiet, scheduled_retries;
}

/// A member that is healthy until the onset, when `then` gets it.
async fn until_onset(
    stage: &Stage<'_>,
    group: &str,
    traffic: (u32, i64),
    settings: serde_json::Value,
    then: impl AsyncFnOnce(NativeMember),
) {
    let script = async {
        let member = stage.member(group, group, settings).await;
        stage.at(ONSET).await;
        then(member).await;
    };
    stage.flowing((group, 1), traffic, script).await;
}

async fn healthy(stage: &Stage<'_>, group: &str) {
    until_onset(stage, group, STEADY, json!({}), async |_| {}).await;
}

async fn short_pause(stage: &Stage<'_>, group: &str) {
    let deploy = async |member: NativeMember| {
        member.leave().await;
        stage.at(ONSET + 6).await;
        stage.member(group, group, json!({})).await;
    };
    until_onset(stage, group, STEADY, json!({}), deploy).await;
}

async fn hangs(stage: &Stage<'_>, group: &str) {
    until_onset(stage, group, STEADY, json!({}), async |member| {
        member.hang().await
    })
    .await;
}

async fn stops(stage: &Stage<'_>, group: &str) {
    until_onset(stage, group, STEADY, json!({}), async |member| {
        drop(member.leave().await)
    })
    .await;
}

async fn one_partition(stage: &Stage<'_>, group: &str) {
    let script = async {
        stage.member(group, group, json!({})).await;
        let second = stage.member(group, group, json!({})).await;
        stage.at(ONSET).await;
        second.hang().await;
    };
    stage.flowing((group, 2), STEADY, script).await;
}

async fn half_pace(stage: &Stage<'_>, group: &str) {
    let settings = json!({"max.poll.records": 1});
    until_onset(stage, group, STEADY, settings, async |member| {
        member.work_for(100).await
    })
    .await;
}

async fn rare_member(stage: &Stage<'_>, group: &str) {
    until_onset(
        stage,
        group,
        STEADY,
        json!({"auto.commit.interval.ms": 30_000}),
        async |_| {},
    )
    .await;
}

async fn flink_like(stage: &Stage<'_>, group: &str) {
    let job =
        json!({"topic": group, "partition": 0, "settings": {"auto.commit.interval.ms": 30_000}});
    stage
        .flowing((group, 1), STEADY, stage.kafka.join(group, job))
        .await;
}

async fn nightly(stage: &Stage<'_>, group: &str) {
    let runs = async {
        for start in (10..END).step_by(120) {
            stage.at(start).await;
            let job = stage.member(group, group, json!({})).await;
            stage.at(start + 8).await;
            job.leave().await;
        }
    };
    stage.flowing((group, 1), STEADY, runs).await;
}

async fn never_commits(stage: &Stage<'_>, group: &str) {
    until_onset(
        stage,
        group,
        STEADY,
        json!({"enable.auto.commit": false}),
        async |_| {},
    )
    .await;
}

async fn old_stamps(stage: &Stage<'_>, group: &str) {
    until_onset(stage, group, (20, -48), json!({}), async |_| {}).await;
}

async fn hanging_transaction(stage: &Stage<'_>, group: &str) {
    let settings = json!({"transactional.id": "hung-writer", "transaction.timeout.ms": 900_000});
    let begin = async |_: NativeMember| {
        drop(
            stage
                .kafka
                .write(group, [json!({"size": 8})], settings)
                .await,
        )
    };
    until_onset(
        stage,
        group,
        STEADY,
        json!({"isolation.level": "read_committed"}),
        begin,
    )
    .await;
}

async fn slow_transactions(stage: &Stage<'_>, group: &str) {
    let script = async {
        stage
            .member(group, group, json!({"isolation.level": "read_committed"}))
            .await;
        for end in (40..END).step_by(30) {
            let transaction = stage.kafka.begin(group, 10).await;
            stage.at(end).await;
            stage.kafka.end(transaction, true).await;
        }
    };
    stage.flowing((group, 1), STEADY, script).await;
}

async fn shared_id(stage: &Stage<'_>, group: &str) {
    let other = format!("{group}-other");
    tokio::join!(
        stage.flowing((&other, 1), STEADY, stage.member(group, &other, json!({}))),
        stops(stage, group)
    );
}

/// It has no members at the restart.
async fn left_for_good(stage: &Stage<'_>, group: &str) {
    let moves_on = async |member: NativeMember| {
        let next = format!("{group}-next");
        stage.create(&next, 1).await;
        let successor = stage.member(group, &next, json!({})).await;
        member.leave().await;
        stage.at(RESTART - 40).await;
        successor.leave().await;
    };
    until_onset(stage, group, STEADY, json!({}), moves_on).await;
}

/// The consumer fetches one batch at a time, so it resets within a sample of each loss.
async fn overtaken(stage: &Stage<'_>, group: &str) {
    let settings = json!({"max.poll.records": 1, "max.partition.fetch.bytes": 1, "auto.commit.interval.ms": 100});
    let is_lost = async || {
        let request = v1::GetLagRequest {
            groups: prefixed(group),
            ..Default::default()
        };
        let lag = LagServiceClient::new(stage.monitor.clone())
            .get_lag(request)
            .await;
        lag.unwrap().into_inner().groups[0].status() == LagStatus::DataLost
    };
    let retention = async |member: NativeMember| {
        member.work_for(100).await;
        for second in (ONSET + 15..END - 4).step_by(20) {
            stage.at(second).await;
            let was_lost = is_lost().await;
            let committed = stage.kafka.offsets(group).await[0];
            stage.kafka.trim(group, committed + 100).await;
            stage.at(second + 4).await;
            let (seen, all) = stage.losses.get();
            stage
                .losses
                .set((seen + u32::from(!was_lost && is_lost().await), all + 1));
        }
    };
    until_onset(stage, group, STEADY, settings, retention).await;
}

async fn crawls(stage: &Stage<'_>, group: &str) {
    let settings = json!({"max.poll.records": 1});
    until_onset(stage, group, (8, 0), settings, async |member| {
        member.work_for(9000).await
    })
    .await;
}

async fn rebalance_loop(stage: &Stage<'_>, group: &str) {
    let settings =
        json!({"max.poll.records": 1, "max.poll.interval.ms": 2000, "heartbeat.interval.ms": 300});
    until_onset(stage, group, STEADY, settings, async |member| {
        member.work_for(4000).await
    })
    .await;
}

async fn rewound(stage: &Stage<'_>, group: &str) {
    let reset = async |member: NativeMember| {
        member.leave().await;
        stage.kafka.commit(group, group, 0, "").await;
        stage.member(group, group, json!({})).await;
    };
    until_onset(stage, group, STEADY, json!({}), reset).await;
}

async fn future_stamps(stage: &Stage<'_>, group: &str) {
    until_onset(stage, group, (20, 24), json!({}), async |member| {
        member.hang().await
    })
    .await;
}

async fn bad_deploy(stage: &Stage<'_>, group: &str) {
    let dead = format!("{group}-dead");
    stage.create(group, 1).await;
    stage.create(&dead, 1).await;
    let open = of_topic(group).in_group(group).with_dead_letters(3, &dead);
    let _worker = Session::answering(stage.host.channel(), open, |_| Answer::Nack);
    for second in (ONSET..END).step_by(300) {
        stage.at(second).await;
        stage.kafka.fill(group, [0], 151).await;
    }
    pending().await
}

/// Each of its jobs takes 100 samples.
async fn long_jobs(stage: &Stage<'_>, group: &str) {
    stage.create(group, 2).await;
    stage.kafka.fill(group, [0, 1], 3).await;
    let worker = stage
        .host
        .open(
            of_topic(group)
                .in_group(group)
                .windowed(|window| window.max_records = 1),
        )
        .await;
    for id in 1.. {
        worker.receives(id as usize).await;
        for _ in 0..20 {
            worker
                .ask(Command::Extend(v1::Extend { ids: vec![id] }))
                .await
                .unwrap();
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        worker.ack([id]).await;
    }
}

async fn scheduled_retries(stage: &Stage<'_>, group: &str) {
    let open = of_topic(group)
        .in_group(group)
        .with_backoff(&[60_000, 300_000, 1_800_000]);
    let fails = |record: &v1::ConsumedRecord| {
        if record.offset() % 500 == 7 {
            Answer::Backoff
        } else {
            Answer::Ack
        }
    };
    let worker = async { Session::answering(stage.host.channel(), open, fails) };
    stage.flowing((group, 1), STEADY, worker).await;
}
