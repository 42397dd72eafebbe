//! What topicwire does to consumer groups, apart from belonging to them.
//!
//! Invariant: offsets are logged before they are deleted or reset, unless they are a broadcast's.

pub mod broadcast;
pub mod dead_letters;
mod deletion;
mod description;
mod filter;
mod inspect;
mod joining;
pub mod log;
mod metadata;
pub mod offset_backup;
mod offset_deletion;
pub mod own_topics;
mod queue_settings;
mod reset;
mod retry;
mod stopped;
mod sweep;
mod topic_creation;
mod topic_groups;
mod undo;
mod usage;

use std::sync::Arc;

pub use deletion::{Deletion, DeletionResult};
pub use description::{describe_existing, not_found};
pub use filter::GroupFilter;
pub use inspect::{Details, Listing, Summary};
pub use joining::{
    InitialOffsets, assignor_conflict, check_peeked, choose_assignor, commit_initial_offsets,
    describe_usable, has_members, mark_retry_topic,
};
pub use metadata::{
    CommitMetadata, Progress, group_pause, is_by_topicwire, is_of_retry_topic, pauses_of,
    progress_map, sources_in_outage,
};
pub use queue_settings::{QueueNeeds, prepare_queue};
pub use reset::{Change, Reset, ResetScope, Target};
pub use retry::{ADMIN_TIMEOUT, all_offsets_at, all_watermarks, for_many, retry_until, topics};
pub use stopped::GroupSnapshot;
pub use sweep::{Rule, SweepConfig, Sweeper};
pub use topic_creation::create_topic;
pub use topic_groups::{RecordProgress, TopicGroup};
pub use usage::has_live_session;

use crate::{kafka::Admin, topics::Watcher};

/// Inspects and changes any consumer group. Each method ends by its deadline.
#[derive(Clone)]
pub struct Groups {
    pub admin: Admin,
    pub watcher: Watcher,
    pub activity: Arc<log::Activity>,
    pub sweep_config: Arc<SweepConfig>,
}
