//! `topicwire lag`.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn the_worst_comes_first_and_limits_set_the_exit_code() {
    let (kafka, server, topic, prefix) = monitored(1, &[]).await;
    let hour_ago = jiff::Timestamp::now().as_millisecond() - 3_600_000;
    kafka
        .write(
            &topic,
            vec![json!({"size": 1, "timestamp": hour_ago}); 10],
            json!({}),
        )
        .await;
    let fine = format!("{prefix}-a");
    let behind = format!("{prefix}-b\u{1b}[2J");
    kafka.commit(&fine, &topic, 10, "").await;
    kafka.commit(&behind, &topic, 2, "").await;
    server
        .has_series(&["last_known_status", "stopped"], 1)
        .await;
    server
        .lag_when(&behind, |lag| lag.max_time_lag.is_some())
        .await;
    let run = async |words: &str| {
        let mut process = Process::start(&mut server.cli(words.trim()));
        (process.exit().await.code().unwrap(), process)
    };

    let (code, table) = run("lag").await;
    let rows = table.stdout();
    let cells = |row: usize| Vec::from_iter(rows[row].split_whitespace().skip(2).take(6)).join(" ");
    assert_eq!(
        (code, &*cells(0)),
        (
            0,
            "PARTITION CURRENT-OFFSET LOG-END-OFFSET LAG TIME-LAG STATUS"
        )
    );
    assert!(
        cells(1).starts_with("0 2 10 8 1h0") && cells(1).ends_with("stopped"),
        "{rows:?}"
    );
    assert_eq!(cells(2), "0 10 10 0 0s ok");
    assert!(!(rows.concat() + &table.stderr()).contains('\u{1b}'));
    let worst: Value = serde_json::from_str(&run("lag --format json").await.1.stdout()[0]).unwrap();
    assert_eq!(
        (&worst["group_id"], &worst["partitions"][0]["lag"]),
        (&json!(behind), &json!(8))
    );

    for (words, expected) in [
        ("--max-lag 8 --max-time-lag 2h".to_owned(), 0),
        ("--max-lag 7".into(), 3),
        ("--max-time-lag 59m".into(), 3),
        (format!("{fine} --max-lag 0 --max-time-lag 0s"), 0),
        (format!("{fine} missing --max-lag 100"), 4),
        (format!("{fine} --topic other --max-lag 100"), 4),
        ("--pattern nothing --max-time-lag 1h".into(), 4),
        ("missing".into(), 1),
    ] {
        assert_eq!(run(&format!("lag {words}")).await.0, expected, "{words}");
    }
    kafka.grow(&topic, 2).await;
    kafka.fill(&topic, [1], 1).await;
    assert_eq!(run(&format!("lag {fine} --max-lag 100")).await.0, 4);
    assert!(run("top").await.1.stderr().contains("needs a terminal"));
}
