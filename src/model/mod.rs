//! The words that every other module shares. Nothing here does I/O.

mod filter;
mod group;
pub mod limits;
mod position;
mod problem;
mod record;
mod topic;

pub use filter::Filter;
pub use group::{Assignor, GroupDescription, GroupState, StoredOffset};
pub use position::{Cursor, Isolation, Position};
pub use problem::{Problem, Reason};
pub use record::{Header, NewRecord, Record};
pub use topic::{Partition, Topic, TopicId, TopicName, topic_name};
