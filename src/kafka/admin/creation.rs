//! Creates a topic.

use std::collections::{BTreeSet, HashMap};

use kafka_protocol::{
    ResponseError,
    messages::{
        CreateTopicsRequest,
        create_topics_request::{CreatableTopic, CreatableTopicConfig},
    },
};
use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault, wire::text},
    model::NewTopic,
};

const BROKER_DEFAULT: i16 = -1;

pub enum Creation {
    /// With all of the topic's settings, if the server's account may see them.
    Created(HashMap<String, String>),
    Exists,
}

impl Admin {
    /// With `validate_only`, Kafka answers as it would have, and creates nothing. An error that is not
    /// permanent leaves it unknown whether the topic was created.
    pub async fn create_topic(
        &self,
        new: &NewTopic,
        validate_only: bool,
        deadline: Instant,
    ) -> Result<Creation, Error> {
        // A cluster with ZooKeeper takes this request only at its controller.
        let no_topics = BTreeSet::new();
        let metadata = (self.client).request_metadata(Some(&no_topics), false, deadline);
        let controller = self.client.broker(metadata.await?.controller_id.0);
        let setting = |(name, value): (&String, &String)| {
            CreatableTopicConfig::default()
                .with_name(text(name))
                .with_value(Some(text(value)))
        };
        let topic = CreatableTopic::default()
            .with_name(text(&new.name))
            .with_num_partitions(new.partition_count.unwrap_or(BROKER_DEFAULT.into()))
            .with_replication_factor(new.replication_factor.unwrap_or(BROKER_DEFAULT))
            .with_configs(new.settings.iter().map(setting).collect());
        let build = |_| {
            let time_left = deadline.saturating_duration_since(Instant::now());
            CreateTopicsRequest::default()
                .with_topics(vec![topic.clone()])
                .with_timeout_ms(time_left.as_millis().try_into().unwrap_or(i32::MAX))
                .with_validate_only(validate_only)
        };
        let response = self.client.send(controller.as_ref(), deadline, build);
        let result = (response.await?.topics.pop())
            .ok_or_else(|| Fault::Retriable.because("Kafka's answer was empty"))?;
        let Err(mut error) = Error::check(result.error_code) else {
            let settings = (result.configs.into_iter().flatten())
                .filter_map(|config| Some((config.name.to_string(), config.value?.to_string())));
            return Ok(Creation::Created(settings.collect()));
        };
        match ResponseError::try_from_code(result.error_code) {
            Some(ResponseError::TopicAlreadyExists) => return Ok(Creation::Exists),
            Some(ResponseError::UnknownServerError) => {}
            Some(code) if code.is_retriable() => error.fault = Fault::Retriable,
            _ if error.fault == Fault::Denied => {}
            _ => error.fault = Fault::Refused,
        }
        if let Some(words) = result.error_message.filter(|words| !words.is_empty()) {
            error.message = words.to_string();
        }
        Err(error)
    }
}
