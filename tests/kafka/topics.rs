//! ListTopics and WatchTopics.

use tonic::{Code, Streaming};

use crate::support::{v1::watch_topics_response::Event as Watched, *};

pub async fn next_change(watch: &mut Streaming<v1::WatchTopicsResponse>) -> Watched {
    let next = async {
        loop {
            match watch.message().await.unwrap().unwrap().event.unwrap() {
                Watched::Heartbeat(_) => {}
                event => return event,
            }
        }
    };
    tokio::time::timeout(WAIT_TIMEOUT, next).await.unwrap()
}

fn topic(name: &str, id: &str, partition_count: i32) -> v1::Topic {
    v1::Topic {
        name: name.into(),
        id: id.into(),
        partition_count,
        replication_factor: 1,
        internal: false,
    }
}

#[tokio::test]
async fn pages_follow_on_across_replicas_with_the_ids_that_java_sees() {
    let kafka = Kafka::shared().await;
    let servers = [Server::start(kafka).await, Server::start(kafka).await];
    let prefix = unique("list");
    let mut expected = Vec::new();
    for count in 1..=5 {
        let name = format!("{prefix}-{count}");
        expected.push(topic(&name, &kafka.create(&name, count).await, count));
    }
    let mut request = v1::ListTopicsRequest {
        topics: Some(matching(&format!("{prefix}.*"))),
        page_size: 2,
        ..Default::default()
    };
    for (server, expected) in servers.iter().cycle().zip(expected.chunks(2)) {
        let page = server
            .topics()
            .list_topics(request.clone())
            .await
            .unwrap()
            .into_inner();
        assert_eq!(page.topics, expected);
        request.page_token = page.next_page_token;
    }
    assert_eq!(request.page_token, "");

    request.page_token = "typo".into();
    let status = servers[0].topics().list_topics(request).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
}

#[tokio::test]
async fn internal_topics_show_only_when_asked_for() {
    let (kafka, server, name) = stage(1).await;
    kafka.commit(&unique("group"), &name, 0, "").await;
    let internal = async |topics| {
        let request = v1::ListTopicsRequest {
            topics,
            ..Default::default()
        };
        let topics = server
            .topics()
            .list_topics(request)
            .await
            .unwrap()
            .into_inner()
            .topics;
        assert!(topics.iter().any(|topic| topic.name == name));
        topics
            .iter()
            .any(|topic| topic.internal && topic.name == "__consumer_offsets")
    };
    assert!(!internal(None).await && !internal(Some(matching(".*"))).await);
    let with_internal = v1::TopicFilter {
        include_internal: true,
        ..matching(".*")
    };
    assert!(internal(Some(with_internal)).await);
}

#[tokio::test]
async fn a_watch_gives_a_snapshot_and_then_each_change() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let name = unique("watched");
    let first = kafka.create(&name, 1).await;
    let request = v1::WatchTopicsRequest {
        topics: Some(names(&[&name])),
    };
    let watch = &mut server
        .topics()
        .watch_topics(request)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        next_change(watch).await,
        Watched::Existing(topic(&name, &first, 1))
    );
    assert!(matches!(next_change(watch).await, Watched::Synced(_)));

    kafka.grow(&name, 3).await;
    assert_eq!(
        next_change(watch).await,
        Watched::Changed(topic(&name, &first, 3))
    );
    kafka.delete(&name).await;
    let second = kafka.create(&name, 3).await;
    assert_eq!(
        next_change(watch).await,
        Watched::Deleted(topic(&name, &first, 3))
    );
    assert_eq!(
        next_change(watch).await,
        Watched::Created(topic(&name, &second, 3))
    );
    let quiet = watch.message().await.unwrap().unwrap().event;
    assert!(matches!(quiet, Some(Watched::Heartbeat(_))));
}
