//! The settings that a share group has in the cluster, and that its members cannot choose.

use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error, Fault, codec::ShareFetch},
    model::Isolation,
};

#[derive(Clone, Debug)]
pub struct ShareConfig {
    /// `earliest`, `latest`, or `by_duration:` and a duration.
    pub offset_reset: String,
    pub isolation: Isolation,
    pub renews_locks: bool,
    /// A record that is released after this many deliveries is dropped.
    pub delivery_limit: u32,
    /// How far a partition goes past its oldest unsettled record.
    pub max_locks: i64,
    /// The names of the settings that somebody has given the group.
    pub own_keys: BTreeSet<String>,
}

impl ShareConfig {
    pub const OFFSET_RESET: &str = "share.auto.offset.reset";
    pub const ISOLATION: &str = "share.isolation.level";
    pub const RENEWAL: &str = "share.renew.acknowledge.enable";
    pub const EARLIEST: &str = "earliest";
    const LATEST: &str = "latest";

    pub fn starts_at_end(&self) -> bool {
        self.offset_reset == Self::LATEST
    }

    /// Whether a broker with these `settings` skips no job, and has this isolation.
    pub(super) fn is_met_by(&self, settings: &HashMap<String, String>) -> bool {
        let has = |key, value: &str| settings.get(key).is_some_and(|has| has == value);
        has(Self::ISOLATION, self.isolation.into()) && !has(Self::OFFSET_RESET, Self::LATEST)
    }

    pub async fn read(admin: &Admin, group: &str, deadline: Instant) -> Result<Self, Error> {
        let explain = |error: Error, right: &str| match error.fault {
            Fault::Unsupported => (error.fault).because(format!(
                "a queue needs Kafka 4.2 or later, with share groups turned on: {error}"
            )),
            Fault::Denied => (error.fault).because(format!(
                "a queue needs the server's Kafka account to have {right}"
            )),
            _ => error,
        };
        let version = admin.client.version::<ShareFetch>(None, deadline).await;
        version.map_err(|error| explain(error, ""))?;
        let coordinator = admin.coordinator(group, deadline).await?;
        let settings = admin.group_settings(&coordinator, group, deadline).await;
        let (mut settings, own_keys) = settings
            .map_err(|error| explain(error, &format!("DescribeConfigs on the group {group:?}")))?;
        // Before Kafka 4.3, only the brokers have the limits.
        if !settings.contains_key("share.delivery.count.limit") {
            let of_broker = admin.broker_settings(&coordinator, deadline).await;
            let of_broker =
                of_broker.map_err(|error| explain(error, "DescribeConfigs on the cluster"))?;
            for (key, value) in of_broker {
                (key.strip_prefix("group.")).map(|key| settings.entry(key.into()).or_insert(value));
            }
        }
        Self::parse(&settings, own_keys)
            .ok_or_else(|| Fault::Refused.because("Kafka does not show the share group's settings"))
    }

    fn parse(settings: &HashMap<String, String>, own_keys: BTreeSet<String>) -> Option<Self> {
        let text = |key: &str| Some(settings.get(key)?.as_str());
        Some(Self {
            own_keys,
            offset_reset: text(Self::OFFSET_RESET)?.to_owned(),
            isolation: (text(Self::ISOLATION)?.parse()).unwrap_or(Isolation::ReadUncommitted),
            renews_locks: !text(Self::RENEWAL)
                .is_some_and(|value| value.eq_ignore_ascii_case("false")),
            delivery_limit: text("share.delivery.count.limit")?.parse().ok()?,
            max_locks: text("share.partition.max.record.locks")?.parse().ok()?,
        })
    }
}
