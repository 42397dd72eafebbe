//! GroupService, the sweeper and `topicwire groups`, on groups that other clients made.

mod cli;
mod deletion;
mod inspection;
mod live_sessions;
mod offsets_log;
mod outages;
mod reset;
mod rights;
mod sweeper;
mod transactions;
mod types;
