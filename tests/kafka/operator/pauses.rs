//! `groups pause` and `resume`.

use super::{Stage, says};
use crate::support::*;

async fn is_told(session: &Session, reason: &str, count: usize) -> History {
    session
        .until(reason, |history| history.notices(reason).len() >= count)
        .await
}

#[tokio::test]
async fn a_groups_pause_outlasts_restarts_seeks_and_resets_and_covers_new_partitions() {
    let mut stage = Stage::new(1).await;
    let open = of_prefix(&stage.topic).in_group(&stage.group).at_earliest();
    stage.kafka.fill(&stage.topic, [0], 3).await;
    let session = stage.owner.worker(open.clone()).await;
    stage.commits(&[3]).await;
    says(
        stage.run("groups pause GROUP").await.unwrap(),
        &["not paused", "nothing was changed"],
    );
    assert_eq!(stage.other.describe(&stage.group).await.unwrap().pauses, []);
    stage
        .run("groups pause GROUP --reason migration --execute")
        .await
        .unwrap();
    says(
        session
            .notice("PAUSED_BY_OPERATOR")
            .await
            .problem
            .unwrap()
            .message,
        &["anonymous", "migration"],
    );
    let seek = v1::Seek {
        offsets: vec![offset_in(&stage.topic, 0, 1)],
        resume: true,
        ..Default::default()
    };
    session.ask(Command::Seek(seek)).await.unwrap();
    session.ask(resume(Vec::new())).await.unwrap();
    stage.kafka.fill(&stage.topic, [0], 2).await;
    let lag = stage
        .other
        .has_cause(&stage.group, v1::LagCause::Paused)
        .await;
    assert_eq!((lag.status(), lag.severity), (LagStatus::Ok, 0));

    stage.owner.restart("TERM", async {}).await;
    assert_eq!(session.history().records.len(), 3);
    stage
        .run("groups reset GROUP --to 0 --execute")
        .await
        .unwrap();
    stage.run("groups undo GROUP --execute").await.unwrap();
    says(
        stage.run("groups describe GROUP").await.unwrap(),
        &["by anonymous", "migration"],
    );
    let later = format!("{}-later", stage.topic);
    stage.kafka.create(&later, 1).await;
    stage.kafka.fill(&later, [0], 1).await;
    // This session has no partition whose own commit has the pause.
    let session = stage
        .owner
        .worker(of_topic(&later).in_group(&stage.group))
        .await;
    is_told(&session, "PAUSED_BY_OPERATOR", 1).await;
    session.resubscribe(open).await.unwrap();
    is_told(&session, "PAUSED_BY_OPERATOR", 2).await;
    // Long enough for a stall to have shown.
    let is_long = |lag: &v1::GroupLag| {
        lag.partitions
            .iter()
            .all(|row| seconds(row.stuck_for) >= Some(4.0))
    };
    let lag = stage.other.lag_when(&stage.group, is_long).await;
    assert_eq!(
        (lag.cause(), lag.severity, session.history().records.len()),
        (v1::LagCause::Paused, 0, 0)
    );
    says(
        stage.run("lag GROUP --explain").await.unwrap(),
        &["migration", "groups resume"],
    );

    stage.run("groups resume GROUP --execute").await.unwrap();
    stage.commits(&[5, 1]).await;
    assert_eq!(session.history().records.len(), 5);
}

#[tokio::test]
async fn a_partitions_pause_ends_by_itself_and_holds_up_no_other() {
    let stage = Stage::new(2).await;
    let session = stage
        .owner
        .worker(
            of_partitions(&stage.topic, &[0, 1])
                .in_group(&stage.group)
                .at_earliest(),
        )
        .await;
    stage.commits(&[0, 0]).await;
    stage
        .run("groups pause GROUP --topic TOPIC --partition 0 --execute")
        .await
        .unwrap();
    stage.kafka.fill(&stage.topic, [0, 1], 2).await;
    stage.commits(&[0, 2]).await;
    let began = std::time::Instant::now();
    stage
        .run("groups pause GROUP --topic TOPIC --for 2s --execute")
        .await
        .unwrap();
    session.receives(4).await;
    assert!(began.elapsed().as_secs() >= 2);
    is_told(&session, "RESUMED_BY_OPERATOR", 2).await;
    says(
        stage
            .run("groups pause GROUP --topic nothing-of-the-kind --execute")
            .await
            .unwrap_err(),
        &["does not exist"],
    );
}

#[tokio::test]
async fn a_resume_is_not_undone_by_a_commit_that_could_not_be_rewritten() {
    let stage = Stage::new(1).await;
    let left = stage.new_topic("left").await;
    let both = stage
        .open()
        .with(|open| open.topics = Some(names(&[&stage.topic, &left])));
    stage.owner.worker(both.clone()).await.close().await;
    eventually("it has left", async || {
        stage.kafka.has_no_members(&stage.group).await
    })
    .await;
    stage.run("groups pause GROUP --execute").await.unwrap();
    let session = stage.owner.worker(stage.open()).await;
    is_told(&session, "PAUSED_BY_OPERATOR", 1).await;
    stage.run("groups resume GROUP --execute").await.unwrap();
    session.close().await;
    stage.kafka.fill(&left, [0], 2).await;
    stage
        .owner
        .worker(both.with(|open| open.topics = Some(names(&[&left]))))
        .await
        .receives(2)
        .await;
}
