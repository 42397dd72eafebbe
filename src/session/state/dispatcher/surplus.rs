//! Keeps a client's surplus from starving the partitions that have no part in it.

use std::time::Instant;

use super::{Dispatcher, Turn};
use crate::session::state::{actions::Actions, partitions::Partitions};

impl Dispatcher {
    /// Sends one record of a partition that has nothing at the client.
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
        let Some(epoch) = partitions.send_order.iter().find(is_starved) else {
            return;
        };
        // The update puts the partition at the back of the order, if it has more to send.
        partitions.send_order.remove_all(&[epoch].into());
        partitions.window_size.on_pass();
        let turn = Turn::new(now, partitions, true);
        self.send_batch(turn, epoch, room, partitions, actions);
    }
}
