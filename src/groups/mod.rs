//! What topicwire does to consumer groups, apart from belonging to them.

mod entry;
mod metadata;
mod offsets;

pub use entry::{Seeding, assignor_conflict, choose_assignor, has_members, seed};
pub use metadata::CommitMetadata;
pub use offsets::offsets_at;
