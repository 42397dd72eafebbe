//! The faults of this run, which strike one at a time.

use std::time::Duration;

use strum::EnumIter;
use tokio::time::sleep;

use super::workers::Worker;
use crate::{
    chaos::{
        cluster::{INSTANCES, TestCluster},
        faults::LinkFault,
        injection::PAST_SESSION_TIMEOUT,
    },
    support::*,
};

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
}

impl Fault {
    pub fn can_lose_a_lock(self) -> bool {
        use Fault::*;
        !matches!(
            self,
            ClientsRejoin | ClientsCutOff | InstanceTerminated | EndTxnRepliesLost
        )
    }

    /// Returns whether it took effect.
    pub async fn inject(
        self,
        cluster: &TestCluster,
        instances: &mut [Server; INSTANCES],
        workers: &[Worker],
        random: &mut fastrand::Rng,
    ) -> bool {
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
                let all = || cluster.links.iter().flatten();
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
        }
        true
    }
}
