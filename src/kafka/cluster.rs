//! Blocking looks at the cluster's topics.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Account, Bell, Error, Fault, Settings,
    ffi::{Handle, Request},
};
use crate::model::{Topic, TopicId, TopicName};

const PATIENCE: Duration = Duration::from_secs(3);

/// librdkafka takes quadratic time in the number of names in one request.
pub(super) const NAMES_PER_REQUEST: usize = 250;

pub struct Cluster {
    settings: Settings,
    handle: Handle,
    /// The broker that gave the last list. Another might lag behind it, or be away.
    broker: Option<i32>,
    /// Why connections fail. librdkafka does not repeat an error for half a minute.
    obstacle: Option<Error>,
}

impl Cluster {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        Ok(Self {
            settings: settings.clone(),
            handle: Handle::consumer(settings, Account::admin, &Bell::default())?,
            broker: None,
            obstacle: None,
        })
    }

    /// Every topic, without its id. One that Kafka cannot describe now has no partitions.
    ///
    /// An error's message is the kind of obstacle, a colon, and the details.
    pub fn topics(&mut self) -> Result<Vec<Topic>, Error> {
        if self.handle.is_outdated() {
            *self = Self::new(&self.settings)?;
        }
        let listing = self.handle.list_topics(PATIENCE);
        // The call itself says only that it timed out, and the last error only that all is down.
        let of_broker =
            |it: &Error| it.message.contains("://") || it.message.contains("/bootstrap");
        let errors = self.handle.discard_events().into_iter().filter(of_broker);
        let cause = errors.max_by_key(|it| obstacle(&it.message));
        self.obstacle = cause.or(self.obstacle.take()).filter(|_| listing.is_err());
        let (topics, broker, broker_count) = listing.map_err(|error| {
            let failure = self.settings.account().token_failure();
            error.fault.because(match (failure, &self.obstacle) {
                (Some(failure), _) => format!("there is no OAuth token: {failure}"),
                (_, Some(cause)) => format!("{}: {cause}", obstacle(&cause.message)),
                // A TLS port hangs up on plain text, which librdkafka does not report.
                _ => format!(
                    "{}: if one is up, check security.protocol",
                    Obstacle::Silence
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
        let queue = self.handle.new_queue(&Bell::default());
        for names in names.chunks(NAMES_PER_REQUEST) {
            let request = Request::DescribeTopics(names.to_vec());
            request.send_to(self.broker, &self.handle, &queue, PATIENCE)?;
            let silence = || Fault::Passing.because("Kafka did not describe its topics in time");
            let layouts = queue.wait(PATIENCE * 2).ok_or_else(silence)?.layouts()?;
            ids.extend(
                layouts
                    .into_iter()
                    .filter_map(|(name, it)| Some((name, it.ok()?.id))),
            );
        }
        Ok(ids)
    }
}

/// The most telling comes last.
#[derive(PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum Obstacle {
    #[strum(to_string = "no broker answers")]
    Silence,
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
fn obstacle(message: &str) -> Obstacle {
    let says = |words: &[&str]| words.iter().any(|it| message.contains(it));
    if says(&["SASL authentication error", "mechanism handshake failed"]) {
        Obstacle::Credentials
    } else if says(&["certificate verify failed"]) {
        Obstacle::Certificate
    } else if says(&["SSL handshake failed", "SSL routines"]) {
        Obstacle::Tls
    } else if says(&[
        "security.protocol",
        "SASL authentication",
        "Invalid response size",
    ]) {
        Obstacle::Protocol
    } else {
        Obstacle::Silence
    }
}
