//! Offsets for `--from` and `--to`, and remarks on a start that will not do what was meant.

use anyhow::{bail, ensure};

use crate::{
    api::v1::{
        self, group_service_client::GroupServiceClient, open::Membership,
        topic_service_client::TopicServiceClient,
    },
    cli::{client::answer, connection::Channel, output::remark, position::offset_in, topics},
};

/// The same offset in each partition that the session reads.
pub async fn everywhere_at(
    flag: &str,
    offset: i64,
    open: &v1::Open,
    channel: &Channel,
) -> anyhow::Result<Vec<v1::PartitionOffset>> {
    let at = |topic: &str, index| offset_in(topic, index, offset);
    let Some(filter) = &open.topics else {
        let listed = open.partitions.iter();
        return Ok(listed
            .map(|listed| at(&listed.topic, listed.partition()))
            .collect());
    };
    let topics = topics::list(channel.clone(), filter.clone()).await?;
    ensure!(
        !topics.is_empty(),
        "{flag} with an offset needs a topic that exists"
    );
    let partitions = topics
        .iter()
        .flat_map(|topic| (0..topic.partition_count).map(|index| at(&topic.name, index)));
    Ok(partitions.collect())
}

/// A session would take an offset beyond the end for a truncated log, and read all of it.
pub async fn check_in_log(
    offsets: &[v1::PartitionOffset],
    channel: &Channel,
) -> anyhow::Result<()> {
    let mut client = TopicServiceClient::new(channel.clone());
    for of_topic in offsets.chunk_by(|a, b| a.topic == b.topic) {
        let topic = of_topic[0].topic.clone();
        let request = v1::DescribeTopicRequest { topic };
        let logs = answer(client.describe_topic(request)).await?.partitions;
        for at in of_topic {
            let log = logs.get(at.partition() as usize);
            let range = log.and_then(|log| log.log_start_offset.zip(log.log_end_offset));
            let Some((first, end)) = range.filter(|&(_, end)| at.offset() > end) else {
                continue;
            };
            let holds = match first == end {
                true => format!("is empty, and ends at {end}"),
                false => format!("has offsets {first} to {}", end - 1),
            };
            bail!(
                "--from {} is beyond partition {} of {}, which {holds}",
                at.offset(),
                at.partition(),
                at.topic
            );
        }
    }
    Ok(())
}

pub async fn remark_on_start(open: &v1::Open, channel: &Channel) {
    let Some(Membership::Group(group)) = &open.membership else {
        let has_start = open.start.is_some() || !open.start_offsets.is_empty() || open.last > 0;
        if !has_start && open.peek_group.is_empty() && open.filter.is_some() {
            remark("only new records are searched; --from earliest searches the whole log");
        }
        return;
    };
    if open.start.is_none() {
        return;
    }
    let request = v1::DescribeGroupRequest {
        group_id: group.id.clone(),
    };
    let described = GroupServiceClient::new(channel.clone())
        .describe_group(request)
        .await;
    if described.is_ok_and(|described| !described.get_ref().committed.is_empty()) {
        remark(&format!(
            "--from is ignored, since group {} has offsets and goes on from them; `topicwire groups reset` moves them",
            group.id
        ));
    }
}
