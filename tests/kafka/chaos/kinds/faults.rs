//! The faults of this run, which strike one at a time.

use std::time::Duration;

use kafka_protocol::ResponseError::{self, *};
use strum::EnumIter;
use tokio::time::sleep;

use super::{
    replies::{Hits, PRODUCE, leave_alone},
    scratch::Scratch,
    workers::Worker,
};
use crate::{
    chaos::{
        cluster::{INSTANCES, TestCluster},
        faults::LinkFault,
        injection::PAST_SESSION_TIMEOUT,
    },
    support::*,
};

const SLOW_BYTES_PER_SECOND: u32 = 20_000;
/// A broker may give any of these for a write that it has stored.
const AFTER_PRODUCE: &[ResponseError] = &[
    UnknownServerError,
    RequestTimedOut,
    NotLeaderOrFollower,
    NotEnoughReplicasAfterAppend,
    KafkaStorageError,
];
const AFTER_END_TXN: &[ResponseError] = &[
    UnknownServerError,
    RequestTimedOut,
    CoordinatorNotAvailable,
    NotCoordinator,
];

/// What the faults strike.
pub struct Targets<'a> {
    pub cluster: &'a TestCluster,
    pub instances: &'a mut [Server; INSTANCES],
    pub workers: &'a [Worker],
    pub scratch: Scratch,
    /// In bytes a second: little enough for one round of inputs to exceed it.
    pub produce_quota: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum Fault {
    ClientsRejoin,
    ClientsCutOff,
    InstanceTerminated,
    InstanceKilled,
    InstanceFrozen,
    BrokerRestarted,
    BrokerKilled,
    RequestsHeld,
    RepliesLost,
    EndTxnRepliesLost,
    ProduceQuota,
    SlowLink,
    ProduceAmbiguous,
    EndTxnAmbiguous,
    TopicDeleted,
    TopicTruncated,
}

impl Fault {
    pub fn can_lose_a_lock(self) -> bool {
        use Fault::*;
        matches!(
            self,
            InstanceKilled
                | InstanceFrozen
                | BrokerRestarted
                | BrokerKilled
                | RequestsHeld
                | RepliesLost
                | TopicTruncated
        )
    }

    /// Whether it must be in place before a round's inputs come, since it acts on their outputs.
    pub fn awaits_writes(self) -> bool {
        use Fault::*;
        matches!(
            self,
            ProduceQuota | SlowLink | ProduceAmbiguous | EndTxnAmbiguous | TopicDeleted
        )
    }

    /// Returns whether it took effect.
    pub async fn inject(self, targets: &mut Targets<'_>, random: &mut fastrand::Rng) -> bool {
        let Targets {
            cluster, workers, ..
        } = *targets;
        let instances = &mut *targets.instances;
        let all = || cluster.links.iter().flatten();
        // After a restart, one instance may have every session.
        let mut index = random.usize(..INSTANCES);
        if instances[index].sessions().await.is_empty() {
            index = (index + 1) % INSTANCES;
        }
        let (instance, links) = (&mut instances[index], &cluster.links[index]);
        // Mostly short, and now and then past the timeouts.
        let span = match random.usize(..4) {
            0 => PAST_SESSION_TIMEOUT,
            _ => Duration::from_millis(random.u64(1000..2500)),
        };
        // One of each kind.
        let victims = workers
            .chunks(3)
            .nth(random.usize(..workers.len() / 3))
            .unwrap();
        match self {
            Self::ClientsRejoin => victims.iter().for_each(|victim| victim.rejoin.notify_one()),
            Self::ClientsCutOff => victims.iter().for_each(|victim| victim.proxy.reset()),
            Self::InstanceTerminated | Self::InstanceKilled => {
                let signal = if self == Self::InstanceKilled {
                    "KILL"
                } else {
                    "TERM"
                };
                let mut ended = instance.restart(signal, async {}).await;
                assert!(self == Self::InstanceKilled || ended.exit().await.success());
                assert!(!ended.stderr().contains("panicked"));
                instance.ready().await;
            }
            Self::InstanceFrozen => {
                instance.process.signal("STOP");
                sleep(PAST_SESSION_TIMEOUT).await;
                instance.process.signal("CONT");
            }
            Self::BrokerRestarted => cluster.restart_broker(random.usize(..3), "TERM").await,
            Self::BrokerKilled => cluster.restart_broker(random.usize(..3), "KILL").await,
            Self::RequestsHeld => return LinkFault::RequestsHeld.inject(links, sleep(span)).await,
            Self::RepliesLost => return LinkFault::RepliesLost.inject(links, sleep(span)).await,
            Self::EndTxnRepliesLost => {
                let lost = || all().map(Proxy::affected_count).sum::<usize>();
                let before = lost();
                let loses_replies_to = Some(END_TXN);
                all().for_each(|proxy| {
                    proxy.set(LinkState {
                        loses_replies_to,
                        ..LinkState::default()
                    })
                });
                let is_lost = comes_true(async || lost() > before).await;
                // Twice the longest span outlasts the session's attempts, which leaves it in doubt.
                sleep(2 * span).await;
                all().for_each(|proxy| proxy.set(LinkState::default()));
                return is_lost;
            }
            Self::ProduceQuota => {
                let throttled = Hits::default();
                all().for_each(|relay| {
                    throttled.watch(relay, PRODUCE, |verdict| verdict.throttle_ms > 0)
                });
                let rate = Some(targets.produce_quota);
                cluster.kafka.set_produce_quota(None, rate).await;
                let took_effect = hold(cluster, &throttled, span).await;
                cluster.kafka.set_produce_quota(None, None).await;
                return took_effect;
            }
            Self::SlowLink => {
                let slowed = Hits::default();
                for relay in all() {
                    slowed.watch(relay, PRODUCE, |_| true);
                    relay.set(LinkState {
                        bytes_per_second: Some(SLOW_BYTES_PER_SECOND),
                        ..LinkState::default()
                    });
                }
                return hold(cluster, &slowed, span).await;
            }
            Self::ProduceAmbiguous => return spoil(cluster, PRODUCE, AFTER_PRODUCE, span).await,
            Self::EndTxnAmbiguous => return spoil(cluster, END_TXN, AFTER_END_TXN, span).await,
            Self::TopicDeleted => return targets.scratch.delete(cluster, workers).await,
            Self::TopicTruncated => return targets.scratch.truncate(cluster, workers).await,
        }
        true
    }
}

/// Every other success on each link becomes one of `errors`, in turn.
async fn spoil(
    cluster: &TestCluster,
    api_key: i16,
    errors: &'static [ResponseError],
    span: Duration,
) -> bool {
    let spoiled = Hits::default();
    for relay in cluster.links.iter().flatten() {
        let mut turns = errors.iter().flat_map(|&error| [Some(error), None]).cycle();
        spoiled.spoil(relay, api_key, move |_| turns.next()?);
    }
    hold(cluster, &spoiled, span).await
}

/// Mends the links `span` after the first hit. Returns whether there was one.
async fn hold(cluster: &TestCluster, hits: &Hits, span: Duration) -> bool {
    let took_effect = hits.come().await;
    sleep(span).await;
    for relay in cluster.links.iter().flatten() {
        leave_alone(relay);
        relay.set(LinkState::default());
    }
    took_effect
}
