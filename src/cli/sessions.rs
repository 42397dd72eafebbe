//! `topicwire sessions`.

use serde_json::{Value, json};

use super::{
    client::all_pages,
    connection::{Server, connect},
    output::{Format, Row, number, or_dash, partition_json, print_all, time, time_json},
};
use crate::api::v1::{self, consumer_service_client::ConsumerServiceClient};

#[derive(clap::Args)]
pub struct Options {
    /// Only the sessions of this group; repeatable
    #[arg(long, value_name = "ID")]
    group: Vec<String>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    let mut client = ConsumerServiceClient::new(connect(server).await?);
    let mut request = v1::ListSessionsRequest {
        groups: (!options.group.is_empty()).then(|| v1::GroupFilter {
            ids: options.group,
            ..Default::default()
        }),
        ..Default::default()
    };
    let sessions = all_pages(async |token| {
        request.page_token = token;
        let page = client.list_sessions(request.clone()).await?.into_inner();
        Ok((page.sessions, page.next_page_token))
    });
    Ok(print_all(options.format, &sessions.await?)?)
}

impl Row for v1::Session {
    const HEADINGS: &[&str] = &[
        "SESSION",
        "CLIENT",
        "GROUP",
        "PEER",
        "TOPICS",
        "PARTITIONS",
        "DELIVERED",
        "UNACKED",
        "OLDEST UNACKED",
        "RETRIES",
        "NEXT DUE",
        "LAST NACK",
    ];

    fn cells(&self) -> Vec<String> {
        let oldest = self.oldest_unacked.as_ref().map(|oldest| {
            let age = self.oldest_unacked_age.unwrap_or_default().seconds;
            format!(
                "{}:{}@{} for {age}s",
                oldest.topic,
                oldest.partition(),
                oldest.offset()
            )
        });
        vec![
            self.session_id.clone(),
            or_dash(&self.client_id),
            or_dash(&self.group_id),
            or_dash(&self.peer),
            match &self.topics[..] {
                [first, _, _, _, ..] => format!("{first} and {} more", self.topics.len() - 1),
                topics => or_dash(&topics.join(",")),
            },
            self.partitions.len().to_string(),
            self.delivered_records.to_string(),
            self.unacked_records.to_string(),
            or_dash(&oldest.unwrap_or_default()),
            self.waiting_retries.to_string(),
            number(time(self.next_retry_time).map(|time| format!("{time:.0}"))),
            or_dash(
                &self
                    .last_nack_reason
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .chars()
                    .take(60)
                    .collect::<String>(),
            ),
        ]
    }

    fn json(&self) -> Value {
        let oldest = self.oldest_unacked.as_ref().map(|oldest| {
            let age = self.oldest_unacked_age.unwrap_or_default();
            json!({
                "topic": oldest.topic,
                "partition": oldest.partition,
                "offset": oldest.offset,
                "age_ms": age.seconds * 1000 + i64::from(age.nanos) / 1_000_000,
            })
        });
        json!({
            "session_id": self.session_id,
            "client_id": self.client_id,
            "peer": self.peer,
            "group_id": self.group_id,
            "open_time": time_json(self.open_time),
            "topics": self.topics,
            "partitions": self.partitions.iter().map(partition_json).collect::<Value>(),
            "delivered_records": self.delivered_records,
            "unacked_records": self.unacked_records,
            "oldest_unacked": oldest,
            "waiting_retries": self.waiting_retries,
            "next_retry_time": time_json(self.next_retry_time),
            "last_nack_reason": self.last_nack_reason,
        })
    }
}
