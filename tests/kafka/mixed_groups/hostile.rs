//! Another member's subscription or assignment may be any bytes, since Kafka does not check them.

use bytes::Bytes;
use futures_util::future::join_all;
use kafka_protocol::{
    messages::{
        ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
        consumer_protocol_assignment as assignment, consumer_protocol_subscription as subscription,
    },
    protocol::{Decodable, Encodable},
};
use tonic::Code;

use super::{CLASSIC, Client, Group, impostor::Impostor, shared_stage};
use crate::support::{v1::Assignor, *};

const VERSION: i16 = 3;

/// Neither a subscription nor an assignment.
const GARBAGE: [&[u8]; 4] = [
    b"\x00",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\x00\x03\x7f\xff\xff\xff\x00\x01a",
    b"\x00\x00\x00\x00\x00\x01\x00\x09cut",
];

const NO_SUCH_PARTITIONS: [i32; 5] = [-1, i32::MIN, 99, 99, i32::MAX];

fn versioned(message: impl Encodable) -> Bytes {
    let mut bytes = VERSION.to_be_bytes().to_vec();
    message.encode(&mut bytes, VERSION).unwrap();
    bytes.into()
}

/// It names only topics that do not exist, and claims partitions that `topic` does not have.
fn absurd_subscription(topic: &str) -> Bytes {
    let claim = subscription::TopicPartition::default()
        .with_topic(TopicName(topic.to_owned().into()))
        .with_partitions(NO_SUCH_PARTITIONS.into());
    let topics = ["", "no topic/\0", "missing", "missing"];
    versioned(
        ConsumerProtocolSubscription::default()
            .with_topics(topics.map(Into::into).into())
            .with_owned_partitions(vec![claim.clone(), claim])
            .with_generation_id(i32::MAX),
    )
}

fn empty_subscription() -> Bytes {
    versioned(ConsumerProtocolSubscription::default())
}

#[tokio::test]
async fn followers_that_send_garbage_get_nothing_and_the_others_everything() {
    let (kafka, server) = shared_stage().await;
    join_all(CLASSIC.map(async |assignor| {
        let mut group = Group::new(kafka, &server).await;
        let leader = group.add(Client::Topicwire(&server), assignor).await;
        group.settles().await;
        let others = [
            Bytes::new(),
            empty_subscription(),
            absurd_subscription(&group.id),
        ];
        let subscriptions = GARBAGE.map(Bytes::from).into_iter().chain(others);
        let join = |bytes| Impostor::join(&group, assignor, bytes, Bytes::new());
        let impostors = join_all(subscriptions.map(join)).await;
        group.bystanders = impostors.len();
        group.add(Client::Java, assignor).await;
        group.settles().await;
        group.is_led_by(&leader).await;
        for impostor in &impostors {
            let assigned =
                ConsumerProtocolAssignment::decode(&mut impostor.assigned().slice(2..), 0);
            assert_eq!(assigned.unwrap().assigned_partitions, []);
        }
        group.has_lost_nothing().await;
    }))
    .await;
}

#[tokio::test]
async fn a_leader_that_sends_garbage_ends_the_session_and_nothing_else() {
    let (kafka, server) = shared_stage().await;
    let assignor = Assignor::CooperativeSticky;
    let mut healthy = Group::new(kafka, &server).await;
    healthy.add(Client::Topicwire(&server), assignor).await;
    join_all(GARBAGE.map(async |garbage| {
        let group = Group::new(kafka, &server).await;
        let _leader = Impostor::join(&group, assignor, empty_subscription(), garbage.into()).await;
        let status = server.refusal(group.open(assignor, "")).await;
        assert_eq!(status.code(), Code::Unavailable, "{status}");
        let names = |word| status.message().contains(word);
        assert!(names("leader") && names("assignment"), "{status}");
    }))
    .await;
    healthy.settles().await;
    healthy.has_lost_nothing().await;
}

#[tokio::test]
async fn a_session_reads_what_exists_of_an_absurd_assignment() {
    let (kafka, server) = shared_stage().await;
    let group = Group::new(kafka, &server).await;
    let unasked = unique("topic");
    kafka.create(&unasked, 3).await;
    let given = [&group.id, &group.id, &unasked].map(|topic| {
        assignment::TopicPartition::default()
            .with_topic(TopicName(topic.clone().into()))
            .with_partitions([&NO_SUCH_PARTITIONS[..], &[2, 2]].concat())
    });
    let given = ConsumerProtocolAssignment::default().with_assigned_partitions(given.into());
    let assignor = Assignor::Range;
    let _leader = Impostor::join(&group, assignor, empty_subscription(), versioned(given)).await;
    let session = server.worker(group.open(assignor, "")).await;
    let history = session.receives(3).await;
    assert_eq!(history.owned(), [(group.id.clone(), 2)].into());
    assert_eq!(history.offsets()[..3], [0, 1, 2]);
    session.close().await;
}
