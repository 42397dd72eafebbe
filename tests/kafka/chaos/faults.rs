//! The kinds of fault, and the order in which a seed fires them.

use std::time::{Duration, Instant};

use strum::{EnumIter, IntoEnumIterator};

use super::{
    journal::{Fired, Target, now},
    plan::Plan,
    run::Run,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Gentle(GentleFault),
    Client(ClientFault),
    Instance(InstanceFault),
    Broker(BrokerFault),
    ClientLink(LinkFault),
    KafkaLink(LinkFault),
    Data(DataFault),
    /// A broadcast goes from the shared reader to one of its own, and back.
    Handover,
    Limit(LimitFault),
    /// Commits, retries and dead letters are stored, and answered with errors.
    AmbiguousErrors,
    /// A leader loses the controller and is replaced, but goes on answering the instances.
    LeaderCutOff,
    /// Every worker fails on every record, until their circuits have been open for a while.
    HandlerOutage,
    /// The streams of the workers that take over are reset.
    Takeover,
}

/// These may repeat nothing at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum LimitFault {
    ProduceQuota,
    FetchQuota,
    SlowLink,
}

/// The faults that must take effect in every run with this plan.
pub fn required(plan: Plan) -> impl Iterator<Item = Fault> {
    (LimitFault::iter().map(Fault::Limit))
        .chain([Fault::AmbiguousErrors, Fault::LeaderCutOff, Fault::Takeover])
        .chain(plan.has_breaker.then_some(Fault::HandlerOutage))
}

