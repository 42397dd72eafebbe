//! The instance's one view of the cluster's topics.
//!
//! Invariant: an outage is never reported as a deletion.

mod catalog;
mod selection;
mod tracker;
mod view;
mod watcher;

#[cfg(test)]
pub(crate) use catalog::topic;
pub use catalog::{Catalog, Change};
pub use selection::TopicSelection;
pub use view::View;
pub use watcher::Watcher;
