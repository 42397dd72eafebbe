//! The settings, fetches and acks of a share group (KIP-932).

mod config;
mod pace;
mod session;

pub use config::ShareConfig;
pub use pace::FetchPace;
pub use session::{AckOutcome, Acknowledged, Acquired, FetchPlan, ShareFetched, ShareSession};
