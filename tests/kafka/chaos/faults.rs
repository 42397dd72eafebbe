//! The kinds of fault, and the order in which a seed fires them.

use std::time::{Duration, Instant};

use strum::{EnumIter, IntoEnumIterator};

use super::{
    journal::{Fired, now},
    run::Run,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Gentle(GentleFault),
    Client(ClientFault),
    Replica(ReplicaFault),
    Broker(BrokerFault),
    ClientLink(LinkFault),
    KafkaLink(LinkFault),
    Data(DataFault),
    /// A listener goes from the shared reader to one of its own, and back.
    Handover,
}

/// These may repeat nothing but what promise 3 allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum GentleFault {
    CloseAndRejoin,
    RollingRestart,
    NackStorm,
    ConfusingAcks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum ClientFault {
    Cancels,
    HalfCloses,
    StopsReading,
    WithholdsAcks,
    Vanishes,
    KilledByRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum ReplicaFault {
    Terminated,
    Killed,
    StoppedPastTimeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum BrokerFault {
    /// Its leaders and coordinators move away, and then back.
    Restarted,
    Killed,
    RefusesCommits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum LinkFault {
    Delay,
    Reset,
    RequestsHeld,
    RepliesHeld,
    /// A commit is applied, and its sender never hears so.
    RepliesLost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum DataFault {
    Retention,
    AddedPartition,
    RecreatedTopic,
    AbortedTransaction,
    Compaction,
    OversizeRecord,
}

impl Fault {
    pub fn holds_up_acks(self) -> bool {
        use ClientFault::*;
        matches!(
            self,
            Self::Client(StopsReading | WithholdsAcks | Vanishes)
                | Self::ClientLink(_)
                | Self::Replica(ReplicaFault::StoppedPastTimeout)
        )
    }
}

/// Neighbouring seeds begin at different places, so that a few of them cover every kind.
fn deck(seed: u64, stride: u64, faults: impl Iterator<Item = Fault>) -> impl FnMut() -> Fault {
    let mut faults = Vec::from_iter(faults);
    fastrand::Rng::with_seed(seed / 10).shuffle(&mut faults);
    let first = seed.wrapping_mul(stride) % faults.len() as u64;
    let mut dealt = faults.into_iter().cycle().skip(first as usize);
    move || dealt.next().unwrap()
}

/// A quarter of the time is gentle. Then faults of the servers and of the clients overlap.
pub async fn fire_all(run: &Run<'_>, seed: u64, duration: Duration) {
    let began = Instant::now();
    let mut gentle = deck(seed, 1, GentleFault::iter().map(Fault::Gentle));
    for round in 0.. {
        if round >= GentleFault::iter().len() && began.elapsed() > duration / 4 {
            break;
        }
        fire(run, gentle()).await;
    }
    fire(run, Fault::Handover).await;
    if !run.settles().await {
        return;
    }
    run.journal.lock().gentle_until = now();

    let of_servers = (ReplicaFault::iter().map(Fault::Replica))
        .chain(BrokerFault::iter().map(Fault::Broker))
        .chain(LinkFault::iter().map(Fault::KafkaLink));
    let of_clients = (ClientFault::iter().map(Fault::Client))
        .chain(LinkFault::iter().map(Fault::ClientLink))
        .chain([Fault::Gentle(GentleFault::CloseAndRejoin)]);
    let (mut of_servers, mut of_clients) = (deck(seed, 3, of_servers), deck(seed, 5, of_clients));
    let mut of_data = deck(seed, 1, DataFault::iter().map(Fault::Data));
    let began = Instant::now();
    for round in 0.. {
        if round > 0 && began.elapsed() > duration * 3 / 4 {
            break;
        }
        if round % 2 == 0 && run.settles().await {
            fire(run, of_data()).await;
        }
        tokio::join!(fire(run, of_servers()), fire(run, Fault::Handover), async {
            fire(run, of_clients()).await;
            fire(run, of_clients()).await;
        });
    }
}

/// A fault counts only if it is seen to have struck.
async fn fire(run: &Run<'_>, fault: Fault) {
    let from = now();
    let has_struck = match fault {
        Fault::Gentle(it) => run.disturb(it).await,
        Fault::Client(it) => run.strike_client(it).await,
        Fault::Replica(it) => run.strike_replica(it, run.pick(super::rig::REPLICAS)).await,
        Fault::Broker(it) => run.strike_broker(it).await,
        Fault::ClientLink(it) => run.strike_client_link(it).await,
        Fault::KafkaLink(it) => run.strike_kafka_link(it).await,
        Fault::Data(it) => run.strike_data(it).await,
        Fault::Handover => run.force_handover().await,
    };
    let to = now();
    let outcome = if has_struck { "" } else { ", and missed" };
    println!("  {from} {fault:?}, for {} ms{outcome}", to - from);
    if has_struck {
        run.journal.lock().fired.push(Fired { fault, from, to });
    }
}
