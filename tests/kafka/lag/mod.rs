//! LagService, its metrics and its commands.

mod causes;
mod cli;
mod figures;
mod metrics;
mod outages;
mod policy;
mod scaler;
pub mod statuses;
