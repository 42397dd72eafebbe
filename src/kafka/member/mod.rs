//! Belongs to a consumer group or a share group, and commits for it, but fetches nothing.
//!
//! | Part | Job |
//! |---|---|
//! | [`state`] | One member. It and the next five parts do no I/O |
//! | [`standing`] | Its partitions and failures, as its session hears of them |
//! | [`classic`], [`leader`], [`assignors`] | The classic protocol |
//! | [`heartbeats`] | The protocols in which the coordinator assigns |
//! | [`link`] | Sends the [`messages`] |
//! | [`task`] | Runs a member over connections that all members share |

mod assignors;
mod classic;
mod heartbeats;
mod leader;
mod link;
mod messages;
#[cfg(test)]
mod simulation;
mod standing;
mod state;
mod task;

pub use standing::{MemberEvent, PartitionCounts, Predecessor};
pub use task::{Identity, Member, Members};
