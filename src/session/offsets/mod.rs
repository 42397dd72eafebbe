//! Looks up the offsets at which a session reads: where a partition starts, and where a Seek leads.

mod seek;
mod start;

pub use seek::resolve_seek;
pub use start::{Resolved, StartOffsetResolver, delay_notice};
