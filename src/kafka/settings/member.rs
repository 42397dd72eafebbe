//! The operator's settings for the members of groups.

use std::time::Duration;

use super::{KafkaConfig, config::number};
use crate::kafka::{Error, Fault};

const MAX_POLL_INTERVAL: Duration = Duration::from_secs(300);
const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(3600);
/// Members of a classic group hear of a rebalance at their next heartbeat.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEATS_PER_SESSION: u32 = 3;
/// An instance sends at most one heartbeat in this time, as long as its members stay in their groups.
const HEARTBEAT_SPACING: Duration = Duration::from_micros(250);
/// For a drain's last commit, and the heartbeat that reports its end.
const AFTER_DRAIN: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct MemberSettings {
    /// Of a classic group. Under KIP-848 the broker sets this and the next.
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
    /// How long the coordinator waits for a member to give a partition up.
    pub rebalance_timeout: Duration,
    /// The assignor that a KIP-848 member asks the coordinator for.
    pub remote_assignor: Option<String>,
    pub rack: String,
}

impl MemberSettings {
    /// For an instance that has this many members.
    pub fn heartbeat_interval_among(&self, members: usize) -> Duration {
        let spread = HEARTBEAT_SPACING.saturating_mul(members.try_into().unwrap_or(u32::MAX));
        (spread.min(self.session_timeout / HEARTBEATS_PER_SESSION)).max(self.heartbeat_interval)
    }
}

impl KafkaConfig {
    pub(in crate::kafka) fn member(&self, drain_timeout: Duration) -> MemberSettings {
        let given = |key| number(&self.overrides, key).map(Duration::from_millis);
        let heartbeat_interval = given("heartbeat.interval.ms");
        let fitting = heartbeat_interval.unwrap_or_default() * HEARTBEATS_PER_SESSION;
        let session_timeout = given("session.timeout.ms")
            .unwrap_or(fitting.clamp(SESSION_TIMEOUT, MAX_SESSION_TIMEOUT));
        let remote_assignor = self.overrides.get("group.remote.assignor");
        MemberSettings {
            session_timeout,
            heartbeat_interval: heartbeat_interval
                .unwrap_or(HEARTBEAT_INTERVAL.min(session_timeout / HEARTBEATS_PER_SESSION)),
            rebalance_timeout: (given("max.poll.interval.ms").unwrap_or(MAX_POLL_INTERVAL))
                .max(session_timeout)
                .max(drain_timeout + AFTER_DRAIN),
            remote_assignor: remote_assignor.filter(|name| !name.is_empty()).cloned(),
            rack: self.transport.fetch.rack.clone(),
        }
    }

    pub(super) fn validate_member(&self) -> Result<(), Error> {
        let settings = self.member(Duration::ZERO);
        match settings.heartbeat_interval < settings.session_timeout {
            true => Ok(()),
            false => {
                Err(Fault::Refused
                    .because("heartbeat.interval.ms must be below session.timeout.ms"))
            }
        }
    }
}
