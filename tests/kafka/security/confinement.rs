//! A caller sees and reads only what it is granted.

use tonic::Code;

use super::guarded::{EVERYTHING, SecuredServer, grant};
use crate::support::{
    v1::{
        consumer_service_client::ConsumerServiceClient, group_service_client::GroupServiceClient,
        lag_service_client::LagServiceClient, position::At,
        topic_service_client::TopicServiceClient,
    },
    *,
};

#[tokio::test]
async fn lists_lag_the_log_and_sessions_show_only_what_is_granted() {
    let kafka = Kafka::shared().await;
    let mine = unique("mine");
    let secret = unique("secret");
    for topic in [&mine, &secret] {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 2).await;
    }
    let grants = grant("cert:root", EVERYTHING, "") + &grant("cert:me", EVERYTHING, &mine);
    let secured = SecuredServer::start(kafka, &grants).await;
    let both = v1::Open::default().with(|open| open.topics = Some(names(&[&mine, &secret])));
    let mut others = Vec::new();
    for open in [
        both.clone().in_group(&mine),
        both.clone().in_group(&secret),
        both,
        of_topic(&secret),
    ] {
        let is_grouped = open.membership.is_some();
        let session = Session::start(secured.named("root"), open, false)
            .ready()
            .await;
        if is_grouped {
            session.receives(4).await;
        }
        others.push(session);
    }

    let me = secured.named("me");
    let mut groups = GroupServiceClient::new(me.clone());
    let mut lag = LagServiceClient::new(me.clone());
    let mut topics = TopicServiceClient::new(me.clone());
    let mut seen = Vec::new();
    let mut see = |what: &dyn std::fmt::Debug| seen.push(format!("{what:?}"));
    see(&topics
        .list_topics(v1::ListTopicsRequest::default())
        .await
        .unwrap());
    let mut watch = topics
        .watch_topics(v1::WatchTopicsRequest::default())
        .await
        .unwrap()
        .into_inner();
    let first = watch.message().await;
    let second = watch.message().await;
    assert!(format!("{second:?}").contains("Synced"));
    see(&first);
    see(&groups
        .list_groups(v1::ListGroupsRequest::default())
        .await
        .unwrap());
    see(&groups
        .describe_group(v1::DescribeGroupRequest {
            group_id: mine.clone(),
        })
        .await
        .unwrap());
    let all = v1::GetLagRequest::default();
    eventually("it is sampled", async || {
        lag.get_lag(all.clone())
            .await
            .unwrap()
            .get_ref()
            .groups
            .len()
            == 1
    })
    .await;
    let report = lag.get_lag(all).await.unwrap().into_inner();
    assert_eq!(report.groups[0].total_lag, Some(2));
    see(&report);
    let mut watch = lag
        .watch_lag(v1::WatchLagRequest::default())
        .await
        .unwrap()
        .into_inner();
    let first = watch.message().await;
    let second = watch.message().await;
    assert!(format!("{second:?}").contains("Synced"));
    see(&first);
    let whole = v1::WatchOffsetsLogRequest {
        start: at(At::Earliest(true)),
        stop_at_end: true,
        groups: None,
    };
    let mut log = groups.watch_offsets_log(whole).await.unwrap().into_inner();
    let mut entries = Vec::new();
    while let Some(entry) = next_logged(&mut log).await.unwrap() {
        assert_eq!(entry.group_id, mine);
        entries.push(entry);
    }
    see(&entries);
    let listed = ConsumerServiceClient::new(me)
        .list_sessions(v1::ListSessionsRequest::default())
        .await;
    let sessions = listed.unwrap().into_inner().sessions;
    assert_eq!(
        Vec::from_iter(sessions.iter().map(|session| &*session.principal)),
        ["cert:root"; 2]
    );
    see(&sessions);
    for answer in seen {
        assert!(
            answer.contains(&mine) && !answer.contains(&secret),
            "{answer}"
        );
    }

    for session in others {
        session
            .ask(Command::Ack(v1::Ack {
                ids: Vec::new(),
                through: session.history().records.len() as u64,
                produce: Vec::new(),
            }))
            .await
            .unwrap();
        session.close().await;
    }
    let mut reset = resetting(&mine);
    reset.position = at(At::Earliest(true));
    groups.reset_offsets(reset).await.unwrap();
    assert_eq!(kafka.offsets(&mine).await, [0, 2]);
    let forget = v1::DeleteOffsetsRequest {
        group_id: mine.clone(),
        topics: Some(matching(".*")),
        dry_run: false,
    };
    groups.delete_offsets(forget).await.unwrap();
    assert_eq!(kafka.offsets(&mine).await, [2]);
    let mut everything = deleting(prefixed(""));
    everything.min_idle = millis(0);
    assert_eq!(
        groups
            .delete_groups(everything)
            .await
            .unwrap()
            .get_ref()
            .results
            .len(),
        1
    );
    assert_eq!(kafka.groups(&secret).await, [secret]);
}

#[tokio::test]
async fn a_session_is_held_to_its_topics_group_dead_letters_and_cap() {
    let kafka = Kafka::shared().await;
    let stem = unique("stem");
    let [mine, later, secret, hidden] =
        ["mine", "mine-later", "secret", "secret-later"].map(|suffix| format!("{stem}-{suffix}"));
    kafka.create(&mine, 1).await;
    kafka.create(&secret, 1).await;
    let secured = SecuredServer::start(
        kafka,
        &(grant("cert:me", "consume", &mine) + "max_sessions = 1"),
    )
    .await;
    let refusal = async |open| refused(Session::start(secured.named("me"), open, true).end().await);
    for open in [
        of_partitions(&secret, &[0]),
        of_topic(&mine).in_group(&secret),
        of_partitions(&mine, &[0]).in_group(&secret),
        of_topic(&mine).broadcast(&secret),
        of_topic(&mine).in_group(&mine).with_dead_letters(3, &later),
    ] {
        assert_eq!(refusal(open).await.1, "ACCESS_DENIED");
    }
    assert!(kafka.groups(&stem).await.is_empty());

    let session = Session::start(secured.named("me"), of_prefix("").broadcast(&mine), true)
        .ready()
        .await;
    assert_eq!(
        refusal(of_topic(&mine)).await,
        (Code::ResourceExhausted, "TOO_MANY_SESSIONS".into())
    );
    assert_eq!(
        session.resubscribe(of_topic(&secret)).await.unwrap_err(),
        "ACCESS_DENIED"
    );
    let as_glob =
        v1::Open::default().with(|open| open.topics = Some(matching(&format!("{stem}-s*"))));
    session.resubscribe(as_glob).await.unwrap();
    session.resubscribe(of_prefix(&stem)).await.unwrap();
    for topic in [&hidden, &later] {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 1).await;
    }
    session.receives(1).await;
    let history = session.close().await;
    assert_eq!(history.record_ids(), [(later, 0, 0)]);
    assert!(!format!("{:?}", history.events).contains(&hidden));
    assert!(history.notices("PATTERN_LOOKS_LIKE_GLOB").is_empty());
    Session::start(secured.named("me"), of_topic(&mine), true)
        .ready()
        .await;
}
