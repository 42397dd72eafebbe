//! `topicwire groups passed`.

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use crate::{
    api::v1,
    cli::{
        client::failure,
        connection::Channel,
        output::{Format, Row, number, print_all, remark, word},
        topics::describe::{describe, names_of, topic_groups},
    },
};

#[derive(clap::Args)]
pub struct Options {
    /// The record's topic
    #[arg(long, value_name = "NAME")]
    topic: String,

    /// Its partition
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i32).range(0..))]
    partition: i32,

    /// Its offset
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i64).range(0..))]
    offset: i64,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(channel: Channel, options: Options) -> anyhow::Result<()> {
    let Options {
        topic,
        partition,
        offset,
        format,
    } = options;
    let logs = describe(&channel, &topic).await?.partitions;
    let end = (logs.get(partition as usize)).and_then(|log| log.log_end_offset);
    if let Some(end) = end.filter(|&end| offset >= end) {
        bail!("partition {partition} of {topic} has no offset {offset} yet: it ends at {end}");
    }
    let request = v1::ListTopicGroupsRequest {
        topic,
        partition: Some(partition),
        offset: Some(offset),
        ..Default::default()
    };
    let (groups, is_complete) = topic_groups(channel, request).await.map_err(failure)?;
    print_all(format, &groups)?;
    ensure!(is_complete, "some groups are missing");
    if groups.is_empty() {
        remark("no group reads the topic");
    }
    Ok(())
}

fn progress(group: &v1::TopicGroup) -> String {
    word(group.record_progress().as_str_name(), "RECORD_PROGRESS_")
}

fn committed(group: &v1::TopicGroup) -> Option<i64> {
    group.committed.first()?.offset
}

impl Row for v1::TopicGroup {
    const HEADINGS: &[&str] = &["GROUP", "STATE", "COMMITTED", "RECORD", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let [id, state] = names_of(self);
        let note = self
            .filtered
            .then_some("it has a filter, and may not get the record");
        vec![
            id,
            state,
            number(committed(self)),
            progress(self),
            number(note),
        ]
    }

    fn json(&self) -> Value {
        let [id, state] = names_of(self);
        json!({
            "group_id": id,
            "state": state,
            "committed_offset": committed(self),
            "record": progress(self),
            "filtered": self.filtered,
        })
    }
}
