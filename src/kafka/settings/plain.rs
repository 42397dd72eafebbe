//! Settings that need no translation: each is passed on, ignored, or refused.

use rdkafka::{ClientConfig, error::KafkaError, types::RDKafkaConfRes};

use super::{
    properties::{Property, RawProperties},
    without_value,
};

/// Settings that a promise depends on, each with why it cannot be changed. A file that has one is
/// most likely some other program's.
const RESERVED: &[(&[&str], &str)] = &[
    (
        &[
            "group.id",
            "group.instance.id",
            "group.protocol",
            "group.protocol.type",
            "partition.assignment.strategy",
            "isolation.level",
        ],
        "each session sets it",
    ),
    (
        &[
            "enable.auto.commit",
            "auto.commit.enable",
            "enable.auto.offset.store",
            "auto.offset.reset",
            "enable.partition.eof",
        ],
        "it could skip or commit records that were never acked",
    ),
    (
        &[
            "acks",
            "request.required.acks",
            "enable.idempotence",
            "transactional.id",
            "delivery.report.only.error",
            "partitioner",
            "partitioner.class",
            "queuing.strategy",
        ],
        "Produce promises full replication, order, and Java's partitioning",
    ),
    (
        &["allow.auto.create.topics"],
        "looking at a topic would create it",
    ),
    (&["blacklist"], "each session chooses its topics"),
];

/// A reserved setting may say what holds anyway.
const OURS: &[(&str, &str)] = &[
    ("acks", "all"),
    ("acks", "-1"),
    ("request.required.acks", "all"),
    ("request.required.acks", "-1"),
    ("allow.auto.create.topics", "false"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.idempotence", "true"),
];

pub fn translate(properties: &mut RawProperties) {
    for (key, property) in properties.take_rest() {
        // librdkafka also takes topic settings under this prefix.
        let bare = key.strip_prefix("topic.").unwrap_or(&key);
        if OURS.contains(&(bare, &property.value.to_lowercase())) {
            continue;
        } else if let Some((_, why)) = RESERVED.iter().find(|(keys, _)| keys.contains(&bare)) {
            match property.is_flag() {
                true => properties.refuse(&property, format!("cannot be set: {why}")),
                false => properties.ignore(&property, why),
            }
            continue;
        }
        let value = match (bare, property.value.as_str()) {
            ("max.poll.records", _) => {
                properties.ignore(&property, "each session has a window instead");
                continue;
            }
            (
                "queued.min.messages" | "queued.max.messages.kbytes" | "fetch.queue.backoff.ms",
                _,
            ) => {
                properties.ignore(&property, "--memory-budget bounds what is fetched ahead");
                continue;
            }
            ("ssl.cipher.suites", suites) if suites.starts_with("TLS_") => {
                properties.ignore(&property, "OpenSSL has other names for ciphers");
                continue;
            }
            ("retries", "0") => {
                properties.ignore(&property, "Produce is idempotent, which needs retries");
                continue;
            }
            ("max.in.flight.requests.per.connection", count)
                if count.parse().is_ok_and(|count: u64| count > 5) =>
            {
                properties.ignore(&property, "Produce is idempotent, which allows 5");
                continue;
            }
            ("ssl.endpoint.identification.algorithm", "") => "none",
            (
                "socket.send.buffer.bytes"
                | "socket.receive.buffer.bytes"
                | "connections.max.idle.ms",
                "-1",
            ) => "0",
            (_, value) => value,
        };
        let nearest = nearest_allowed(&key, value, &property, properties);
        let value = nearest.as_deref().unwrap_or(value);
        match ClientConfig::new().set(&key, value).create_native_config() {
            Ok(_) => properties.set(&key, value),
            Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..))
                if !property.is_flag() =>
            {
                properties.ignore(&property, "librdkafka has no such setting");
            }
            Err(error) => properties.refuse(&property, without_value(error)),
        }
    }
}

/// Java takes numbers that librdkafka does not, such as its largest for "never". Unset for a value
/// that is no such number.
fn nearest_allowed(
    key: &str,
    value: &str,
    property: &Property,
    properties: &mut RawProperties,
) -> Option<String> {
    let given = value.parse::<u64>().ok()?;
    let mut nearest = given.min(i32::MAX as u64);
    if let Err(error) = ClientConfig::new()
        .set(key, nearest.to_string())
        .create_native_config()
    {
        let words = without_value(error).message;
        let (least, most) = words
            .trim()
            .split_once("allowed range ")?
            .1
            .split_once("..")?;
        nearest = nearest
            .min(most.parse().ok()?)
            .max(least.parse().unwrap_or(0));
    }
    if nearest != given {
        properties.remark(
            property,
            format!("is taken as {nearest}, the nearest that librdkafka allows"),
        );
    }
    Some(nearest.to_string())
}
