//! `Open.filter`.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{v1::position::At, *};

/// The numbers of the orders that `write_orders` wrote.
fn numbers(history: &History) -> Vec<usize> {
    let number = |record: &Value| header(record, "order").parse().unwrap();
    let mut numbers = Vec::from_iter(history.as_native().iter().map(number));
    numbers.sort_unstable();
    numbers
}

fn with_header(open: v1::Open, name: &str, values: &[&str]) -> v1::Open {
    open.filtered(|filter| {
        filter.headers.push(v1::HeaderCondition {
            name: name.into(),
            values: values.iter().map(ToString::to_string).collect(),
            ..Default::default()
        })
    })
}

#[tokio::test]
async fn each_kind_of_condition_selects_the_same_from_a_backlog_and_from_new_records() {
    const COUNT: usize = 6000;
    let (kafka, server, topic) = stage(3).await;
    let all = || of_topic(&topic).at_earliest();
    let prefixed = || all().filtered(|filter| filter.key_prefixes.push("customer-99".into()));
    type IsWanted = fn(usize) -> bool;
    let cases: [(v1::Open, IsWanted); _] = [
        (all().for_key("customer-7").for_key("customer-8"), |n| {
            [7, 8].contains(&(n % 997))
        }),
        (prefixed(), |n| n % 997 == 99 || n % 997 >= 990),
        (with_header(all(), "order", &["5", "5999"]), |n| {
            n == 5 || n == 5999
        }),
        (with_header(all(), "content-type", &[]), |_| true),
        (all().where_field("/customer", "customer-1"), |n| {
            n % 997 == 1
        }),
        (
            prefixed()
                .where_field("/order", "1096")
                .with(|open| open.text = true),
            |n| n == 1096,
        ),
    ];
    let live = join_all(cases.iter().map(|case| server.open(case.0.clone()))).await;
    kafka.write_orders(&topic, 0..COUNT).await;
    for ((open, is_wanted), live) in cases.into_iter().zip(live) {
        let expected = Vec::from_iter((0..COUNT).filter(|&number| is_wanted(number)));
        let is_at_end = |history: &History| {
            history
                .progress()
                .values()
                .map(|at| at.offset())
                .sum::<i64>()
                == COUNT as i64
        };
        assert_eq!(
            numbers(&live.until("Progress is at the end", is_at_end).await),
            expected
        );
        let history = server.open(open.to_the_end()).await.finish().await;
        assert!(is_at_end(&history));
        assert_eq!(numbers(&history), expected);
    }
}

#[tokio::test]
async fn a_commit_passes_what_does_not_match_and_waits_for_what_does() {
    let (kafka, mut server, topic) = stage(1).await;
    let group = unique("group");
    let open = of_topic(&topic).in_group(&group).for_key("customer-5");
    let first = server.open(open.clone()).await;
    kafka.write_orders(&topic, 0..3000).await;
    assert_eq!(first.receives(4).await.offsets(), [5, 1002, 1999, 2996]);
    first.ack([1, 3, 4]).await;
    first.close().await;
    assert_eq!(kafka.offsets(&group).await, [1002]);

    server
        .restart("TERM", kafka.write_orders(&topic, 3000..3500))
        .await;
    let second = server.worker(open).await;
    let commits = async |offset| kafka.offsets(&group).await == [offset];
    eventually("the backlog is committed", async || commits(3500).await).await;
    kafka.write_orders(&topic, 3500..3600).await;
    eventually("new records are committed", async || commits(3600).await).await;
    assert_eq!(second.close().await.offsets(), [1002]);
}

#[tokio::test]
async fn a_group_keeps_its_filter_until_a_session_replaces_it() {
    let (kafka, server, topic) = stage(2).await;
    let (group, native) = (unique("group"), unique("group"));
    let plain = || of_topic(&topic).in_group(&group);
    let replacing = |open: v1::Open| open.with(|open| open.replace_filter = true);
    let is_refused = async |open| {
        let status = server.refusal(open).await;
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::FailedPrecondition, "FILTER_CONFLICT")
        );
    };
    let first = server.worker(plain().for_key("a").for_key("b")).await;
    is_refused(plain()).await;
    is_refused(plain().for_key("a")).await;
    server
        .worker(plain().for_key("b").for_key("a"))
        .await
        .close()
        .await;
    first.close().await;

    let mut reset = resetting(&group);
    reset.position = at(At::Earliest(true));
    server.reset(reset).await.unwrap();
    is_refused(plain()).await;
    is_refused(of_partitions(&topic, &[1]).in_group(&group)).await;

    let replacer = server.worker(replacing(plain().for_key("c"))).await;
    replacer.owns(2).await;
    replacer.close().await;
    is_refused(plain().for_key("a").for_key("b")).await;
    server.worker(plain().for_key("c")).await.close().await;

    kafka.commit(&native, &topic, 0, "").await;
    is_refused(of_topic(&topic).in_group(&native).for_key("a")).await;
}

