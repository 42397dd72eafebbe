//! What topicwire does to consumer groups, apart from belonging to them.
//!
//! Invariant: offsets are logged before they are deleted or reset, unless they are a broadcast's.

pub mod broadcast;
mod deletion;
mod description;
mod inspect;
mod joining;
pub mod log;
mod metadata;
pub mod offset_backup;
mod offset_deletion;
mod reset;
mod retry;
mod sweep;
mod usage;

use std::sync::Arc;

pub use deletion::{Deletion, DeletionResult};
pub use description::{describe_existing, not_found};
pub use inspect::{Details, Listing, Summary};
pub use joining::{
    InitialOffsets, assignor_conflict, choose_assignor, commit_initial_offsets, describe_usable,
    has_members,
};
pub use metadata::{CommitMetadata, Progress, progress_map};
pub use reset::{Change, ResetScope, Target};
pub use retry::{ADMIN_TIMEOUT, for_many, retry_until};
pub use sweep::{Rule, SweepConfig, Sweeper};

use crate::{kafka::Admin, topics::Watcher};

/// Inspects and changes any consumer group. Each method ends by its deadline.
#[derive(Clone)]
pub struct Groups {
    pub admin: Admin,
    pub watcher: Watcher,
    pub activity: Arc<log::Activity>,
    pub sweep_config: Arc<SweepConfig>,
}
