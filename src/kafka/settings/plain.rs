//! Settings that need no translation: each is passed on, ignored, or refused.

use rdkafka::{ClientConfig, error::KafkaError, types::RDKafkaConfRes};

use super::{properties::RawProperties, without_value};

/// Settings that a promise depends on, each with why it cannot be changed.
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
        ],
        "Produce promises full replication, order, and Java's partitioning",
    ),
    (
        &["allow.auto.create.topics"],
        "looking at a topic would create it",
    ),
    (
        &["config.providers"],
        "topicwire has no config providers; write the values, or give secrets in TOPICWIRE_KAFKA_OPTION",
    ),
];

/// A reserved setting may say what holds anyway.
const OURS: &[(&str, &str)] = &[
    ("acks", "all"),
    ("acks", "-1"),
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
            properties.refuse(&property, format!("cannot be set: {why}"));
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
            ("ssl.endpoint.identification.algorithm", "") => "none",
            ("socket.send.buffer.bytes" | "socket.receive.buffer.bytes", "-1") => "0",
            (_, value) => value,
        };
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
