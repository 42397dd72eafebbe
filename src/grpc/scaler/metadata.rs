//! Checks the metadata of a KEDA trigger.

use std::collections::HashMap;

use crate::{
    access::Caller,
    api::v1,
    grpc::fields::{self, ensure},
    lag::Scaling,
    model::{Filter, Problem},
};

const KEYS: [&str; 6] = [
    "group",
    "topics",
    "topicPattern",
    "lagThreshold",
    "activationLagThreshold",
    "offsetResetPolicy",
];
/// KEDA passes on the settings of its own connection too.
const KEDAS_KEYS: [&str; 7] = [
    "scalerAddress",
    "caCert",
    "tlsCertFile",
    "tlsClientCert",
    "tlsClientKey",
    "unsafeSsl",
    "enableTLS",
];
const DEFAULT_THRESHOLD: i64 = 100;

pub struct Trigger {
    pub group: String,
    /// Within what the caller may describe.
    pub topics: Filter,
    /// Whether the trigger says which topics the group reads.
    pub lists_topics: bool,
    pub scaling: Scaling,
    pub activation: i64,
}

impl Trigger {
    pub fn new(caller: &Caller, metadata: &HashMap<String, String>) -> Result<Self, Problem> {
        let field = |key: &str| format!("scalerMetadata.{key}");
        let is_known = |key: &str| KEYS.contains(&key) || KEDAS_KEYS.contains(&key);
        if let Some(key) = metadata
            .keys()
            .find(|key| !is_known(key.trim_end_matches("FromEnv")))
        {
            let fault = format!(
                "the key {:?} is unknown; expected {}",
                &key[..key.floor_char_boundary(100)],
                KEYS.join(", ")
            );
            return Err(Problem::invalid("scalerMetadata", fault));
        }
        // KEDA puts a variable's value under the key that named it.
        let text = |key: &str| {
            let value = metadata.get(key).or(metadata.get(&format!("{key}FromEnv")));
            value.map_or("", |value| value.trim())
        };
        let number = |key: &str, least: i64, default: i64| match text(key) {
            "" => Ok(default),
            digits => (digits.parse().ok().filter(|&number| number >= least)).ok_or_else(|| {
                Problem::invalid(
                    &field(key),
                    format!("expected a whole number of at least {least}"),
                )
            }),
        };
        let group = text("group").to_owned();
        ensure(!group.is_empty(), &field("group"), "required")?;
        let ids = vec![group.clone()];
        fields::visible_groups(
            caller,
            Some(&v1::GroupFilter {
                ids,
                ..Default::default()
            }),
        )?;
        let names = text("topics")
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let mut topics = v1::TopicFilter {
            names: names.map(str::to_owned).collect(),
            pattern: text("topicPattern").to_owned(),
            ..Default::default()
        };
        let lists_topics = !topics.names.is_empty() || !topics.pattern.is_empty();
        if !lists_topics {
            topics.pattern = ".*".into();
        }
        let starts_at_latest = match text("offsetResetPolicy") {
            "" | "earliest" => false,
            "latest" => true,
            _ => {
                return Err(Problem::invalid(
                    &field("offsetResetPolicy"),
                    "expected earliest or latest",
                ));
            }
        };
        Ok(Self {
            group,
            lists_topics,
            topics: fields::visible_topics(caller, Some(&topics))?,
            scaling: Scaling {
                records_per_member: number("lagThreshold", 1, DEFAULT_THRESHOLD)?,
                starts_at_latest,
            },
            activation: number("activationLagThreshold", 0, 0)?,
        })
    }
}
