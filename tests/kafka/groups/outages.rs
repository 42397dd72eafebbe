//! Every group call, while brokers die and coordinators move.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use serde_json::json;
use tonic::{Code, Request, Status};

use crate::support::{v1::position::At, *};

const GROUPS: usize = 6;

fn within<T>(seconds: u64, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(Duration::from_secs(seconds));
    request
}

/// Makes each call once, for a group of its own, and fails on an error that no outage explains.
/// Returns how many of the seven were answered.
async fn every_call(server: &Server, number: usize, seconds: u64) -> usize {
    let group_id = format!("group{number}");
    let mut client = server.groups();
    let group = || group_id.clone();
    let reset = v1::ResetOffsetsRequest {
        position: at(At::Earliest(true)),
        topics: Some(names(&["orders", "refunds"])),
        ..resetting(&group_id)
    };
    let forget = v1::DeleteOffsetsRequest {
        group_id: group(),
        topics: Some(names(&["refunds"])),
        dry_run: false,
    };
    let watch = v1::WatchOffsetsLogRequest {
        groups: ids(&[&group_id]),
        ..Default::default()
    };
    let delete = v1::DeleteGroupsRequest {
        min_idle: millis(1),
        ..deleting(ids(&[&group_id]))
    };
    let answers: [Result<(), Status>; 7] = [
        client.reset_offsets(within(seconds, reset)).await.map(drop),
        client
            .describe_group(within(
                seconds,
                v1::DescribeGroupRequest { group_id: group() },
            ))
            .await
            .map(drop),
        client
            .delete_offsets(within(seconds, forget))
            .await
            .map(drop),
        client
            .list_groups(within(seconds, Default::default()))
            .await
            .map(drop),
        client
            .locate_group(within(
                seconds,
                v1::LocateGroupRequest { group_id: group() },
            ))
            .await
            .map(drop),
        client
            .watch_offsets_log(within(seconds, watch))
            .await
            .map(drop),
        client
            .delete_groups(within(seconds, delete))
            .await
            .map(drop),
    ];
    for status in answers.iter().filter_map(|answer| answer.as_ref().err()) {
        // The reset may not have made the group. And a new coordinator answers as of its high
        // watermark, which for a moment can be from before that reset.
        let is_fair = matches!(status.code(), Code::Unavailable | Code::NotFound);
        assert!(is_fair, "{status:?}");
    }
    answers.iter().flatten().count()
}

/// Keeps every call going while `faults` run. They get a way to wait for a round without errors.
async fn through(server: &Server, faults: impl AsyncFnOnce(&dyn Fn() -> Recovered)) {
    let rounds = std::rc::Rc::new([const { Cell::new(0) }; GROUPS]);
    let call = async |number: usize| loop {
        let was_clean = every_call(server, number, 5).await == 7;
        rounds[number].update(|count| count + usize::from(was_clean));
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    let recovered = || -> Recovered {
        let before = rounds.each_ref().map(Cell::get);
        let rounds = rounds.clone();
        // The first round to end may have begun before the fault.
        let has_more = move || {
            rounds
                .iter()
                .zip(before)
                .all(|(now, before)| now.get() > before + 1)
        };
        Box::pin(eventually("every call works", async move || has_more()))
    };
    tokio::select! {
        () = faults(&recovered) => {}
        _ = join_all((0..GROUPS).map(call)) => {}
    }
}

type Recovered = futures_util::future::LocalBoxFuture<'static, ()>;

async fn serve(kafka: &Kafka) -> Server {
    kafka.create("orders", 3).await;
    kafka.create("refunds", 1).await;
    Server::start(kafka).await
}

#[tokio::test]
async fn every_call_is_unavailable_in_time_while_the_broker_is_dead_and_then_works() {
    let mut kafka = Kafka::start(&[]).await;
    let server = serve(&kafka).await;
    through(&server, async |recovered| {
        recovered().await;
        kafka.stop("KILL").await;
        // A late answer would be CANCELLED, which `every_call` does not accept.
        assert_eq!(every_call(&server, GROUPS, 2).await, 0);
        assert_eq!(
            refused(server.describe("group0").await).0,
            Code::Unavailable
        );
        kafka.resume().await;
        recovered().await;
    })
    .await;
}

#[tokio::test]
async fn every_call_follows_its_coordinator_round_a_cluster() {
    let mut kafka = Kafka::cluster().await;
    let server = serve(&kafka).await;
    let coordinator = async || server.locate("group0").await.ok()?.coordinator_id;
    kafka.commit("kept", "orders", 0, "").await;
    through(&server, async |recovered| {
        recovered().await;
        let first = coordinator().await.unwrap();
        kafka.nodes[first as usize - 1].stop("KILL").await;
        eventually("it has moved", async || {
            coordinator().await.is_some_and(|current| current != first)
        })
        .await;
        recovered().await;

        // This time the old coordinator stays up, and only says that it is one no longer.
        kafka.resume().await;
        eventually("it has moved back", async || {
            kafka.ask(json!({"op": "elect"})).await;
            let ours = server
                .groups()
                .list_groups(v1::ListGroupsRequest::default())
                .await;
            let listed = ours.into_iter().flat_map(|page| page.into_inner().groups);
            assert!(listed.filter(|group| group.group_id == "kept").count() <= 1);
            coordinator().await == Some(first)
        })
        .await;
        recovered().await;
    })
    .await;
    assert_eq!(server.describe("kept").await.unwrap().committed.len(), 1);
}

#[tokio::test]
async fn a_reset_that_is_stored_but_answered_with_a_timeout_says_that_it_may_be_stored() {
    const OFFSET_COMMIT: i16 = 8;
    const REQUEST_TIMED_OUT: u8 = 7;
    let (kafka, proxy) = Kafka::behind_proxy().await;
    let server = Server::serving(&["--bootstrap-server", &proxy.address]).await;
    server.ready().await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 10).await;
    kafka.commit("billing", "orders", 2, "").await;
    proxy.edit_replies(|reply| {
        if reply.api_key == OFFSET_COMMIT {
            // Three counts of tagged fields follow the one partition's error code.
            let at = reply.body.len() - 4;
            reply.body[at] = REQUEST_TIMED_OUT;
        }
    });
    let shift = v1::ResetOffsetsRequest {
        shift_by: Some(3),
        ..resetting("billing")
    };
    let answer = server.groups().reset_offsets(within(5, shift)).await;
    let status = answer.unwrap_err();
    assert!(status.message().contains("may be stored"), "{status}");
    assert_eq!(kafka.offsets("billing").await, [5]);
}
