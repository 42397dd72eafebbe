//! KEDA's external scaler, called as KEDA calls it.

use tonic::{Code, Status, transport::Channel};
use topicwire::api::externalscaler::{self as keda, external_scaler_client::ExternalScalerClient};

use crate::{
    security::guarded::{SecuredServer, grant},
    support::*,
};

struct Trigger(ExternalScalerClient<Channel>, keda::ScaledObjectRef);

impl Trigger {
    fn new(channel: Channel, metadata: &[(&str, &str)]) -> Self {
        let metadata = metadata
            .iter()
            .chain(&[("scalerAddress", "topicwire:50051")]);
        let object = keda::ScaledObjectRef {
            name: "billing".into(),
            namespace: "default".into(),
            scaler_metadata: metadata
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
        };
        Self(ExternalScalerClient::new(channel), object)
    }

    async fn value(&self) -> Result<i64, Status> {
        let request = keda::GetMetricsRequest {
            scaled_object_ref: Some(self.1.clone()),
            metric_name: "topicwire-lag".into(),
        };
        let value = self
            .0
            .clone()
            .get_metrics(request)
            .await?
            .into_inner()
            .metric_values
            .remove(0);
        assert_eq!(value.metric_value as f64, value.metric_value_float);
        Ok(value.metric_value)
    }

    async fn reaches(&self, expected: i64) {
        eventually(&format!("the value is {expected}"), async || {
            self.value().await.unwrap() == expected
        })
        .await;
    }

    async fn is_active(&self) -> bool {
        self.0
            .clone()
            .is_active(self.1.clone())
            .await
            .unwrap()
            .into_inner()
            .result
    }
}

#[tokio::test]
async fn it_scales_from_zero_up_to_the_partitions_and_back_to_zero() {
    let (kafka, server, topic, group) = monitored(3, &[]).await;
    let pattern = format!("{topic}.*");
    let trigger = Trigger::new(
        server.channel(),
        &[
            ("group", &group),
            ("topicPattern", &pattern),
            ("lagThreshold", "10"),
        ],
    );
    let spec = trigger
        .0
        .clone()
        .get_metric_spec(trigger.1.clone())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        (
            spec.metric_specs[0].target_size,
            spec.metric_specs[0].target_size_float
        ),
        (10, 10.0)
    );
    let mut changes = trigger
        .0
        .clone()
        .stream_is_active(trigger.1.clone())
        .await
        .unwrap()
        .into_inner();
    let mut next = async || changes.message().await.unwrap().unwrap().result;
    assert!(!next().await && !trigger.is_active().await);

    // Kafka does not know the group yet.
    kafka.fill(&topic, [1], 7).await;
    assert!(next().await && trigger.is_active().await);
    assert_eq!(trigger.value().await.unwrap(), 7);
    kafka.fill(&topic, [0, 2], 100).await;
    assert_eq!(trigger.value().await.unwrap(), 30);
    server
        .worker(of_topic(&topic).in_group(&group).to_the_end())
        .await
        .finish()
        .await;
    assert!(!next().await);

    // Neither a marker, nor aborted records, nor an open transaction can be read.
    kafka.end(kafka.begin(&topic, 5).await, false).await;
    let open = kafka.begin(&topic, 4).await;
    trigger.reaches(0).await;
    kafka.end(open, true).await;
    eventually("it is active", async || trigger.is_active().await).await;
    kafka.commit(&group, &topic, 110, "").await;
    trigger.reaches(0).await;
}

#[tokio::test]
async fn a_stuck_partition_keeps_one_member_and_a_partition_without_a_commit_counts_by_the_reset_policy()
 {
    let (kafka, server, topic, group) = monitored(4, &[]).await;
    kafka.fill(&topic, [0], 1000).await;
    let _hung = server.open(of_topic(&topic).in_group(&group)).await;
    Trigger::new(server.channel(), &[("group", &group)])
        .reaches(1)
        .await;

    let other = unique("group");
    let of_other = |policy| {
        Trigger::new(
            server.channel(),
            &[
                ("group", &other),
                ("topics", &topic),
                ("offsetResetPolicy", policy),
            ],
        )
    };
    let values = async || {
        [
            of_other("earliest").value().await.unwrap(),
            of_other("latest").value().await.unwrap(),
        ]
    };
    kafka.fill(&topic, [3], 50).await;
    assert_eq!(values().await, [400, 1]);
    kafka.commit(&other, &topic, 1000, "").await;
    assert_eq!(values().await, [50, 0]);
}

#[tokio::test]
async fn a_mistake_or_a_missing_right_is_an_error_and_never_zero() {
    let kafka = Kafka::shared().await;
    let [topic, hidden] = ["topic"; 2].map(unique);
    kafka.create(&topic, 1).await;
    let missing = format!("{topic}-missing");
    let secured = SecuredServer::start(kafka, &grant("cert:keda", "describe", &topic)).await;
    let ask = async |metadata: &[(&str, &str)]| {
        Trigger::new(secured.named("keda"), metadata).value().await
    };
    assert_eq!(
        ask(&[("group", &topic), ("topics", &topic)]).await.unwrap(),
        0
    );
    for (metadata, code) in [
        (&[("group", &*hidden)][..], Code::PermissionDenied),
        (
            &[("group", &topic), ("topics", &hidden)],
            Code::PermissionDenied,
        ),
        (&[("group", &topic)], Code::NotFound),
        (&[("group", &topic), ("topics", &missing)], Code::NotFound),
        (&[("consumerGroup", &topic)], Code::InvalidArgument),
        (
            &[("group", &topic), ("lagThreshold", "0")],
            Code::InvalidArgument,
        ),
        (
            &[("group", &topic), ("topicPattern", "(")],
            Code::InvalidArgument,
        ),
    ] {
        assert_eq!(
            ask(metadata).await.unwrap_err().code(),
            code,
            "{metadata:?}"
        );
    }
}
