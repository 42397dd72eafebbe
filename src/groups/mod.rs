//! What topicwire does to consumer groups, apart from belonging to them.

pub mod broadcast;
mod deletion;
mod entry;
mod examine;
mod forget;
mod inspect;
pub mod log;
mod metadata;
mod offsets;
mod patience;
pub mod receipt;
mod reset;
mod sweep;
mod usage;

use std::sync::Arc;

pub use deletion::{Deletion, Verdict};
pub use entry::{Seeding, assignor_conflict, check_usable, choose_assignor, has_members, seed};
pub use examine::{Examined, not_found};
pub use inspect::{Details, Listing, Summary};
pub use metadata::CommitMetadata;
pub use offsets::offsets_at;
pub use patience::{PATIENCE, for_many, patiently};
pub use reset::{Change, Scope, Target};
pub use sweep::{Rule, Sweeper, Sweeping};

use crate::{kafka::Admin, topics::Watcher};

/// Inspects and changes any consumer group. Each method ends by its deadline.
#[derive(Clone)]
pub struct Groups {
    pub admin: Admin,
    pub watcher: Watcher,
    pub activity: log::Activity,
    pub sweeping: Arc<Sweeping>,
}
