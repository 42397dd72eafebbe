//! Faults of clients, replicas, brokers and links. Each says whether it struck.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use serde_json::json;
use tokio::time::sleep;

use super::{
    client::{ACK_TIMEOUT_MS, Client, Exit, Mood},
    faults::{BrokerFault, ClientFault, GentleFault, LinkFault, ReplicaFault},
    journal::Kind,
    rig::REPLICAS,
    run::Run,
};
use crate::support::{Proxy, Weather, comes_true};

/// Longer than a group waits for a silent member.
const PAST_SESSION_TIMEOUT: Duration = Duration::from_secs(12);
const KILLED: i32 = 9;

impl Run<'_> {
    /// Mostly short, and now and then past the timeouts.
    async fn endure(&self) {
        let most = if self.pick(4) == 0 { 12_000 } else { 2500 };
        sleep(Duration::from_millis(
            (most / 2 + self.pick(most / 2)) as u64,
        ))
        .await;
    }

    /// One that has partitions, once any has.
    pub async fn busy_worker(&self) -> usize {
        let is_busy = |&index: &usize| {
            let desk = self.workers[index].desk();
            desk.is_ready && desk.owns > 1
        };
        let count = self.workers.len();
        comes_true(async || (0..count).any(|index| is_busy(&index))).await;
        let first = self.pick(count);
        (first..count)
            .chain(0..first)
            .find(is_busy)
            .unwrap_or(first)
    }

    async fn leave(&self, victim: &Client, exit: Exit) -> bool {
        victim.desk().exit = Some(exit);
        let has_left = comes_true(async || victim.desk().exit.is_none()).await;
        has_left && comes_true(async || victim.desk().is_ready).await
    }

    async fn sulk(&self, victim: &Client, mood: Mood, meanwhile: impl Future<Output = ()>) -> bool {
        let before = victim.desk().misdeeds;
        victim.desk().mood = mood;
        meanwhile.await;
        let mut desk = victim.desk();
        desk.mood = Mood::Willing;
        desk.misdeeds > before
    }

    pub async fn disturb(&self, fault: GentleFault, victim: &Client) -> bool {
        let a_while = sleep(Duration::from_secs(1));
        match fault {
            GentleFault::CloseAndRejoin => self.leave(victim, Exit::Close).await,
            GentleFault::NackStorm => self.sulk(victim, Mood::Nacking, a_while).await,
            GentleFault::ConfusingAcks => self.sulk(victim, Mood::Confusing, a_while).await,
            GentleFault::SeekBack => self.sulk(victim, Mood::Seeking, a_while).await,
            GentleFault::Resubscribe => self.sulk(victim, Mood::Narrowed, a_while).await,
            GentleFault::RollingRestart => {
                for replica in 0..REPLICAS {
                    self.strike_replica(ReplicaFault::Terminated, replica).await;
                }
                true
            }
        }
    }

    /// A pause takes a listener out of the buffer, while its neighbour keeps the shared reader going.
    pub async fn force_handover(&self) -> bool {
        let replica = self.pick(REPLICAS);
        let listener = &self.listeners[replica + REPLICAS * self.pick(2)];
        listener.desk().pauses = Some(self.topics.steady.clone());
        sleep(Duration::from_millis(1500)).await;
        let returns = async || self.replicas[replica].lock().await.handovers().await.1;
        let before = returns().await;
        listener.desk().pauses = None;
        // A replica that restarts meanwhile counts from zero again.
        let has_returned = comes_true(async || returns().await > before);
        tokio::time::timeout(Duration::from_secs(5), has_returned)
            .await
            .is_ok()
    }

    pub async fn strike_client(&self, fault: ClientFault, victim: &Client) -> bool {
        match fault {
            ClientFault::Cancels => self.leave(victim, Exit::Cancel).await,
            ClientFault::HalfCloses => self.leave(victim, Exit::HalfClose).await,
            ClientFault::WithholdsAcks => self.sulk(victim, Mood::Withholding, self.endure()).await,
            ClientFault::StopsReading => {
                let others_go_on = async {
                    self.endure().await;
                    for listener in &self.listeners {
                        let before = listener.desk().received;
                        let flows = comes_true(async || listener.desk().received > before).await;
                        self.journal.lock().stalls_of_others += usize::from(!flows);
                    }
                };
                self.sulk(victim, Mood::Deaf, others_go_on).await
            }
            ClientFault::Vanishes => {
                let proxy = &victim.proxy;
                let before = proxy.hindered();
                proxy.freeze();
                sleep(Duration::from_millis(ACK_TIMEOUT_MS + 1000)).await;
                proxy.reset();
                proxy.set(Weather::default());
                proxy.hindered() > before
            }
            ClientFault::KilledByRecord => {
                let killer = vec![(0, Kind::Killer, None)];
                self.traffic
                    .write(&self.topics.steady, killer, json!({}))
                    .await;
                true
            }
        }
    }

    pub async fn strike_replica(&self, fault: ReplicaFault, replica: usize) -> bool {
        let mut server = self.replicas[replica].lock().await;
        if !self.examine(&mut server.process) {
            return false;
        }
        if fault == ReplicaFault::StoppedPastTimeout {
            server.process.signal("STOP");
            sleep(PAST_SESSION_TIMEOUT).await;
            server.process.signal("CONT");
            return true;
        }
        let is_killed = fault == ReplicaFault::Killed;
        let mut ended = server
            .restart(if is_killed { "KILL" } else { "TERM" }, async {})
            .await;
        let status = ended.exit().await;
        if !status.success() && status.signal() != Some(KILLED) {
            self.journal
                .lock()
                .crashes
                .push(format!("{status}: {}", ended.stderr()));
        }
        self.keep_log(&ended);
        server.ready().await;
        true
    }

    pub async fn strike_broker(&self, fault: BrokerFault) -> bool {
        let kafka = &self.rig.kafka;
        if fault == BrokerFault::RefusesCommits {
            let limit = |bytes: u32| {
                let settings = json!({"max.message.bytes": bytes});
                kafka.ask(
                    json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}),
                )
            };
            limit(70).await;
            let is_refused =
                comes_true(async || self.workers.iter().any(|it| !it.desk().is_ready)).await;
            limit(1 << 20).await;
            return is_refused;
        }
        let mut node = self.rig.nodes[self.pick(self.rig.nodes.len())].lock().await;
        node.stop(if fault == BrokerFault::Killed {
            "KILL"
        } else {
            "TERM"
        })
        .await;
        node.start().await;
        kafka.ask(json!({"op": "elect"})).await;
        true
    }

    pub async fn strike_link(&self, fault: LinkFault, proxies: &[Proxy]) -> bool {
        let hindered = || proxies.iter().map(Proxy::hindered).sum::<usize>();
        let before = hindered();
        let weather = Weather {
            delay: Duration::from_millis(if fault == LinkFault::Delay { 150 } else { 0 }),
            holds_requests: fault == LinkFault::RequestsHeld,
            holds_replies: matches!(fault, LinkFault::RepliesHeld | LinkFault::RepliesLost),
        };
        if fault != LinkFault::Reset {
            proxies.iter().for_each(|it| it.set(weather));
            self.endure().await;
        }
        if matches!(fault, LinkFault::Reset | LinkFault::RepliesLost) {
            proxies.iter().for_each(Proxy::reset);
        }
        proxies.iter().for_each(|it| it.set(Weather::default()));
        hindered() > before
    }
}