/// These may repeat nothing but what promise 3 allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum GentleFault {
    CloseAndRejoin,
    RollingRestart,
    NackStorm,
    ConfusingAcks,
    SeekBack,
    Resubscribe,
    OperatorSkip,
    OperatorPause,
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
pub enum InstanceFault {
    Terminated,
    Killed,
    StoppedPastTimeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum BrokerFault {
    Restarted,
    Killed,
    RefusesCommits,
    /// Two brokers are down at once, and a partition loses records that were read.
    UncleanElection,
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

/// Neighbouring seeds begin at different places, so that a few of them cover every kind.
fn fault_sequence(
    seed: u64,
    stride: u64,
    faults: impl Iterator<Item = Fault>,
) -> impl FnMut() -> Fault {
    let mut faults = Vec::from_iter(faults);
    fastrand::Rng::with_seed(seed / 10).shuffle(&mut faults);
    let first = seed.wrapping_mul(stride) % faults.len() as u64;
    let mut dealt = faults.into_iter().cycle().skip(first as usize);
    move || dealt.next().unwrap()
}

/// A fifth of the time is gentle, and the handlers' outage, each limit and a crash follow in turn. In the next
/// fifth only clients and data have faults, so that no fault of a server can explain a repeat. Then
/// all three kinds overlap.
pub async fn fire_all(run: &Run<'_>, seed: u64, duration: Duration) {
    let began = Instant::now();
    let mut gentle = fault_sequence(seed, 1, GentleFault::iter().map(Fault::Gentle));
    for round in 0.. {
        if round >= GentleFault::iter().len() && began.elapsed() > duration / 5 {
            break;
        }
        fire(run, gentle()).await;
    }
    let handovers = async {
        tokio::join!(fire(run, Fault::Handover), fire(run, Fault::Takeover));
    };
    if Plan::of(seed).has_breaker {
        if !run.recovers().await {
            return;
        }
        tokio::join!(fire(run, Fault::HandlerOutage), handovers);
    } else {
        handovers.await;
    }
    if !run.recovers().await {
        return;
    }
    for limit in LimitFault::iter() {
        fire(run, Fault::Limit(limit)).await;
    }

    // It comes before any fault that could explain a repeat after a takeover.
    fire(run, Fault::Instance(InstanceFault::Killed)).await;
    if !run.recovers().await {
        return;
    }

    use GentleFault::{CloseAndRejoin, OperatorPause, OperatorSkip, Resubscribe, SeekBack};
    let of_servers = (InstanceFault::iter().map(Fault::Instance))
        .chain(BrokerFault::iter().map(Fault::Broker))
        .chain(LinkFault::iter().map(Fault::KafkaLink))
        .chain([Fault::AmbiguousErrors]);
    let of_clients = (ClientFault::iter().map(Fault::Client))
        .chain(LinkFault::iter().map(Fault::ClientLink))
        .chain(
            [
                CloseAndRejoin,
                SeekBack,
                Resubscribe,
                OperatorSkip,
                OperatorPause,
            ]
            .map(Fault::Gentle),
        );
    let mut of_servers = fault_sequence(seed, 3, of_servers);
    let mut of_clients = fault_sequence(seed, 5, of_clients);
    let mut of_data = fault_sequence(seed, 1, DataFault::iter().map(Fault::Data));
    let began = Instant::now();
    while began.elapsed() < duration / 5 {
        tokio::join!(fire(run, of_data()), fire(run, of_clients()));
    }
    // Each comes alone, so that no other fault can explain a stall.
    for fault in [Fault::AmbiguousErrors, Fault::LeaderCutOff] {
        if !run.recovers().await {
            return;
        }
        fire(run, fault).await;
    }
    // It takes so long that its turn among the others would seldom come.
    let election = fire(run, Fault::Broker(BrokerFault::UncleanElection));
    tokio::join!(election, fire(run, of_clients()));
    let began = Instant::now();
    for round in 0.. {
        if round > 0 && began.elapsed() > duration * 3 / 5 {
            break;
        }
        // So that a stall shows, and that later faults do not hide the effects of earlier ones.
        if round % 2 == 0 && !run.recovers().await {
            return;
        }
        tokio::join!(
            fire(run, of_servers()),
            fire(run, of_data()),
            fire(run, Fault::Handover),
            async {
                fire(run, of_clients()).await;
                fire(run, of_clients()).await;
            }
        );
    }
}

async fn fire(run: &Run<'_>, fault: Fault) {
    let instance = run.pick(super::cluster::INSTANCES);
    let worker = match fault {
        Fault::Gentle(_) | Fault::Client(_) | Fault::ClientLink(_) | Fault::HandlerOutage => {
            run.busy_worker().await
        }
        _ => 0,
    };
    // What a client does by its own choice shows in its assignments, and excuses nothing more.
    let target = match fault {
        Fault::Client(
            ClientFault::StopsReading | ClientFault::WithholdsAcks | ClientFault::Vanishes,
        )
        | Fault::ClientLink(_) => Target::Client(worker),
        Fault::Instance(InstanceFault::Killed | InstanceFault::StoppedPastTimeout)
        | Fault::KafkaLink(_) => Target::Instance(run.ports[instance]),
        Fault::Broker(_) | Fault::AmbiguousErrors | Fault::LeaderCutOff => Target::Brokers,
        _ => Target::Nobody,
    };
    let from = now();
    let client = &run.workers[worker];
    let took_effect = match fault {
        Fault::Gentle(kind) => run.disturb(kind, client).await,
        Fault::Client(kind) => run.inject_client_fault(kind, client).await,
        Fault::Instance(kind) => run.inject_instance_fault(kind, instance).await,
        Fault::Broker(kind) => run.inject_broker_fault(kind).await,
        Fault::ClientLink(kind) => {
            kind.inject(std::slice::from_ref(&client.proxy), run.wait_out())
                .await
        }
        Fault::KafkaLink(kind) => {
            kind.inject(&run.cluster.links[instance], run.wait_out())
                .await
        }
        Fault::Data(kind) => run.inject_data_fault(kind).await,
        Fault::Handover => run.force_handover().await,
        Fault::Limit(kind) => run.inject_limit(kind, instance).await,
        Fault::AmbiguousErrors => run.answer_stored_writes_with_errors().await,
        Fault::HandlerOutage => run.fail_handlers(client).await,
        Fault::Takeover => run.reset_movers().await,
        Fault::LeaderCutOff => run.cut_leader_off().await,
    };
    let to = now();
    let outcome = if took_effect { "" } else { ", and missed" };
    println!(
        "  {from} {fault:?} of {target:?}, for {} ms{outcome}",
        to - from
    );
    run.journal.lock().fired.push(Fired {
        fault,
        target,
        from,
        to,
        took_effect,
    });
}
