//! Blocking Metadata requests for the cluster's topics.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Error, Fault, KafkaConfig, Settings, SharedNotify,
    ffi::{Handle, Request},
};
use crate::model::{Topic, TopicId, TopicName};

const METADATA_TIMEOUT: Duration = Duration::from_secs(3);

/// librdkafka takes quadratic time in the number of names in one request.
pub(super) const NAMES_PER_REQUEST: usize = 250;

pub struct Cluster {
    settings: Settings,
    handle: Handle,
    /// The broker that gave the last list. Another might lag behind it, or be unavailable.
    broker: Option<i32>,
    /// Why connections fail. librdkafka does not repeat an error for half a minute.
    connect_error: Option<Error>,
}

impl Cluster {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        Ok(Self {
            settings: settings.clone(),
            handle: Handle::consumer(settings, KafkaConfig::admin, &SharedNotify::default())?,
            broker: None,
            connect_error: None,
        })
    }

    /// Every topic, without its id. One that Kafka cannot describe now has no partitions.
    ///
    /// An error's message is the kind of failure, a colon, and the details.
    pub fn topics(&mut self) -> Result<Vec<Topic>, Error> {
        if self.handle.is_outdated() {
            *self = Self::new(&self.settings)?;
        }
        let listing = self.handle.list_topics(METADATA_TIMEOUT);
        // The call itself says only that it timed out, and the last error only that all is down.
        let of_broker =
            |error: &Error| error.message.contains("://") || error.message.contains("/bootstrap");
        let errors = self.handle.discard_events().into_iter().filter(of_broker);
        let cause = errors.max_by_key(|error| classify(&error.message));
        self.connect_error = cause
            .or(self.connect_error.take())
            .filter(|_| listing.is_err());
        let (topics, broker, broker_count) = listing.map_err(|error| {
            let failure = self.settings.kafka_config().token_failure();
            error.fault.because(match (failure, &self.connect_error) {
                (Some(failure), _) => format!("there is no OAuth token: {failure}"),
                (_, Some(cause)) => format!("{}: {cause}", classify(&cause.message)),
                // A TLS port hangs up on plain text, which librdkafka does not report.
                _ => format!(
                    "{}: if one is up, check security.protocol",
                    ConnectFailure::NoResponse
                ),
            })
        })?;
        self.broker = Some(broker);
        self.settings.broker_count.store(broker_count, Relaxed);
        Ok(topics)
    }

    /// Leaves out topics that Kafka cannot describe now.
    pub fn ids(&self, names: &[TopicName]) -> Result<HashMap<TopicName, Option<TopicId>>, Error> {
        let mut ids = HashMap::with_capacity(names.len());
        let queue = self.handle.new_queue(&SharedNotify::default());
        for names in names.chunks(NAMES_PER_REQUEST) {
            let request = Request::DescribeTopics(names.to_vec());
            request.send_to(self.broker, &self.handle, &queue, METADATA_TIMEOUT)?;
            let silence = || Fault::Retriable.because("Kafka did not describe its topics in time");
            let topic_metadata = queue
                .wait(METADATA_TIMEOUT * 2)
                .ok_or_else(silence)?
                .topic_metadata()?;
            ids.extend(
                topic_metadata
                    .into_iter()
                    .filter_map(|(name, metadata)| Some((name, metadata.ok()?.id))),
            );
        }
        Ok(ids)
    }
}

/// The most telling comes last.
#[derive(PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum ConnectFailure {
    #[strum(to_string = "no broker answers")]
    NoResponse,
    #[strum(to_string = "the broker hangs up, so check security.protocol")]
    Protocol,
    #[strum(to_string = "TLS failed, so check security.protocol and the client's certificate")]
    Tls,
    #[strum(to_string = "the broker's certificate is not trusted")]
    Certificate,
    #[strum(to_string = "the broker refuses the credentials")]
    Credentials,
}

/// librdkafka has one error code for most of these, and tells them apart only in words.
fn classify(message: &str) -> ConnectFailure {
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    if says(&["SASL authentication error", "mechanism handshake failed"]) {
        ConnectFailure::Credentials
    } else if says(&["certificate verify failed"]) {
        ConnectFailure::Certificate
    } else if says(&["SSL handshake failed", "SSL routines"]) {
        ConnectFailure::Tls
    } else if says(&[
        "security.protocol",
        "SASL authentication",
        "Invalid response size",
    ]) {
        ConnectFailure::Protocol
    } else {
        ConnectFailure::NoResponse
    }
}
