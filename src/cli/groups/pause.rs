//! `topicwire groups pause` and `resume`.

use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};

use super::{Execution, Named};
use crate::{
    api::v1,
    cli::{
        client::{answer, operator},
        connection::Channel,
        output::{Format, Row, number, partition_json, pause_json, pause_text, print_all},
        topics,
    },
    model::parse_duration,
};

#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    group: Named,

    /// Only the partitions that this topic has now; repeatable [default: the whole group]
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,

    /// Only this partition of each --topic; repeatable
    #[arg(long, value_name = "NUMBER", value_delimiter = ',', requires = "topic")]
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Pause {
    #[command(flatten)]
    scope: Resume,

    /// Why, for whoever finds it paused
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// End the pause after this long [default: when it is resumed]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl Resume {
    async fn partitions(&self, channel: &Channel) -> anyhow::Result<Vec<v1::TopicPartition>> {
        let mut partitions = Vec::new();
        for name in &self.topic {
            let mut indexes = self.partition.clone();
            if indexes.is_empty() {
                let filter = v1::TopicFilter {
                    names: vec![name.clone()],
                    ..Default::default()
                };
                let found = topics::list(channel.clone(), filter).await?;
                indexes.extend(found.iter().flat_map(|topic| 0..topic.partition_count));
                // An empty list would mean the whole group.
                ensure!(!indexes.is_empty(), "topic {name} does not exist");
            }
            let partition = |index| v1::TopicPartition {
                topic: name.clone(),
                partition: Some(index),
            };
            partitions.extend(indexes.into_iter().map(partition));
        }
        Ok(partitions)
    }
}

pub async fn pause(
    channel: Channel,
    Pause {
        scope,
        reason,
        duration,
    }: Pause,
) -> anyhow::Result<()> {
    let request = v1::PauseGroupRequest {
        partitions: scope.partitions(&channel).await?,
        group_id: scope.group.required()?,
        reason: reason.unwrap_or_default(),
        duration: duration.map(TryInto::try_into).transpose()?,
        dry_run: !scope.execution.execute,
    };
    let changes = answer(operator(channel).pause_group(request))
        .await?
        .changes;
    print_all(scope.format, &changes)?;
    scope.execution.conclude(1, 0)
}

pub async fn resume(channel: Channel, scope: Resume) -> anyhow::Result<()> {
    let request = v1::ResumeGroupRequest {
        partitions: scope.partitions(&channel).await?,
        group_id: scope.group.required()?,
        dry_run: !scope.execution.execute,
    };
    let changes = answer(operator(channel).resume_group(request))
        .await?
        .changes;
    print_all(scope.format, &changes)?;
    scope.execution.conclude(1, 0)
}

fn cells(
    partition: Option<&v1::TopicPartition>,
    pauses: &[Option<&v1::OperatorPause>],
) -> Vec<String> {
    let partition = partition.cloned().unwrap_or_default();
    let state = |pause: &Option<_>| {
        pause.map_or("not paused".into(), |pause| {
            format!("paused {}", pause_text(pause))
        })
    };
    [partition.topic, number(partition.partition)]
        .into_iter()
        .chain(pauses.iter().map(state))
        .collect()
}

impl Row for v1::PauseChange {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITION", "OLD", "NEW"];

    fn cells(&self) -> Vec<String> {
        cells(
            self.partition.as_ref(),
            &[self.old_pause.as_ref(), self.new_pause.as_ref()],
        )
    }

    fn json(&self) -> Value {
        let mut json = self.partition.as_ref().map_or(json!({}), partition_json);
        json["old_pause"] = self.old_pause.as_ref().map(pause_json).into();
        json["new_pause"] = self.new_pause.as_ref().map(pause_json).into();
        json
    }
}

impl Row for v1::PausedPartition {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITION", "PAUSE"];

    fn cells(&self) -> Vec<String> {
        cells(self.partition.as_ref(), &[self.pause.as_ref()])
    }

    fn json(&self) -> Value {
        let mut json = self.partition.as_ref().map_or(json!({}), partition_json);
        json["pause"] = self.pause.as_ref().map(pause_json).into();
        json
    }
}
