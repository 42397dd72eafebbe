//! Decodes what brokers send. Does no I/O, and imports only `model`, so `fuzz/` builds it alone.
//!
//! Invariant: any bytes give a value or a [`Malformed`]. No memory is taken for a count or a length
//! that the bytes only claim.

mod api;
mod batch;
mod bounded;
mod compression;
mod consumer_protocol;
mod fetch;
mod groups;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod primitives;
mod records;
mod share;
#[cfg(test)]
pub mod tests;

pub use api::{Api, Decoded, response_body};
pub use batch::{BatchHeader, TRANSACTIONAL};
pub use compression::largest_block;
pub use consumer_protocol::{
    MemberSubscription, consumer_assignment, decode_assignment, encode_assignment,
};
pub use fetch::{AbortedTransaction, FetchedPartition, TopicKey};
pub use groups::{DescribeShareOffsets, DescribeStreamsGroups, DescribedGroup, SizeLimit};
pub use primitives::Wire;
pub use records::{DecodeOptions, LargeRecord, ReadRecord, RecordDecoder};
pub use share::{AckType, SessionEpoch, ShareAcknowledge, ShareAcks, ShareFetch, ShareResponse};

/// Why bytes could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl From<&str> for Malformed {
    fn from(cause: &str) -> Self {
        Self(cause.to_owned())
    }
}

/// Kafka writes -1 for an epoch or a broker id that it does not have.
pub fn known<T: PartialOrd + Default>(number: T) -> Option<T> {
    (number >= T::default()).then_some(number)
}