#[tokio::test]
async fn a_filtered_group_goes_on_after_a_native_commit_if_it_is_known_to_have_had_the_filter() {
    let (kafka, mut server, topic) = stage(1).await;
    let group = unique("group");
    let open = |key| of_topic(&topic).in_group(&group).for_key(key).to_the_end();
    let is_refused = async |server: &Server, open| {
        assert_eq!(reason(&server.refusal(open).await), "FILTER_CONFLICT");
    };
    let goes_on = async |server: &Server| {
        let history = server.worker(open("customer-5")).await.finish().await;
        assert_eq!(history.notices("NATIVE_CONSUMER").len(), 1);
        history.offsets()
    };
    server.worker(open("customer-5")).await.finish().await;
    kafka.write_orders(&topic, 0..3000).await;

    // Only the offsets log still shows the filter, and further back than the first look goes.
    let native = async {
        for _ in 0..300 {
            kafka.commit(&group, &topic, 1000, "").await;
        }
    };
    server.restart("TERM", native).await;
    server.ready().await;
    is_refused(&server, open("customer-6")).await;
    assert_eq!(goes_on(&server).await, [1002, 1999, 2996]);
    is_refused(&server, of_topic(&topic).in_group(&group)).await;

    // An undo of a native commit brings the filter back with the offset.
    kafka.commit(&group, &topic, 0, "").await;
    server
        .run(&format!("groups undo {group} --execute"))
        .await
        .unwrap();
    is_refused(&server, of_topic(&topic).in_group(&group)).await;

    // A reset after a native commit has no filter to keep.
    kafka.commit(&group, &topic, 2000, "").await;
    let reset = format!("groups reset {group} --to 1500 --execute");
    server.run(&reset).await.unwrap();
    assert_eq!(goes_on(&server).await, [1999, 2996]);

    let delete = format!("groups delete {group} --execute");
    server.run(&delete).await.unwrap();
    kafka.commit(&group, &topic, 0, "").await;
    is_refused(&server, open("customer-5")).await;

    let replacing = |open: v1::Open| open.with(|open| open.replace_filter = true);
    let unfiltered = of_topic(&topic).in_group(&group).to_the_end();
    for open in [open("customer-5"), unfiltered] {
        server.worker(replacing(open)).await.finish().await;
    }
    kafka.commit(&group, &topic, 0, "").await;
    is_refused(&server, open("customer-5")).await;
}

#[tokio::test]
async fn a_filtered_group_with_a_retry_topic_goes_on_after_a_native_reset_of_all_its_topics() {
    let (kafka, server, topic) = stage(1).await;
    let retries = unique("retries");
    let open = of_topic(&topic).in_group(&topic).for_key("a");
    let open = open.with_retry_topic(&retries).with_backoff(&[1000]);
    let first = server.worker(open.clone()).await;
    first.owns(2).await;
    first.close().await;
    for reset in [&topic, &retries] {
        kafka.commit(&topic, reset, 0, "").await;
    }
    let second = server.worker(open).await;
    second.owns(2).await;
    let record = text_record(0, "a", "v");
    kafka.write(&topic, [record], json!({})).await;
    assert_eq!(second.receives(1).await.offsets(), [0]);
}

#[tokio::test]
async fn a_filtered_member_outlasts_a_native_one_and_a_stray_one_takes_no_part_of_a_native_group() {
    let (kafka, server, topic) = stage(2).await;
    let [group, native_group] = ["group", "native"].map(unique);
    let open = of_topic(&topic).in_group_by(&group, v1::Assignor::Range);
    let worker = server.worker(open.for_key("a")).await;
    worker.owns(2).await;
    let native = kafka.join(&group, json!({"topic": topic})).await;
    kafka.stabilizes_at(&group, &[1, 1]).await;
    kafka.fill(&topic, 0..2, 1).await;
    eventually("it has read", async || !native.seen().await.is_empty()).await;
    native.leave().await;
    worker.notice("NATIVE_CONSUMER").await;
    let records = [0, 1].map(|partition| text_record(partition, "a", "v"));
    kafka.write(&topic, records, json!({})).await;
    assert_eq!(worker.receives(2).await.offsets(), [1, 1]);

    // Its commit for partition 1 would pass for the group's filter.
    kafka.commit(&native_group, &topic, 0, "").await;
    let stray = of_partitions(&topic, &[1]).in_group(&native_group);
    let refusal = server.refusal(stray.for_key("a")).await;
    assert_eq!(reason(&refusal), "FILTER_CONFLICT");
}

