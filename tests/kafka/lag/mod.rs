//! LagService, its metrics and its commands.

mod cli;
mod figures;
mod metrics;
mod outages;
mod statuses;
