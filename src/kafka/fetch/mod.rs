//! Reads partitions, for sessions, time lag and the offsets log.
//!
//! | Part | Job |
//! |---|---|
//! | [`reader`] | Decides when to fetch what, and from which broker |
//! | [`partition`] | One partition's position, and what each answer does to it. No I/O |
//! | [`request`] | Sends one Fetch request |
//! | [`broker`] | What a reader remembers of a broker, and how it keeps within a quota. No I/O |
//! | [`prefetch`] | How much a reader asks for at once. No I/O |
//! | [`probes`] | Asks a leader what Fetch does not say |
//! | [`queue`] | Holds what was fetched, still compressed, and decodes the partitions in turn |
//! | [`scan`] | Reads fixed ranges, for operators |
//! | [`memory`] | Bounds the responses that all readers hold |
//! | [`large`] | Bounds and shares their large records |

mod broker;
mod large;
mod memory;
mod partition;
mod prefetch;
mod probes;
mod queue;
mod reader;
mod request;
mod scan;

use std::collections::HashMap;

use memory::FetchMemory;
pub use reader::Reader;
pub use scan::Scan;

use super::{Client, Error, SharedNotify};
use crate::{
    memory::MemoryBudget,
    model::{FetchPosition, Isolation, Record, TopicId, TopicPartition},
};

/// What one look at a partition fetches, unless its first batch is larger.
pub const PEEK_BYTES: usize = 16 * 1024;

/// Where to start each partition, and the id that its topic must have. `None` stops it.
pub type PositionChanges = HashMap<TopicPartition, Option<(FetchPosition, Option<TopicId>)>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchMode {
    /// Waits in the broker for new records, on connections of its own. An instance has few of these.
    LongPoll,
    /// The long poll that sessions share. A large record that finds no room is unreadable to it.
    Shared,
    /// Never waits in the broker, so that all such readers can share a few connections. It gives
    /// its memory back when its consumer is slow, and fetches only after [`Reader::resume`].
    Backlog,
    /// For the first record at many offsets. It fetches little, and nothing ahead.
    Peek,
}

impl FetchMode {
    fn waits_in_broker(self) -> bool {
        matches!(self, Self::LongPoll | Self::Shared)
    }
}

#[derive(Debug)]
pub enum ReaderEvent {
    Records(TopicPartition, Vec<Record>),
    /// The log ends here for now. The position has the current leader's epoch.
    Reached(TopicPartition, FetchPosition),
    /// The log was truncated, and has other records from here on than those that were read.
    Diverged(TopicPartition, FetchPosition),
    /// The position is not in the log.
    OutOfRange(TopicPartition),
    /// The next record cannot be decoded.
    Unreadable(TopicPartition, Error),
    /// The reader tries again, unless the error is permanent.
    Failed(TopicPartition, Error),
}

impl ReaderEvent {
    pub fn partition(&self) -> &TopicPartition {
        use ReaderEvent::*;
        let (Records(partition, _)
        | Reached(partition, _)
        | Diverged(partition, _)
        | OutOfRange(partition)
        | Unreadable(partition, _)
        | Failed(partition, _)) = self;
        partition
    }

    /// Whether the reader has stopped the partition.
    fn is_final(&self) -> bool {
        match self {
            Self::Records(..) | Self::Reached(..) => false,
            Self::Failed(_, error) => error.is_permanent(),
            _ => true,
        }
    }
}

/// Makes an instance's readers.
#[derive(Clone)]
pub struct Readers {
    client: Client,
    memory: FetchMemory,
}

impl Readers {
    pub fn new(client: &Client, budget: &MemoryBudget) -> Self {
        Self {
            client: client.with_own_connections(),
            memory: FetchMemory::new(budget),
        }
    }

    /// `notify` hears when [`Reader::poll`] has something to do.
    pub fn open(
        &self,
        client_id: &str,
        isolation: Isolation,
        mode: FetchMode,
        notify: SharedNotify,
    ) -> Reader {
        let client = match mode {
            FetchMode::LongPoll | FetchMode::Shared => self.client.with_own_connections(),
            _ => self.client.clone(),
        };
        Reader::new(
            client.with_client_id(client_id),
            self.memory.clone(),
            isolation,
            mode,
            notify,
        )
    }
}
