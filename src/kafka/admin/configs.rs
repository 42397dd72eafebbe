//! Reads the settings of topics and brokers.

use std::collections::HashMap;

use kafka_protocol::messages::{
    DescribeConfigsRequest, describe_configs_request::DescribeConfigsResource,
};
use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault, wire::text},
    model::{Broker, TopicName},
};

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const GROUP_RESOURCE: i8 = 32;

impl Admin {
    pub async fn topic_settings(
        &self,
        topic: &TopicName,
        deadline: Instant,
    ) -> Result<HashMap<String, String>, Error> {
        self.settings(None, TOPIC_RESOURCE, topic, deadline).await
    }

    pub async fn group_settings(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<HashMap<String, String>, Error> {
        self.settings(None, GROUP_RESOURCE, group, deadline).await
    }

    pub async fn broker_settings(
        &self,
        broker: &Broker,
        deadline: Instant,
    ) -> Result<HashMap<String, String>, Error> {
        (self.settings(
            Some(broker),
            BROKER_RESOURCE,
            &broker.id.to_string(),
            deadline,
        ))
        .await
    }

    /// Whether the broker checks no rights. In doubt, no.
    pub async fn is_open_to_all(&self, broker: i32, deadline: Instant) -> bool {
        let Some(broker) = self.client.broker(broker) else {
            return false;
        };
        let settings = self.broker_settings(&broker, deadline).await;
        settings.is_ok_and(|settings| {
            settings
                .get("authorizer.class.name")
                .is_some_and(String::is_empty)
        })
    }

    /// A setting that has no value is empty. Those that Kafka keeps secret are left out.
    async fn settings(
        &self,
        broker: Option<&Broker>,
        kind: i8,
        name: &str,
        deadline: Instant,
    ) -> Result<HashMap<String, String>, Error> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configuration_keys(None);
        let build = |_| DescribeConfigsRequest::default().with_resources(vec![resource.clone()]);
        let result = self
            .client
            .send(broker, deadline, build)
            .await?
            .results
            .pop();
        let result = result.ok_or_else(|| Fault::Retriable.because("Kafka's answer was empty"))?;
        Error::check(result.error_code)?;
        let shown = result.configs.iter().filter(|config| !config.is_sensitive);
        Ok(shown
            .map(|config| {
                (
                    config.name.to_string(),
                    config.value.as_deref().unwrap_or_default().into(),
                )
            })
            .collect())
    }
}
