//! Paces an instance's new connections, of which hosted brokers take only so many a second.

use std::{num::NonZeroU32, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

/// After an idle time, the connections of this long may open at once.
const BURST: Duration = Duration::from_millis(500);

/// A waiter that gives up takes nothing from the rate.
pub struct Pacer {
    interval: Duration,
    /// When the connections so far are paid for.
    paid_at: parking_lot::Mutex<Instant>,
    turn: Mutex<()>,
    /// Sessions queue here first, so that a thousand of them delay a request by one turn.
    sessions: Mutex<()>,
}

impl Pacer {
    pub fn new(per_second: Option<NonZeroU32>) -> Self {
        Self {
            interval: per_second.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.get()),
            paid_at: Instant::now().into(),
            turn: Mutex::default(),
            sessions: Mutex::default(),
        }
    }

    pub async fn acquire(&self) {
        let _turn = self.turn.lock().await;
        let due = self.paid_at.lock().checked_sub(BURST);
        if let Some(due) = due.filter(|&due| due > Instant::now()) {
            sleep_until(due).await;
        }
        let mut paid_at = self.paid_at.lock();
        *paid_at = (*paid_at).max(Instant::now()) + self.interval;
    }

    pub async fn acquire_for_session(&self) {
        let _place = self.sessions.lock().await;
        self.acquire().await;
    }

    /// For an attempt that no broker has seen.
    pub fn refund(&self) {
        *self.paid_at.lock() -= self.interval;
    }
}
