//! A third group, whose two workers take over from session to session, and the checks on it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use itertools::Itertools;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    faults::{DataFault, Fault, InstanceFault},
    journal::{Fired, Journal, Log, Millis, SharedJournal, Target, name, now},
    run::Run,
};
use crate::support::*;

/// For the group to expel a member that a fault has cut off, and to rebalance.
const RECOVERY_MS: Millis = 15_000;

#[derive(Clone, Debug, Default)]
pub struct Moves {
    /// The group reads one topic.
    pub topic: Arc<str>,
    /// By partition and offset, in the order of time.
    pub deliveries: BTreeMap<(i32, i64), Vec<Handling>>,
    pub takeovers: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Handling {
    pub at: Millis,
    pub acked: Option<Millis>,
}

pub struct Mover {
    proxy: Proxy,
    handled: Arc<AtomicUsize>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Mover {
    pub fn start(proxy: Proxy, open: v1::Open, journal: SharedJournal) -> Self {
        let open = (open.taking_over(v1::Takeover::default())).with(|open| open.one_per_key = true);
        let (stop, handled) = (CancellationToken::new(), Arc::<AtomicUsize>::default());
        let (stopped, count, connect) = (stop.clone(), handled.clone(), proxy.connector());
        let task = tokio::spawn(async move {
            let answer = |batch: &v1::Batch, record: &v1::ConsumedRecord| {
                let place = (batch.partition(), record.offset());
                let journal = &mut journal.lock();
                let all = journal.moves.deliveries.entry(place).or_default();
                all.push(Handling {
                    at: now(),
                    acked: None,
                });
                (plain_ack(vec![record.id]), (place, all.len() - 1))
            };
            let on_sent = |(place, index): (_, usize)| {
                count.fetch_add(1, Relaxed);
                journal.lock().moves.deliveries.get_mut(&place).unwrap()[index].acked = Some(now());
            };
            let mut shuffler = Shuffler::default();
            while !stopped.is_cancelled() {
                let session = shuffler.run(
                    connect(),
                    open.clone(),
                    stopped.cancelled(),
                    answer,
                    on_sent,
                );
                session.await.ok();
                journal.lock().moves.takeovers += std::mem::take(&mut shuffler.takeovers);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        Self {
            proxy,
            handled,
            stop,
            task: AbortOnDropHandle::new(task),
        }
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn is_gone(&self) -> bool {
        self.task.is_finished()
    }

    /// Returns whether it goes on to ack more than a window of records.
    pub async fn works(&self) -> bool {
        let before = self.handled.load(Relaxed);
        comes_true(async || self.handled.load(Relaxed) > before + 1000).await
    }
}

impl Run<'_> {
    pub async fn reset_movers(&self) -> bool {
        let before = self.journal.lock().moves.takeovers;
        for mover in self.movers.iter().chain(&self.movers) {
            mover.proxy.reset();
            mover.works().await;
        }
        self.journal.lock().moves.takeovers > before
    }
}

/// Whether it may cost a worker its place, or make the group rebalance. A restart or a crash of an
/// instance may not.
fn disturbs_the_group(fired: &Fired) -> bool {
    match fired.fault {
        Fault::Instance(kind) => kind == InstanceFault::StoppedPastTimeout,
        Fault::KafkaLink(_) | Fault::Data(DataFault::AddedPartition) => true,
        _ => fired.target == Target::Brokers,
    }
}

impl Moves {
    /// Each repeat, with the time of the delivery before it and its own.
    pub fn repeats(&self) -> impl Iterator<Item = ((i32, i64), Millis, Millis)> {
        self.deliveries.iter().flat_map(|(&place, all)| {
            (all.iter().tuple_windows()).map(move |(first, again)| (place, first.at, again.at))
        })
    }

    /// The first record of each partition that has yet to be acked.
    pub fn missing<'a>(&self, journal: &'a Journal) -> Vec<(&'a Log, i64)> {
        let logs = (journal.written.iter()).filter(|(log, _)| log.topic == self.topic);
        let first = logs.filter_map(|(log, records)| {
            let mut owed = records.iter().filter(|(_, it)| it.kind.stays_readable());
            let (&offset, _) = owed.find(|(offset, _)| self.acked_at(log, **offset).is_none())?;
            Some((log, offset))
        });
        first.collect()
    }

    fn acked_at(&self, log: &Log, offset: i64) -> Option<Millis> {
        let all = self.deliveries.get(&(log.partition, offset))?;
        all.iter().filter_map(|handling| handling.acked).min()
    }
}

/// No record is lost, none passes an earlier one of its key, and a takeover alone repeats none.
pub fn broken_takeovers(journal: &Journal) -> Vec<String> {
    let moves = &journal.moves;
    let missing = moves.missing(journal).into_iter();
    let mut breaches =
        Vec::from_iter(missing.map(|(log, at)| format!("{} is lost", name(log, at))));
    let mut latest = BTreeMap::new();
    for (log, offset, record) in journal.records().filter(|it| it.0.topic == moves.topic) {
        let (Some(key), Some(all)) = (&record.key, moves.deliveries.get(&(log.partition, offset)))
        else {
            continue;
        };
        let before = latest.insert((log, key), moves.acked_at(log, offset));
        if before.flatten().is_some_and(|acked| all[0].at < acked) {
            breaches.push(format!("{} passed another of {key}", name(log, offset)));
        }
    }
    for (place, first, again) in moves.repeats() {
        let mut faults = journal.fired.iter().filter(|it| disturbs_the_group(it));
        if !faults.any(|fired| fired.from <= again && first <= fired.to + RECOVERY_MS) {
            breaches.push(format!("{place:?} came at {first}, and again at {again}"));
        }
    }
    breaches
}
