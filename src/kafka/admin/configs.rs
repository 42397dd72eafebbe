//! Reads the settings of topics, brokers and groups, and changes those of groups.

use std::collections::{BTreeSet, HashMap};

use kafka_protocol::messages::{
    DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    describe_configs_request::DescribeConfigsResource,
    describe_configs_response::DescribeConfigsResult,
    incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig},
};
use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault, wire::text},
    model::{Broker, TopicName},
};

type Settings = HashMap<String, String>;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const GROUP_RESOURCE: i8 = 32;
/// The source of a setting that the group itself has, and that is no default.
const GROUP_SOURCE: i8 = 8;

impl Admin {
    pub async fn topic_settings(
        &self,
        topic: &TopicName,
        deadline: Instant,
    ) -> Result<Settings, Error> {
        self.settings(None, TOPIC_RESOURCE, topic, deadline).await
    }

    /// Only the settings in `keys`, with an outcome for each topic.
    pub async fn settings_of_topics(
        &self,
        topics: &[TopicName],
        keys: &[&str],
        deadline: Instant,
    ) -> Result<HashMap<TopicName, Result<Settings, Error>>, Error> {
        let keys = Vec::from_iter(keys.iter().map(|key| text(key)));
        let resources = (topics.iter())
            .map(|name| resource(TOPIC_RESOURCE, name).with_configuration_keys(Some(keys.clone())));
        let results = self.describe_configs(None, resources.collect(), deadline);
        let read = |result: DescribeConfigsResult| {
            (result.resource_name.as_str().into(), settings(result))
        };
        Ok(results.await?.into_iter().map(read).collect())
    }

    /// As one broker knows them, with the names of those that the group itself has.
    pub async fn group_settings(
        &self,
        broker: &Broker,
        group: &str,
        deadline: Instant,
    ) -> Result<(Settings, BTreeSet<String>), Error> {
        let result = self
            .describe_one(Some(broker), GROUP_RESOURCE, group, deadline)
            .await?;
        let own = (result.configs.iter()).filter(|config| config.config_source == GROUP_SOURCE);
        let own = own.map(|config| config.name.to_string()).collect();
        Ok((settings(result)?, own))
    }

    pub async fn set_group_settings(
        &self,
        group: &str,
        settings: &[(&str, &str)],
        deadline: Instant,
    ) -> Result<(), Error> {
        self.client.settings().check_writable()?;
        let config = |&(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_value(Some(text(value)))
        };
        let resource = AlterConfigsResource::default()
            .with_resource_type(GROUP_RESOURCE)
            .with_resource_name(text(group))
            .with_configs(settings.iter().map(config).collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let response = self
            .client
            .send(None, deadline, |_| request.clone())
            .await?;
        (response.responses.iter()).try_for_each(|response| Error::check(response.error_code))
    }

    pub async fn broker_settings(
        &self,
        broker: &Broker,
        deadline: Instant,
    ) -> Result<Settings, Error> {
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

    async fn settings(
        &self,
        broker: Option<&Broker>,
        kind: i8,
        name: &str,
        deadline: Instant,
    ) -> Result<Settings, Error> {
        settings(self.describe_one(broker, kind, name, deadline).await?)
    }

    async fn describe_one(
        &self,
        broker: Option<&Broker>,
        kind: i8,
        name: &str,
        deadline: Instant,
    ) -> Result<DescribeConfigsResult, Error> {
        let results = self.describe_configs(broker, vec![resource(kind, name)], deadline);
        let result = results.await?.pop();
        result.ok_or_else(|| Fault::Retriable.because("Kafka's answer was empty"))
    }

    async fn describe_configs(
        &self,
        broker: Option<&Broker>,
        resources: Vec<DescribeConfigsResource>,
        deadline: Instant,
    ) -> Result<Vec<DescribeConfigsResult>, Error> {
        let build = |_| DescribeConfigsRequest::default().with_resources(resources.clone());
        Ok(self.client.send(broker, deadline, build).await?.results)
    }
}

fn resource(kind: i8, name: &str) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None)
}

/// A setting that has no value is empty. Those that Kafka keeps secret are left out.
fn settings(result: DescribeConfigsResult) -> Result<Settings, Error> {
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
