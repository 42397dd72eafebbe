//! Keeps a client's surplus from starving retries, and the partitions that have no part in it.

use std::time::Instant;

use super::{Dispatcher, Turn};
use crate::session::state::{actions::Actions, partitions::Partitions};

impl Dispatcher {
    /// Sends one retry, or one record of a partition that has nothing at the client. They take turns.
    pub(super) fn pass_surplus(
        &mut self,
        now: Instant,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        let index = &partitions.index;
        if !partitions.window_size.has_pass(index) || !self.may_send(*room, index) {
            return;
        }
        let is_starved = |&epoch: &_| partitions[epoch].pending.by_state.awaited == 0;
        let starved = partitions.send_order.iter().find(is_starved);
        let retry = (partitions.with_retries.first().copied())
            .filter(|_| !self.awaits_isolation && (starved.is_none() || !self.has_passed_retry));
        if let Some(epoch) = retry {
            self.send_retry_batch(now, (epoch, true), room, partitions, actions);
        } else if let Some(epoch) = starved {
            // The update puts the partition at the back of the order, if it has more to send.
            partitions.send_order.remove_all(&[epoch].into());
            let turn = Turn::new(now, partitions, true);
            self.send_batch(turn, epoch, room, partitions, actions);
        } else {
            return;
        }
        self.has_passed_retry = retry.is_some();
        partitions.window_size.on_pass();
    }
}
