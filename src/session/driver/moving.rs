//! Lets a client move to another instance, and keeps its place while it has no stream.
//!
//! Invariant: a member whose stream broke holds its partitions for longer than the client's lease.

use std::time::{Duration, Instant};

use tokio::time::sleep_until;

use super::Driver;
use crate::session::{api::Event, context::shutting_down, group::Exit};

/// Short handlers finish in this time, and what they did is committed before the client moves.
const MOVE_DELAY: Duration = Duration::from_millis(250);
/// Move waits this much longer at most for outputs, whose records the next session would repeat.
const OUTPUTS_TIMEOUT: Duration = Duration::from_secs(2);
const OUTPUTS_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A client that has not left this long after Move has nowhere to go.
const MOVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The client counts its lease from an event that may have waited in a buffer.
const LEASE_MARGIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Moving {
    /// Set for a session that can be taken over.
    lease: Option<Duration>,
    /// Its client has sent Close, and so stays until the end.
    pub is_closed: bool,
    /// When to send Move.
    pub due: Option<Instant>,
    outputs_deadline: Option<Instant>,
    sent_at: Option<Instant>,
}

impl Moving {
    pub fn new(lease: Option<Duration>) -> Self {
        Self {
            lease,
            ..Self::default()
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.can_move() && self.due.or(self.sent_at).is_some()
    }

    fn can_move(&self) -> bool {
        self.lease.is_some() && !self.is_closed
    }
}

impl Driver<'_> {
    pub(super) fn on_shutdown(&mut self, now: Instant) {
        let mut grace = self.spec.delivery.drain_timeout;
        // A successor would not get the partitions of a rebalance's drain, so their handlers end here.
        if self.moving.can_move() && !self.session.has_drains() {
            self.moving.due = Some(now + MOVE_DELAY);
            self.moving.outputs_deadline = Some(now + MOVE_DELAY + OUTPUTS_TIMEOUT);
            grace = grace.max(MOVE_DELAY + self.outputs_wait() + MOVE_TIMEOUT);
        }
        self.session.close_within(now, grace, Err(shutting_down()));
        if self.moving.is_under_way() {
            let time_to_move = MOVE_DELAY + self.outputs_wait() + MOVE_TIMEOUT;
            self.session.delay_drained(now + time_to_move);
        }
    }

    fn outputs_wait(&self) -> Duration {
        match self.session.outputs().was_used {
            true => OUTPUTS_TIMEOUT,
            false => Duration::ZERO,
        }
    }

    pub(super) fn send_move_if_due(&mut self, now: Instant) {
        // Another instance may reach the coordinator that this one cannot.
        if (self.group.as_mut()).is_some_and(|group| std::mem::take(&mut group.is_cut_off)) {
            self.moving.due = Some(now);
        }
        if self.moving.due.is_some_and(|due| due <= now)
            && self.moving.outputs_deadline.is_some_and(|end| now < end)
            && self.session.has_unconfirmed_outputs()
        {
            self.moving.due = Some(now + OUTPUTS_POLL_INTERVAL);
        }
        if self.moving.due.take_if(|due| *due <= now).is_some() && self.moving.can_move() {
            self.outbox.push(Event::Move);
            self.moving.sent_at = Some(now);
        }
    }

    /// For a session that has ended.
    pub(super) async fn wait_for_move(&mut self) -> Exit {
        let now = Instant::now();
        self.moving.due = self.moving.due.and(Some(now));
        self.moving.outputs_deadline = None;
        self.send_move_if_due(now);
        while let Some(sent_at) = self.moving.sent_at
            && self.moving.can_move()
            && !self.outbox.progress().abandoned
        {
            tokio::select! {
                () = sleep_until((sent_at + MOVE_TIMEOUT).into()) => break,
                () = self.context.notify.notified() => {}
                _ = self.inbox.receive() => self.moving.is_closed |= self.inbox.skip_to_close(),
            }
        }
        let lease = (self.moving.lease).filter(|_| self.outbox.progress().abandoned);
        Exit {
            lease: lease.map(|lease| lease + LEASE_MARGIN),
            keeps_place: self.spec.instance_id.is_some(),
        }
    }
}
