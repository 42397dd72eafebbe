//! Blocking looks at the cluster's topics.

use std::{collections::HashMap, time::Duration};

use super::{
    Bell, Error, Fault, Settings,
    ffi::{Handle, Request},
};
use crate::model::{Topic, TopicId, TopicName};

const PATIENCE: Duration = Duration::from_secs(3);

/// librdkafka takes quadratic time in the number of names in one request.
pub(super) const NAMES_PER_REQUEST: usize = 250;

pub struct Cluster {
    handle: Handle,
    /// The broker that gave the last list. Another might lag behind it, or be away.
    broker: Option<i32>,
}

impl Cluster {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        Ok(Self {
            handle: Handle::consumer(&settings.admin(), &Bell::default())?,
            broker: None,
        })
    }

    /// Every topic, without its id. One that Kafka cannot describe now has no partitions.
    pub fn topics(&mut self) -> Result<Vec<Topic>, Error> {
        let listing = self.handle.list_topics(PATIENCE);
        // The call itself says only that it timed out, and the last error only that all is down.
        let cause = (self.handle.discard_events().into_iter())
            .find(|error| error.message.contains("://") || error.message.contains("/bootstrap"));
        let (topics, broker) = listing.map_err(|error| cause.unwrap_or(error))?;
        self.broker = Some(broker);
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
