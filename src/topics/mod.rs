//! The replica's one view of the cluster's topics.

mod catalog;
mod tracker;
mod watcher;

#[cfg(test)]
pub(crate) use catalog::topic;
pub use catalog::{Catalog, Change};
pub use watcher::{View, Watcher};
