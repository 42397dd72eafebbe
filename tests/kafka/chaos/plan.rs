//! What a seed's group asks of the server. Seeds 1 to 10 try each assignor with partition order, and
//! each with a retry topic.

use crate::support::v1::Assignor;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub assignor: Assignor,
    pub has_partition_order: bool,
    pub has_retry_topic: bool,
    pub has_breaker: bool,
}

impl Plan {
    pub fn of(seed: u64) -> Self {
        use Assignor::*;
        let has_partition_order = matches!(seed % 5, 0 | 3);
        Self {
            assignor: [Broker, CooperativeSticky, Range, RoundRobin][seed as usize % 4],
            has_partition_order,
            // The server refuses the two together.
            has_retry_topic: !has_partition_order && !seed.is_multiple_of(3),
            has_breaker: !matches!(seed % 10, 4 | 8 | 9),
        }
    }
}
