//! The settings that a share group has in the cluster, and that its members cannot choose.

use std::collections::HashMap;

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Client, Error, Fault, codec::ShareFetch},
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
}

impl ShareConfig {
    pub async fn read(
        client: &Client,
        admin: &Admin,
        group: &str,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let explain = |error: Error, right: &str| match error.fault {
            Fault::Unsupported => (error.fault).because(format!(
                "a queue needs Kafka 4.2 or later, with share groups turned on: {error}"
            )),
            Fault::Denied => (error.fault).because(format!(
                "a queue needs the server's Kafka account to have {right}"
            )),
            _ => error,
        };
        let version = client.version::<ShareFetch>(None, deadline).await;
        version.map_err(|error| explain(error, ""))?;
        let settings = admin.group_settings(group, deadline).await;
        let mut settings = settings
            .map_err(|error| explain(error, &format!("DescribeConfigs on the group {group:?}")))?;
        // Before Kafka 4.3, only the brokers have the limits.
        if !settings.contains_key("share.delivery.count.limit") {
            let coordinator = admin.coordinator(group, deadline).await?;
            let of_broker = admin.broker_settings(&coordinator, deadline).await;
            let of_broker =
                of_broker.map_err(|error| explain(error, "DescribeConfigs on the cluster"))?;
            for (key, value) in of_broker {
                (key.strip_prefix("group.")).map(|key| settings.entry(key.into()).or_insert(value));
            }
        }
        Self::parse(&settings)
            .ok_or_else(|| Fault::Refused.because("Kafka does not show the share group's settings"))
    }

    fn parse(settings: &HashMap<String, String>) -> Option<Self> {
        let text = |key: &str| Some(settings.get(&format!("share.{key}"))?.as_str());
        Some(Self {
            offset_reset: text("auto.offset.reset")?.to_owned(),
            isolation: (text("isolation.level")?.parse()).unwrap_or(Isolation::ReadUncommitted),
            renews_locks: !text("renew.acknowledge.enable")
                .is_some_and(|value| value.eq_ignore_ascii_case("false")),
            delivery_limit: text("delivery.count.limit")?.parse().ok()?,
            max_locks: text("partition.max.record.locks")?.parse().ok()?,
        })
    }
}
