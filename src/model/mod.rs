//! The words that every other module shares. Nothing here does I/O.

mod filter;
mod group;
pub mod limits;
mod marks;
mod pattern;
mod position;
mod problem;
mod record;
mod span;
pub mod text;
mod topic;

pub use filter::{Fence, Filter};
pub use group::{
    Assignor, Broker, GroupDescription, GroupMember, GroupState, ListedGroup, OFFSETS_TOPIC,
    Protocol, StoredOffset, StoredOffsets, offsets_partition,
};
pub use marks::{Marks, Offsets};
pub use pattern::{Pattern, glob_as_regex};
pub use position::{Cursor, Isolation, Position, Resume};
pub use problem::{Problem, Reason};
pub use record::{Header, NewRecord, Record};
pub use span::{parse_span, show_span};
pub use topic::{Partition, Topic, TopicId, TopicName, topic_name};
