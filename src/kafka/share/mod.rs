//! A member of a share group (KIP-932).

mod config;
mod member;
mod session;

pub use config::ShareConfig;
pub use member::ShareMember;
pub use session::{AckOutcome, Acquired, ShareFetched, ShareSession};
