//! Faults of clients, instances, brokers and links. Each says whether it took effect.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use serde_json::json;
use tokio::time::sleep;

use super::{
    client::{ACK_TIMEOUT_MS, Behavior, Client, Exit},
    cluster::INSTANCES,
    faults::{BrokerFault, ClientFault, GentleFault, InstanceFault, LinkFault},
    journal::Kind,
    run::Run,
};
use crate::support::{LinkState, Proxy, comes_true};

/// Longer than a group waits for a silent member.
pub const PAST_SESSION_TIMEOUT: Duration = Duration::from_secs(12);
const KILLED: i32 = 9;

impl Run<'_> {
    /// Mostly short, and now and then past the timeouts.
    pub async fn wait_out(&self) {
        let most = if self.pick(4) == 0 { 12_000 } else { 2500 };
        sleep(Duration::from_millis(
            (most / 2 + self.pick(most / 2)) as u64,
        ))
        .await;
    }

    /// One that has partitions, once any has.
    pub async fn busy_worker(&self) -> usize {
        let is_busy = |&index: &usize| {
            let state = self.workers[index].state();
            state.is_ready && state.owns > 1
        };
        let count = self.workers.len();
        comes_true(async || (0..count).any(|index| is_busy(&index))).await;
        let first = self.pick(count);
        (first..count)
            .chain(0..first)
            .find(is_busy)
            .unwrap_or(first)
    }

    pub async fn leave(&self, victim: &Client, exit: Exit) -> bool {
        victim.state().exit = Some(exit);
        let has_left = comes_true(async || victim.state().exit.is_none()).await;
        has_left && comes_true(async || victim.state().is_ready).await
    }

    async fn misbehave_for(
        &self,
        victim: &Client,
        behavior: Behavior,
        meanwhile: impl Future<Output = ()>,
    ) -> bool {
        let before = victim.state().misdeeds;
        victim.state().behavior = behavior;
        meanwhile.await;
        let mut state = victim.state();
        state.behavior = Behavior::Willing;
        state.misdeeds > before
    }

    pub async fn disturb(&self, fault: GentleFault, victim: &Client) -> bool {
        let a_while = sleep(Duration::from_secs(1));
        match fault {
            GentleFault::CloseAndRejoin => self.leave(victim, Exit::Close).await,
            GentleFault::NackStorm => self.misbehave_for(victim, Behavior::Nacking, a_while).await,
            GentleFault::ConfusingAcks => {
                self.misbehave_for(victim, Behavior::Confusing, a_while)
                    .await
            }
            GentleFault::SeekBack => self.misbehave_for(victim, Behavior::Seeking, a_while).await,
            GentleFault::Resubscribe => {
                self.misbehave_for(victim, Behavior::Narrowed, a_while)
                    .await
            }
            GentleFault::OperatorSkip => self.skip_stuck_record().await,
            GentleFault::OperatorPause => self.pause_group(victim).await,
            GentleFault::RollingRestart => {
                for instance in 0..INSTANCES {
                    self.inject_instance_fault(InstanceFault::Terminated, instance)
                        .await;
                }
                true
            }
        }
    }

    /// A pause takes a broadcast out of the buffer, while its neighbour keeps the shared reader
    /// going.
    pub async fn force_handover(&self) -> bool {
        let instance = self.pick(INSTANCES);
        let broadcast_client = &self.broadcast_clients[instance + INSTANCES * self.pick(2)];
        broadcast_client.state().pauses = Some(self.topics.steady.clone());
        sleep(Duration::from_millis(1500)).await;
        let returns = async || self.instances[instance].lock().await.handovers().await.1;
        let before = returns().await;
        broadcast_client.state().pauses = None;
        // An instance that restarts meanwhile counts from zero again.
        let has_returned = comes_true(async || returns().await > before);
        tokio::time::timeout(Duration::from_secs(5), has_returned)
            .await
            .is_ok()
    }

    pub async fn inject_client_fault(&self, fault: ClientFault, victim: &Client) -> bool {
        match fault {
            ClientFault::Cancels => self.leave(victim, Exit::Cancel).await,
            ClientFault::HalfCloses => self.leave(victim, Exit::HalfClose).await,
            ClientFault::WithholdsAcks => {
                self.misbehave_for(victim, Behavior::Withholding, self.wait_out())
                    .await
            }
            ClientFault::StopsReading => {
                let others_go_on = async {
                    self.wait_out().await;
                    for broadcast_client in &self.broadcast_clients {
                        let before = broadcast_client.state().received;
                        let flows =
                            comes_true(async || broadcast_client.state().received > before).await;
                        self.journal.lock().stalls_of_others += usize::from(!flows);
                    }
                };
                self.misbehave_for(victim, Behavior::Deaf, others_go_on)
                    .await
            }
            ClientFault::Vanishes => {
                let proxy = &victim.proxy;
                let before = proxy.affected_count();
                proxy.freeze();
                sleep(Duration::from_millis(ACK_TIMEOUT_MS + 1000)).await;
                proxy.reset();
                proxy.set(LinkState::default());
                proxy.affected_count() > before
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

    pub async fn inject_instance_fault(&self, fault: InstanceFault, instance: usize) -> bool {
        let mut server = self.instances[instance].lock().await;
        if !self.examine(&mut server.process) {
            return false;
        }
        if fault == InstanceFault::StoppedPastTimeout {
            server.process.signal("STOP");
            sleep(PAST_SESSION_TIMEOUT).await;
            server.process.signal("CONT");
            return true;
        }
        let is_killed = fault == InstanceFault::Killed;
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

    pub async fn inject_broker_fault(&self, fault: BrokerFault) -> bool {
        let kafka = &self.cluster.kafka;
        if fault == BrokerFault::UncleanElection {
            // The log ends before the clients' position, or after it.
            return self.unclean.elect([20, 80][self.pick(2)]).await;
        } else if fault == BrokerFault::RefusesCommits {
            let limit = |bytes: u32| {
                let settings = json!({"max.message.bytes": bytes});
                kafka.ask(
                    json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}),
                )
            };
            limit(70).await;
            let is_refused =
                comes_true(async || self.workers.iter().any(|worker| !worker.state().is_ready))
                    .await;
            limit(1 << 20).await;
            return is_refused;
        }
        let signal = if fault == BrokerFault::Killed {
            "KILL"
        } else {
            "TERM"
        };
        (self.cluster)
            .restart_broker(self.pick(self.cluster.nodes.len()), signal)
            .await;
        true
    }
}

impl LinkFault {
    pub async fn inject(self, proxies: &[Proxy], meanwhile: impl Future<Output = ()>) -> bool {
        let link_state = LinkState {
            delay: Duration::from_millis(if self == Self::Delay { 150 } else { 0 }),
            holds_requests: self == Self::RequestsHeld,
            holds_replies: matches!(self, Self::RepliesHeld | Self::RepliesLost),
            ..LinkState::default()
        };
        let meanwhile = async {
            if self != Self::Reset {
                meanwhile.await;
            }
            if matches!(self, Self::Reset | Self::RepliesLost) {
                proxies.iter().for_each(Proxy::reset);
            }
        };
        with_link_state(proxies, link_state, meanwhile).await
    }
}

/// Returns whether any connection was affected.
pub async fn with_link_state(
    proxies: &[Proxy],
    link_state: LinkState,
    meanwhile: impl Future<Output = ()>,
) -> bool {
    let affected_count = || proxies.iter().map(Proxy::affected_count).sum::<usize>();
    let before = affected_count();
    proxies.iter().for_each(|proxy| proxy.set(link_state));
    meanwhile.await;
    proxies
        .iter()
        .for_each(|proxy| proxy.set(LinkState::default()));
    affected_count() > before
}
