//! The instance's memory budget, which calls, sessions and buffers all draw on.
//!
//! Invariants:
//! - Large requests and sessions' records stop an eighth short of the budget, so that small
//!   requests and new sessions still get in.
//! - Sessions' records take at most half of it. A session may hold as much as is still free of
//!   that half, so `n` sessions that never ack leave `1 / (n + 1)` of it to the next one.
//! - Every session may hold [`SESSION_MIN_BYTES`] whatever the others do, so none stops for good.
//! - Large records are bounded by [`large`] too.

mod heap;
mod large;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytesize::ByteSize;
pub use heap::configure_allocator;
use large::Room;
pub use large::{Holder, Obstruction, Place};
use parking_lot::Mutex;

use crate::model::{Problem, Reason, limits::MIB};

const SESSION_MIN_BYTES: usize = 64 * 1024;
/// A reservation above this is large.
const SMALL_BYTES: usize = 2 * MIB;
const OVERDRAFT_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<Counters>);

#[derive(Debug)]
struct Counters {
    total: usize,
    used: AtomicUsize,
    /// The most that was used since the trimmer last looked.
    peak: AtomicUsize,
    /// What sessions' records take. A large one counts here for each session that has it.
    records: AtomicUsize,
    room: Room,
    last_overdraft: Mutex<Option<Instant>>,
}

/// Bytes that count as used until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    bytes: usize,
}

/// The records that one session holds, apart from those of its [`Holder`].
pub struct RecordReservation(Reservation);

impl MemoryBudget {
    pub fn new(total: usize) -> Self {
        Self(Arc::new(Counters {
            total,
            used: 0.into(),
            peak: 0.into(),
            records: 0.into(),
            room: Room::new(total),
            last_overdraft: Mutex::default(),
        }))
    }

    pub fn total(&self) -> usize {
        self.0.total
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// Whether only small requests would get in.
    pub fn is_short(&self) -> bool {
        self.used() >= self.bulk_limit()
    }

    /// Whether a session may decode a large record now, which gives it a copy of its own. While the
    /// budget is short, sessions take slow turns at that, so that none stops for good.
    pub fn admits_copy(&self, now: Instant) -> bool {
        if !self.is_short() {
            return true;
        }
        let mut last = self.0.last_overdraft.lock();
        let is_due = last.is_none_or(|last| now >= last + OVERDRAFT_INTERVAL);
        if is_due {
            *last = Some(now);
        }
        is_due
    }

    pub fn empty_reservation(&self) -> Reservation {
        Reservation {
            budget: self.clone(),
            bytes: 0,
        }
    }

    /// Counts memory that is taken already, even past the budget.
    pub fn count(&self, bytes: usize) -> Reservation {
        let mut reservation = self.empty_reservation();
        reservation.set(bytes);
        reservation
    }

    pub fn record_reservation(&self) -> RecordReservation {
        RecordReservation(self.empty_reservation())
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Problem> {
        let mut reservation = self.empty_reservation();
        reservation.try_grow(bytes)?;
        Ok(reservation)
    }

    fn bulk_limit(&self) -> usize {
        self.0.total - self.0.total / 8
    }

    fn refusal(&self, needed: usize, limit: usize) -> Problem {
        let size = |bytes: usize| ByteSize::b(bytes as u64);
        let advice = match needed > limit {
            true => "send less in one request".to_owned(),
            false => format!("{} is in use, so try again later", size(self.used())),
        };
        Reason::MemoryBudgetFull.because(format!(
            "this needs {} of the instance's --memory-budget of {}; {advice}",
            size(needed),
            size(self.0.total)
        ))
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes more, unless the budget is short.
    pub fn try_grow(&mut self, more: usize) -> Result<(), Problem> {
        let needed = self.bytes + more;
        let limit = match needed > SMALL_BYTES {
            true => self.budget.bulk_limit(),
            false => self.budget.total(),
        };
        let grow = |used: usize| Some(used + more).filter(|&sum| sum <= limit);
        let grown = self.budget.0.used.fetch_update(Relaxed, Relaxed, grow);
        grown.map_err(|_| self.budget.refusal(needed, limit))?;
        self.bytes = needed;
        Ok(())
    }

    /// Counts memory that is taken already, even past the budget.
    pub fn set(&mut self, bytes: usize) {
        let counters = &self.budget.0;
        if bytes < self.bytes {
            counters.peak.fetch_max(self.budget.used(), Relaxed);
        }
        adjust(&counters.used, self.bytes, bytes);
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl RecordReservation {
    /// Counts what the session holds now, and returns the most that it may hold.
    pub fn update(&mut self, held: usize) -> usize {
        adjust(&self.0.budget.0.records, self.0.bytes, held);
        self.0.set(held);
        let budget = &self.0.budget;
        let share = (budget.total() / 2).saturating_sub(budget.0.records.load(Relaxed));
        let free = budget.bulk_limit().saturating_sub(budget.used());
        share.min(held + free).max(SESSION_MIN_BYTES)
    }
}

impl Drop for RecordReservation {
    fn drop(&mut self) {
        self.update(0);
    }
}

fn adjust(counter: &AtomicUsize, from: usize, to: usize) {
    if to != from {
        counter.fetch_add(to.wrapping_sub(from), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets each session grow in small steps until none may.
    fn fill(sessions: &mut [(RecordReservation, usize)]) {
        for _ in 0..2000 {
            for (reservation, held) in &mut *sessions {
                *held += (reservation.update(*held).saturating_sub(*held)).min(MIB / 8);
            }
        }
    }

    #[test]
    fn large_requests_leave_room_for_small_ones_and_all_is_given_back() {
        let budget = MemoryBudget::new(64 * MIB);
        let large = Vec::from_iter(std::iter::from_fn(|| budget.reserve(4 * MIB).ok()));
        let small = Vec::from_iter(std::iter::from_fn(|| budget.reserve(MIB).ok()));
        assert_eq!((large.len(), small.len()), (14, 8));
        let refusal = budget.reserve(1).unwrap_err();
        assert_eq!(refusal.reason, Reason::MemoryBudgetFull);
        assert!(refusal.message.ends_with("try again later"));
        drop((large, small));
        assert_eq!(budget.used(), 0);
        let refusal = budget.reserve(60 * MIB).unwrap_err();
        assert!(refusal.message.ends_with("send less in one request"));
    }

    #[test]
    fn sessions_that_never_ack_leave_the_next_one_a_share() {
        let budget = MemoryBudget::new(240 * MIB);
        let mut sessions = Vec::from_iter((0..5).map(|_| (budget.record_reservation(), 0)));
        fill(&mut sessions);
        assert!(
            sessions
                .iter()
                .all(|(_, held)| held.abs_diff(20 * MIB) < MIB)
        );
        assert!(budget.record_reservation().update(0) > 19 * MIB);
        drop(sessions);
        assert_eq!(budget.used(), 0);
        assert_eq!(budget.record_reservation().update(0), 120 * MIB);
    }

    #[test]
    fn a_session_keeps_its_minimum_when_the_budget_is_exceeded() {
        let budget = MemoryBudget::new(64 * MIB);
        let mut other = budget.empty_reservation();
        other.set(100 * MIB);
        let mut sessions = [(budget.record_reservation(), 0)];
        fill(&mut sessions);
        assert_eq!(sessions[0].1, SESSION_MIN_BYTES);
    }
}