#[tokio::test]
async fn members_that_opened_before_their_topic_existed_do_not_both_go_on() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let (topic, group) = (unique("topic"), unique("group"));
    let open = |key| of_prefix(&topic).in_group(&group).for_key(key);
    let members = [
        server.worker(open("a")).await,
        server.worker(open("b")).await,
    ];
    kafka.create(&topic, 4).await;
    let end = || members.iter().find_map(|member| member.history().end);
    eventually("one has ended", async || end().is_some()).await;
    assert_eq!(reason(&end().unwrap().unwrap_err()), "FILTER_CONFLICT");
}

#[tokio::test]
async fn a_condition_on_fields_drops_no_value_that_is_not_json() {
    let (kafka, server, topic) = stage(1).await;
    let values: [&[u8]; 4] = [
        br#"{"a":1}"#,
        br#"{"a":2}"#,
        br#"{"a":2"#,
        b"\0\0\0\0\x01\xff",
    ];
    let records = values.map(|value| text_record(0, "k", value));
    kafka
        .write(
            &topic,
            records.into_iter().chain([json!({"key": base64("k")})]),
            json!({}),
        )
        .await;
    for (passes_tombstones, expected) in [(false, &[0, 2, 3][..]), (true, &[0, 2, 3, 4])] {
        let open = of_topic(&topic)
            .in_group(&unique("group"))
            .where_field("/a", "1");
        let open = open.filtered(|filter| filter.pass_tombstones = passes_tombstones);
        let history = server.worker(open.to_the_end()).await.finish().await;
        assert_eq!(history.offsets(), expected);
        let problem = |at: usize| history.records[at].1.value_decoding.clone()?.problem;
        assert!(problem(0).is_none() && problem(1).unwrap().reason == "UNDECODABLE");
        assert_eq!(history.as_native()[2]["value"], base64(values[3]));
    }
    let cache = of_topic(&topic).broadcast(&topic).where_field("/a", "1");
    let history = server.worker(cache.to_the_end()).await.finish().await;
    assert_eq!(history.offsets(), [0, 2, 3, 4]);
}

#[tokio::test]
async fn sessions_with_a_key_each_share_one_fetch_and_resume_from_their_progress() {
    let (kafka, server, topic) = stage(1).await;
    let open = |customer| of_topic(&topic).for_key(&format!("customer-{customer}"));
    let sessions = join_all((0..100).map(|customer| server.open(open(customer)))).await;
    kafka.write_orders(&topic, 0..2000).await;
    for (customer, session) in (0..).zip(&sessions) {
        let expected = Vec::from_iter((customer..2000).step_by(997));
        assert_eq!(session.receives(expected.len()).await.offsets(), expected);
    }
    let shared = kafka.bytes_out(&topic).await;
    assert_eq!(server.handovers().await.0, 0);
    assert!(
        shared
            < 2 * std::fs::metadata(kafka.nodes[0].segment(&topic))
                .unwrap()
                .len()
    );

    kafka.write_orders(&topic, 2500..2600).await;
    let is_at_end = |history: &History| {
        history
            .progress()
            .get(&0)
            .is_some_and(|at| at.offset() == 2100)
    };
    let position = sessions[0]
        .until("Progress is at the end", is_at_end)
        .await
        .progress()[&0]
        .clone();
    kafka.write_orders(&topic, 997..998).await;
    let resumed = open(0)
        .to_the_end()
        .with(|open| open.start_offsets = vec![position]);
    assert_eq!(server.open(resumed).await.finish().await.offsets(), [2100]);

    kafka.write_orders(&topic, 2500..2600).await;
    sessions[1]
        .ask(Command::CatchUp(v1::CatchUp::default()))
        .await
        .unwrap();
    let caught_up = |history: &History| {
        history
            .pick(|event| matches!(event, Event::CaughtUp(_)).then_some(()))
            .len()
            == 2
    };
    assert_eq!(
        sessions[1]
            .until("CaughtUp again", caught_up)
            .await
            .progress()[&0]
            .offset(),
        2201
    );
}

#[tokio::test]
async fn a_filter_that_is_empty_or_past_a_limit_is_refused_by_its_field() {
    let (_, server, topic) = stage(1).await;
    let open = || of_topic(&topic);
    let many = BTreeSet::from_iter((0..10_001).map(|key| key.to_string()));
    for (open, field) in [
        (open().filtered(|_| {}), "open.filter: it has no condition"),
        (
            open().filtered(|filter| filter.keys.extend(many)),
            "open.filter.keys",
        ),
        (
            open().where_field("customer.id", "1"),
            "begins with a slash",
        ),
        (open().where_field(&"/a".repeat(33), "1"), "32 steps"),
        (with_header(open(), "", &[]), "open.filter.headers.name"),
        (
            open().with(|open| open.replace_filter = true),
            "needs `group`",
        ),
    ] {
        let status = server.refusal(open).await;
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(field),
            "{status}"
        );
    }
}
