//! The types that every other module shares. Nothing here does I/O.

pub mod dead_letter;
mod decoding;
mod duration;
mod encoding;
pub mod failed_record;
mod filter;
mod framing;
mod group;
mod json_pointer;
pub mod limits;
mod names;
mod new_topic;
pub mod packed;
mod pattern;
mod pause;
mod position;
mod problem;
mod progress;
mod provenance;
mod record;
mod record_filter;
pub mod reserved_topic;
pub mod retry_record;
pub mod text;
mod topic;
pub mod varint;

pub use decoding::{Decoded, Decoding, SchemaId};
pub use duration::{format_duration, parse_duration};
pub use encoding::{Encode, SchemaChoice, SchemaVersion};
pub use failed_record::FailedRecord;
pub use filter::{AclFilter, Filter};
pub use framing::{Framed, Part};
pub use group::{
    AssignedPartition, Assignor, Broker, Generation, GroupDescription, GroupMember, GroupState,
    ListedGroup, OFFSETS_TOPIC, Protocol, ShareOffset, StoredOffset, StoredOffsets,
    is_consumer_protocol, offsets_partition, topics_hash,
};
pub use json_pointer::JsonPointer;
pub use names::Names;
pub use new_topic::{NewTopic, config_command};
pub use pattern::{Pattern, glob_as_regex};
pub use pause::{Pause, PauseChange, Pauses};
pub use position::{FetchPosition, Isolation, OffsetSpec, ResumeOffset};
pub use problem::{Problem, Reason};
pub use progress::{
    DeadLetterCount, Disconnects, LoggedRecord, NotPending, ProgressMap, RetryBacklog, RetryState,
    SessionNotes, Skip, Tenure,
};
pub use provenance::{Provenance, claimed_origins};
pub use record::{Header, HeaderRef, NewRecord, Output, Record};
pub use record_filter::{FieldCondition, FilterHash, HeaderCondition, IndexTerm, RecordFilter};
pub use retry_record::Origin;
pub use topic::{
    PartitionId, Topic, TopicId, TopicIdPartition, TopicName, TopicPartition, topic_name,
};
