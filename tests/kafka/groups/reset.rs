//! ResetOffsets.

use serde_json::json;
use tonic::Code;

use crate::support::{
    v1::{ResetOffsetsRequest as Reset, position::At},
    *,
};

#[tokio::test]
async fn every_kind_of_reset_lands_inside_the_log_and_says_where() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let now = jiff::Timestamp::now().as_second();
    let stamped =
        (0..10).map(|minutes| json!({"size": 1, "timestamp": (now - 100 + minutes) * 1000}));
    kafka.write(&topic, stamped, json!({})).await;
    kafka.trim(&topic, 2).await;
    kafka.commit(&group, &topic, 5, "").await;

    let to = |place| Reset {
        position: at(place),
        ..resetting(&group)
    };
    let time = |seconds| to(At::Time(prost_types::Timestamp { seconds, nanos: 0 }));
    let by = |shift| Reset {
        shift_by: Some(shift),
        ..resetting(&group)
    };
    let exactly = |exact| Reset {
        offsets: vec![offset_in(&topic, 0, exact)],
        ..resetting(&group)
    };
    let mut old = 5;
    for (request, new, clamped) in [
        (to(At::Earliest(true)), 2, false),
        (to(At::Latest(true)), 10, false),
        (time(now - 96), 4, false),
        (time(now), 10, false),
        (by(-3), 7, false),
        (by(i64::MAX), 10, true),
        (by(i64::MIN), 2, true),
        (exactly(11), 10, true),
        (exactly(0), 2, true),
        (exactly(6), 6, false),
    ] {
        for (dry_run, stored) in [(true, old), (false, new)] {
            let changes = server
                .reset(Reset {
                    dry_run,
                    ..request.clone()
                })
                .await
                .unwrap();
            let told: Vec<_> = changes
                .iter()
                .map(|change| (change.old_offset, change.new_offset, change.clamped))
                .collect();
            assert_eq!(told, [(Some(old), Some(new), clamped)], "{request:?}");
            assert_eq!(kafka.offsets(&group).await, [stored]);
        }
        old = new;
    }
    let reader = server
        .worker(of_topic(&topic).in_group(&group).to_the_end())
        .await;
    assert_eq!(reader.finish().await.offsets(), [6, 7, 8, 9]);
}

#[tokio::test]
async fn a_group_is_reset_only_once_its_members_have_left() {
    for protocol in ["classic", "consumer"] {
        let (kafka, server, topic) = stage(2).await;
        let group = unique("group");
        kafka.fill(&topic, 0..2, 3).await;
        let member = kafka
            .join(
                &group,
                json!({"topic": topic, "settings": {"group.protocol": protocol}}),
            )
            .await;
        eventually("it has read all", async || member.seen().await.len() == 6).await;
        let request = Reset {
            position: at(At::Earliest(true)),
            partitions: listed(&topic, &[1]),
            ..resetting(&group)
        };
        server.only_plans(request.clone()).await;
        member.leave().await;
        eventually("it has left", async || kafka.has_no_members(&group).await).await;
        server.reset(request).await.unwrap();
        assert_eq!(kafka.offsets(&group).await, [3, 0]);
    }
}

#[tokio::test]
async fn a_restore_passes_over_what_no_longer_exists_and_says_so() {
    let (kafka, server, topic) = stage(3).await;
    let group = unique("group");
    kafka.fill(&topic, 0..3, 3).await;
    let of_an_earlier_topic = v1::PartitionOffset {
        topic_id: "AAAAAAAAAAAAAAAAAAAABw".into(),
        ..offset_in(&topic, 1, 2)
    };
    let offsets = vec![
        offset_in("gone", 0, 1),
        offset_in(&topic, 0, 2),
        of_an_earlier_topic,
        offset_in(&topic, 3, 1),
    ];
    let reasons = async |request| {
        let changes = server.reset(request).await.unwrap().into_iter();
        Vec::from_iter(changes.map(|change| change.problem.unwrap_or_default().reason))
    };
    let restored = reasons(Reset {
        offsets,
        ..resetting(&group)
    })
    .await;
    assert_eq!(
        restored,
        [
            "TOPIC_NOT_FOUND",
            "",
            "TOPIC_RECREATED",
            "PARTITION_NOT_FOUND"
        ]
    );
    let shift = Reset {
        shift_by: Some(-1),
        ..resetting(&group)
    };
    assert_eq!(
        reasons(shift.clone()).await,
        ["", "NO_COMMITTED_OFFSET", "NO_COMMITTED_OFFSET"]
    );

    let mistyped = Reset {
        topics: Some(names(&[&topic, "gone"])),
        ..shift
    };
    assert_eq!(refused(server.reset(mistyped).await).0, Code::NotFound);
    assert_eq!(kafka.offsets(&group).await, [1]);
}
