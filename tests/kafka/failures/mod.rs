//! Partition order, batch splitting and the circuit breaker, on the bare protocol. `clients` has the libraries.

mod batches;
mod circuit;
mod order;

use crate::support::*;

fn ordered(topic: &str, group: &str, order: v1::Order) -> v1::Open {
    of_topic(topic)
        .in_group(group)
        .with(|open| open.set_order(order))
}

/// The offset and the attempts of each delivery after the first `skipped`, once there are `count`.
async fn later(session: &Session, skipped: usize, count: usize) -> Vec<(i64, u32)> {
    let history = session.receives(skipped + count).await;
    history.attempts().split_off(skipped)
}
