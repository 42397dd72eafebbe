//! Holds the alerts that Prometheus raised against those that were wanted.

use itertools::Itertools;
use serde_json::Value;

use crate::{
    situations::{SITUATIONS, Want},
    stage::{END, ONSET, RESTART, Stage},
    support::*,
};

/// A scrape and an evaluation, of a second each, come between the monitor and its alert.
const PROMETHEUS_DELAY: u64 = 2;
/// Two of the rare committers' intervals.
const LEARNING: u64 = 65;

/// One alert, from when it fired until it last did, in seconds.
struct Alert {
    name: String,
    is_page: bool,
    from: u64,
    to: u64,
}

/// The seconds at which each series of the query had a value.
async fn history(
    stage: &Stage<'_>,
    prometheus: &Prometheus,
    query: &str,
) -> Vec<(Value, Vec<u64>)> {
    let began = stage.began_at.as_second();
    let [start, end] = [began, began + END as i64].map(|second| second.to_string());
    let series = prometheus
        .ask(
            &["range", "--step=1s", "--start", &start, "--end", &end],
            query,
        )
        .await;
    let seconds = |mut series: Value| {
        let points = series["values"].as_array().unwrap().iter();
        let seconds = points
            .map(|point| point[0].as_f64().unwrap() as u64 - began as u64)
            .collect();
        (series["metric"].take(), seconds)
    };
    series.into_iter().map(seconds).collect()
}

async fn alerts_of(stage: &Stage<'_>, prometheus: &Prometheus, group: &str) -> Vec<Alert> {
    let query = format!(r#"ALERTS{{alertstate="firing", group="{group}"}}"#);
    let mut alerts = Vec::new();
    for (labels, seconds) in history(stage, prometheus, &query).await {
        alerts.extend(seconds.chunk_by(|a, b| a + 1 == *b).map(|run| Alert {
            name: labels["alertname"].as_str().unwrap().into(),
            is_page: labels["severity"] == "critical",
            from: run[0],
            to: run[run.len() - 1],
        }));
    }
    alerts.sort_by_key(|alert| alert.from);
    alerts
}

/// Returns whether all was right.
pub async fn print(
    stage: &Stage<'_>,
    monitor: &Server,
    prometheus: &Prometheus,
    is_compacted: bool,
    title: &str,
) -> bool {
    let open = prometheus.alerts().await;
    let mut lines = vec![title.to_owned()];
    let (mut false_pages, mut missed_pages, mut wrong) = (0, 0, 0);
    for situation in SITUATIONS {
        let group = situation.group;
        let alerts = alerts_of(stage, prometheus, group).await;
        let pages = Vec::from_iter(alerts.iter().filter(|alert| alert.is_page));
        let details = open.iter().find(|alert| alert["labels"]["group"] == group);
        let details = details.map_or("", |alert| {
            alert["annotations"]["details"].as_str().unwrap()
        });
        let says = |cause: &str| {
            let parts = [
                &format!("Cause: {cause}."),
                "Worst partition: ",
                r#"Owner: "payments""#,
                "Next: ",
            ];
            parts.iter().all(|part| details.contains(part))
        };
        let is_learning =
            |start: u64| move |page: &&&Alert| (start..start + LEARNING).contains(&page.from);
        let (allowed_pages, is_right) = match (situation.want, &alerts[..]) {
            (Want::Quiet, _) => (0, alerts.is_empty()),
            (Want::QuietOnceLearnt, _) => {
                let starts = [Some(0), is_compacted.then_some(RESTART)]
                    .into_iter()
                    .flatten();
                let allowed = starts
                    .filter(|&start| pages.iter().find(is_learning(start)).is_some())
                    .count();
                (allowed, alerts.len() == allowed)
            }
            // It is the one incident that ends by itself.
            (Want::Ticket("rewind"), [only]) => {
                (0, only.name == "KafkaGroupRewound" && !only.is_page)
            }
            (Want::Ticket(cause), [only]) => (0, !only.is_page && says(cause)),
            (Want::Page(cause, within), [only]) => {
                let is_in_time = (ONSET..=ONSET + within + PROMETHEUS_DELAY).contains(&only.from);
                (1, only.is_page && is_in_time && says(cause))
            }
            (Want::Ticket(_), _) => (0, false),
            (Want::Page(..), _) => (pages.len(), false),
        };
        false_pages += pages.len().saturating_sub(allowed_pages);
        missed_pages += usize::from(matches!(situation.want, Want::Page(..)) && pages.is_empty());
        wrong += usize::from(!is_right);
        let shown = |alert: &Alert| {
            let kind = if alert.is_page { "page" } else { "ticket" };
            format!("{kind} {} {}..{}", alert.name, alert.from, alert.to)
        };
        let verdict = if is_right { "right" } else { "WRONG" };
        lines.push(format!(
            "  {verdict}  {group:<20} {}",
            alerts.iter().map(shown).join(", ")
        ));
        if !is_right || group == "hanging-transaction" {
            lines.push(format!("         {details}"));
        }
    }
    let mut limit = Process::start(&mut monitor.cli("lag future-stamps --max-time-lag 30s"));
    let code = limit.exit().await.code();
    let (seen, losses) = stage.losses.get();
    lines.push(format!(
        "  `lag future-stamps --max-time-lag 30s` exits with {code:?}"
    ));
    lines.push(format!(
        "  {seen} of {losses} losses to retention were reported"
    ));
    lines.push(format!(
        "  => {} situations: {false_pages} false pages, {missed_pages} missed, {wrong} wrong in any way",
        SITUATIONS.len()
    ));
    println!("\n{}", lines.join("\n"));
    wrong == 0 && seen == losses && code == Some(3)
}
