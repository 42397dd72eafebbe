//! The ways in which a lock ends: its record is accepted or given back, or the lock is lost.

use super::{Context, Lock, LockKey, Locks};
use crate::{
    kafka::AckType,
    model::{PartitionId, Reason},
    session::{
        api::Notice,
        state::{
            index::RecordKey,
            partition::Status,
            record::{RecordState, Transition},
        },
    },
};

impl Locks {
    /// Call it before any other change to the locks, so that none is taken for a later lock's.
    pub fn accept_settled(&mut self, context: &mut Context) {
        let settled = context.partitions.index.settled.replace(Vec::new());
        for (epoch, offset) in settled.into_iter().flatten() {
            let key =
                (context.partitions.get(epoch)).and_then(|state| Some((state.id.id()?, offset)));
            if let Some((key, lock)) = key.and_then(|key| self.held.remove_entry(&key)) {
                self.links.add_ack(lock.broker, key, AckType::Accept);
                self.survey.on_accepted(key);
            }
        }
    }

    /// Takes a record out of the window without accepting it.
    fn remove(&mut self, key: LockKey, context: &mut Context) -> Option<Lock> {
        let lock = self.held.remove(&key)?;
        self.unread_count -= usize::from(lock.is_unread);
        context
            .partitions
            .settle(context.now, (self.epochs[&key.0], key.1));
        self.accept_settled(context);
        Some(lock)
    }

    pub fn finish(&mut self, key: LockKey, kind: AckType, context: &mut Context) {
        let Some(lock) = self.remove(key, context) else {
            return;
        };
        if kind == AckType::Release {
            self.survey.on_released(key);
            if self.is_last(&lock) {
                let fault = "is given back during its last delivery, so Kafka drops it";
                self.notify(key, Reason::QueueMayDrop, fault, context);
            }
        }
        self.links.add_ack(lock.broker, key, kind);
    }

    /// The broker has given the record to another worker, or will.
    pub fn lose(&mut self, key: LockKey, cause: &str, context: &mut Context) {
        if self.remove(key, context).is_some() && self.notices.allow(context.now, Reason::LockLost)
        {
            let fault = format!(
                "is no longer locked, so it comes again, and an answer for it is ignored; others get \
                 no notice for a minute: {cause}"
            );
            self.notify(key, Reason::LockLost, &fault, context);
        }
    }

    /// Forgets the partition's locks and acks at the brokers for which `is_lost_at` holds.
    pub fn lose_partition(
        &mut self,
        id: PartitionId,
        is_lost_at: impl Fn(i32) -> bool,
        cause: &str,
        context: &mut Context,
    ) {
        let lost = self
            .of_partition(id)
            .filter(|(_, lock)| is_lost_at(lock.broker));
        for key in Vec::from_iter(lost.map(|(key, _)| key)) {
            self.lose(key, cause, context);
        }
        self.links.drop_acks(id, is_lost_at);
    }

    pub fn notify(
        &self,
        (id, offset): LockKey,
        reason: Reason,
        fault: &str,
        context: &mut Context,
    ) {
        let partition = &context.partitions[self.epochs[&id]].id.name;
        let problem = reason.because(format!("offset {offset} of {partition} {fault}"));
        (context.actions).notify(Notice::on_partition(partition, Some(offset), problem));
    }

    /// A draining partition gives back at once what no worker has begun, and the rest at its end.
    pub fn give_back_revoked(&mut self, context: &mut Context) {
        let revoked = (self.held.keys())
            .filter(|(id, _)| context.partitions[self.epochs[id]].status == Status::Revoking);
        for key in Vec::from_iter(revoked.copied()) {
            let (epoch, is_last) = (self.epochs[&key.0], self.is_last(&self.held[&key]));
            let partition = &context.partitions[epoch];
            let state = partition.pending.get(key.1).map(|pending| pending.state());
            match state {
                _ if partition.is_final => self.finish(key, AckType::Release, context),
                Some(RecordState::Forwarding(..)) => {}
                Some(_) if is_last => {
                    let failure =
                        Transition::DeadLetter("its session ended during its last delivery".into());
                    (context.partitions).transition(context.now, (epoch, key.1), failure);
                }
                Some(RecordState::InFlight(_) | RecordState::Producing(_)) => {}
                None if is_last => {}
                _ => self.finish(key, AckType::Release, context),
            }
        }
    }

    /// A nacked record's delay is over. A release lets another worker try it, but costs a delivery,
    /// and restarts need the others. So a record is released only once. Says whether it was.
    pub fn release_retry(&mut self, (epoch, offset): RecordKey, context: &mut Context) -> bool {
        let state = &context.partitions[epoch];
        let pending = &state.pending[offset];
        let is_retry =
            matches!(pending.state(), RecordState::Backoff(_)) && pending.retry.due_ms.is_some();
        let is_first = |key: &LockKey| {
            (self.held.get(key)).is_some_and(|lock| lock.deliveries == 1 && self.may_release(lock))
        };
        let key = (state.id.id().map(|id| (id, offset))).filter(|key| is_retry && is_first(key));
        if let Some(key) = key {
            self.finish(key, AckType::Release, context);
        }
        key.is_some()
    }

    /// Other workers succeed while this one's circuit is open, so the outage may be its own. It gives
    /// back the records that it has failed, as far as `may_go` allows.
    pub(super) fn give_back_excused(
        &mut self,
        id: PartitionId,
        may_go: impl Fn(&Lock) -> bool,
        context: &mut Context,
    ) {
        let is_excused = |(id, offset): LockKey| {
            let pending = context.partitions[self.epochs[&id]].pending.get(offset);
            pending.is_some_and(|it| it.excused_failures > 0 && it.state() == RecordState::Due)
        };
        let excused = (self.of_partition(id))
            .filter(|&(key, lock)| self.may_release(lock) && may_go(lock) && is_excused(key));
        for key in Vec::from_iter(excused.map(|(key, _)| key)) {
            self.finish(key, AckType::Release, context);
        }
    }

    /// A paused session gives back the records that other workers could begin.
    pub fn give_back_unsent(&mut self, context: &mut Context) {
        let is_due = |(id, offset): LockKey| {
            let pending = context.partitions[self.epochs[&id]].pending.get(offset);
            pending.is_some_and(|pending| pending.state() == RecordState::Due)
        };
        let unsent =
            (self.held.iter()).filter(|(key, lock)| self.may_release(lock) && is_due(**key));
        for key in Vec::from_iter(unsent.map(|(&key, _)| key)) {
            self.finish(key, AckType::Release, context);
        }
    }
}
