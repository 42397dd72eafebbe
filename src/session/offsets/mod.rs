//! Looks up the offsets at which a session reads: where a partition starts, and where a Seek leads.

mod decision;
mod range;
mod recalled;
mod seek;
mod start;

pub use range::{end_notice, end_offsets, last_records};
pub use recalled::Recalled;
pub use seek::resolve_seek;
pub use start::{Resolved, StartOffsetResolver, delay_notice};
