//! `topicwire topics describe`.

use std::io::{self, Write};

use itertools::Itertools;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::argument::TopicArgument;
use crate::{
    api::v1::{
        self, describe_topic_response::Partition, group_service_client::GroupServiceClient,
        topic_service_client::TopicServiceClient,
    },
    cli::{
        client::{RECEIVE_BYTES, answer, failure},
        connection::Channel,
        output::{
            Format, Row, number, offset_json, or_dash, print_all, print_fields, print_json, remark,
            remark_on, word,
        },
    },
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicArgument,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(channel: Channel, options: Options) -> anyhow::Result<()> {
    let name = options.topic.required()?;
    let described = describe(&channel, &name).await?;
    let request = v1::ListTopicGroupsRequest {
        topic: name,
        ..Default::default()
    };
    let groups = match topic_groups(channel, request).await {
        Err(status) if status.code() == Code::PermissionDenied => {
            remark(&format!("its groups are not shown: {}", failure(status)));
            None
        }
        groups => Some(groups.map_err(failure)?.0),
    };
    let reader = |group| GroupRow(group, &described.partitions);
    let readers = groups.map(|groups| Vec::from_iter(groups.into_iter().map(reader)));
    let topic = described.topic.clone().unwrap_or_default();
    if options.format == Format::Json {
        let mut object = topic.json();
        object["partitions"] = described.partitions.iter().map(Row::json).collect();
        object["groups"] =
            (readers.map(|readers| Value::from_iter(readers.iter().map(Row::json)))).into();
        return Ok(print_json(&object)?);
    }
    print_fields(&[("Topic", topic.name), ("Id", topic.id)])?;
    writeln!(io::stdout())?;
    print_all(Format::Table, &described.partitions)?;
    match readers.as_deref() {
        None => Ok(()),
        Some([]) => Ok(writeln!(io::stdout(), "\nNo group reads it.")?),
        Some(readers) => {
            Ok(writeln!(io::stdout()).and_then(|()| print_all(Format::Table, readers))?)
        }
    }
}

pub async fn describe(channel: &Channel, topic: &str) -> anyhow::Result<v1::DescribeTopicResponse> {
    let mut client =
        TopicServiceClient::new(channel.clone()).max_decoding_message_size(RECEIVE_BYTES as usize);
    let topic = topic.to_owned();
    answer(client.describe_topic(v1::DescribeTopicRequest { topic })).await
}

/// Remarks on those that did not answer, and says whether the list is complete.
pub async fn topic_groups(
    channel: Channel,
    mut request: v1::ListTopicGroupsRequest,
) -> Result<(Vec<v1::TopicGroup>, bool), Status> {
    let mut client =
        GroupServiceClient::new(channel).max_decoding_message_size(RECEIVE_BYTES as usize);
    let mut groups = Vec::new();
    let mut is_complete = true;
    loop {
        let page = client
            .list_topic_groups(request.clone())
            .await?
            .into_inner();
        remark_on(&page.problems);
        is_complete &= page.problems.is_empty();
        groups.extend(page.groups);
        if page.next_page_token.is_empty() {
            return Ok((groups, is_complete));
        }
        request.page_token = page.next_page_token;
    }
}

/// Its id and its state.
pub fn names_of(group: &v1::TopicGroup) -> [String; 2] {
    let summary = group.group.clone().unwrap_or_default();
    let state = word(summary.state().as_str_name(), "GROUP_STATE_");
    [summary.group_id, state]
}

impl Row for Partition {
    const HEADINGS: &[&str] = &[
        "PARTITION",
        "LEADER",
        "REPLICAS",
        "IN-SYNC",
        "START",
        "LAST-STABLE",
        "END",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            number(self.partition),
            number(self.leader),
            or_dash(&self.replicas.iter().join(",")),
            or_dash(&self.in_sync_replicas.iter().join(",")),
            number(self.log_start_offset),
            number(self.last_stable_offset),
            number(self.log_end_offset),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "partition": self.partition,
            "leader": self.leader,
            "replicas": self.replicas,
            "in_sync_replicas": self.in_sync_replicas,
            "log_start_offset": self.log_start_offset,
            "last_stable_offset": self.last_stable_offset,
            "log_end_offset": self.log_end_offset,
        })
    }
}

struct GroupRow<'a>(v1::TopicGroup, &'a [Partition]);

impl GroupRow<'_> {
    /// Over the partitions that it has offsets in. Unknown if one's end is.
    fn lag(&self) -> Option<i64> {
        let lag = |at: &v1::PartitionOffset| {
            let end = self.1.get(at.partition() as usize)?.log_end_offset?;
            Some((end - at.offset()).max(0))
        };
        self.0.committed.first()?;
        self.0.committed.iter().map(lag).sum()
    }
}

impl Row for GroupRow<'_> {
    const HEADINGS: &'static [&'static str] = &["GROUP", "STATE", "PARTITIONS", "LAG"];

    fn cells(&self) -> Vec<String> {
        let [id, state] = names_of(&self.0);
        vec![
            id,
            state,
            self.0.committed.len().to_string(),
            number(self.lag()),
        ]
    }

    fn json(&self) -> Value {
        let [id, state] = names_of(&self.0);
        json!({
            "group_id": id,
            "state": state,
            "filtered": self.0.filtered,
            "lag": self.lag(),
            "committed": Value::from_iter(self.0.committed.iter().map(offset_json)),
        })
    }
}
