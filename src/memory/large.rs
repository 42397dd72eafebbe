//! Room for large records. A session may pass its share of the budget by one record, so without
//! this room there would be no bound on what many sessions take.
//!
//! Invariants:
//! - A record has a [`Place`] before it is read into memory, and counts once, however many sessions
//!   share it.
//! - Places are given in the order in which they were asked for. Only a record of an ordinary size
//!   may go ahead, in a spare room, so that a few huge ones do not stop every other topic.
//! - Each session knows what it holds, so one that keeps others waiting can be found.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

use super::{MemoryBudget, Reservation, adjust};
use crate::model::limits::MIB;

/// The semaphore counts in these.
const UNIT_BYTES: usize = 1024;
/// A little over the limit that a topic has by default.
const ORDINARY_BYTES: usize = MIB + MIB / 8;

#[derive(Debug)]
pub(super) struct Room {
    units: Arc<Semaphore>,
    total_units: usize,
    spare_units: Arc<Semaphore>,
    /// Since when each waits, and for how many bytes. The oldest is first.
    waiting: watch::Sender<BTreeMap<u64, (Instant, usize)>>,
    last_key: AtomicU64,
}

/// One large record's memory, until it is dropped.
pub struct Place {
    _permit: Option<OwnedSemaphorePermit>,
    _reservation: Reservation,
}

struct Waiting<'a>(&'a Room, u64);

/// The large records that one session holds, from its readers to its stream.
pub struct Holder {
    budget: MemoryBudget,
    bytes: AtomicUsize,
    /// When each lease began. The oldest is first.
    leases: Mutex<BTreeMap<u64, Instant>>,
    leased: Notify,
}

/// One record of a [`Holder`]'s, until it is dropped.
pub struct Lease {
    holder: Arc<Holder>,
    key: u64,
    bytes: usize,
}

/// How a holder is in the way of the record that has waited longest.
pub struct Obstruction {
    /// For how long that record has waited while the holder's oldest one was held.
    pub duration: Duration,
    /// What the holder has, over what that record needs. It is 1 at most.
    pub share: f64,
}

impl Room {
    /// The shared buffers keep up to a quarter of the budget here, and a record may need half.
    pub fn new(budget_bytes: usize) -> Self {
        let total_units = (budget_bytes / 4 * 3 / UNIT_BYTES).min(u32::MAX as usize);
        Self {
            units: Arc::new(Semaphore::new(total_units)),
            total_units,
            spare_units: Arc::new(Semaphore::new(budget_bytes / 16 / UNIT_BYTES)),
            waiting: watch::Sender::default(),
            last_key: 0.into(),
        }
    }

    fn units(&self, bytes: usize) -> u32 {
        (bytes / UNIT_BYTES).min(self.total_units) as u32
    }

    /// Unset for a record that may not use the spare room.
    fn spare(&self, bytes: usize) -> Option<Arc<Semaphore>> {
        // A semaphore serves in order, so a request that can never fit would hold up the others.
        let most = ORDINARY_BYTES.min(self.total_units * UNIT_BYTES / 16);
        (bytes <= most).then(|| self.spare_units.clone())
    }

    fn next_key(&self) -> u64 {
        self.last_key.fetch_add(1, Relaxed)
    }
}

impl MemoryBudget {
    /// Unset if there is no room, or another record waits for some.
    pub fn try_place(&self, bytes: usize) -> Option<Place> {
        let room = &self.0.room;
        let take = |units: Arc<Semaphore>| units.try_acquire_many_owned(room.units(bytes)).ok();
        let permit = take(room.units.clone()).or_else(|| take(room.spare(bytes)?))?;
        Some(self.place_with(Some(permit), bytes))
    }

    /// Waits for room.
    pub async fn place(&self, bytes: usize) -> Place {
        let room = &self.0.room;
        let waiting = Waiting(room, room.next_key());
        (room.waiting).send_modify(|all| _ = all.insert(waiting.1, (Instant::now(), bytes)));
        let take = |units: Arc<Semaphore>| units.acquire_many_owned(room.units(bytes));
        let permit = tokio::select! {
            biased;
            permit = take(room.units.clone()) => permit,
            Some(permit) = OptionFuture::from(room.spare(bytes).map(take)) => permit,
        };
        self.place_with(permit.ok(), bytes)
    }

    /// For the few readers that serve no session. Nothing could make them give room back.
    pub fn place_outside_room(&self, bytes: usize) -> Place {
        self.place_with(None, bytes)
    }

    fn place_with(&self, permit: Option<OwnedSemaphorePermit>, bytes: usize) -> Place {
        Place {
            _permit: permit,
            _reservation: self.count(bytes),
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_modify(|all| _ = all.remove(&self.1));
    }
}

impl Holder {
    pub fn new(budget: &MemoryBudget) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            bytes: 0.into(),
            leases: Mutex::default(),
            leased: Notify::new(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// The record counts against the session's share. Its [`Place`] has counted it as used.
    pub fn lease(self: &Arc<Self>, bytes: usize) -> Lease {
        let key = self.budget.0.room.next_key();
        self.leases.lock().insert(key, Instant::now());
        adjust(&self.bytes, 0, bytes);
        adjust(&self.budget.0.records, 0, bytes);
        self.leased.notify_one();
        Lease {
            holder: self.clone(),
            key,
            bytes,
        }
    }

    /// Waits until it holds a large record while another waits for room.
    pub async fn obstruction(&self) -> Obstruction {
        let mut waiting = self.budget.0.room.waiting.subscribe();
        loop {
            let held_since = self.leases.lock().values().next().copied();
            let first = waiting.borrow_and_update().values().next().copied();
            match (held_since, first) {
                (None, _) => self.leased.notified().await,
                (_, None) => _ = waiting.changed().await,
                (Some(held_since), Some((waits_since, wanted))) => {
                    return Obstruction {
                        duration: held_since.max(waits_since).elapsed(),
                        share: (self.bytes() as f64 / wanted as f64).min(1.0),
                    };
                }
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let holder = &self.holder;
        holder.leases.lock().remove(&self.key);
        adjust(&holder.bytes, self.bytes, 0);
        adjust(&holder.budget.0.records, self.bytes, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_ordinary_records_pass_a_huge_one_that_waits_and_its_holders_are_found() {
        let budget = MemoryBudget::new(128 * MIB);
        let first = budget.try_place(60 * MIB).unwrap();
        let holders = [(); 3].map(|()| Holder::new(&budget));
        let leases = [holders[0].lease(60 * MIB), holders[1].lease(10 * MIB)];
        let shares =
            || (holders.each_ref()).map(|holder| Some(holder.obstruction().now_or_never()?.share));
        assert_eq!((budget.used(), shares()), (60 * MIB, [None; 3]));

        let mut second = pin!(budget.place(40 * MIB));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(budget.try_place(2 * MIB).is_none());
        let mut ordinary = Vec::from_iter(std::iter::from_fn(|| budget.try_place(MIB)));
        assert_eq!(ordinary.len(), 8);
        let mut next = pin!(budget.place(MIB));
        assert!(next.as_mut().now_or_never().is_none());
        ordinary.clear();
        assert!(next.now_or_never().is_some());
        assert_eq!(shares(), [Some(1.0), Some(0.25), None]);

        drop(first);
        let second = second.now_or_never().unwrap();
        assert_eq!((budget.used(), shares()), (40 * MIB, [None; 3]));
        drop((second, leases));
        assert_eq!(budget.record_reservation().update(0), 64 * MIB);
    }
}
