//! `topicwire lag --explain`.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::{
    format::{age, cause, owner, status, total},
    table::group_json,
};
use crate::{
    api::v1,
    cli::{
        client::{Operator, answer},
        output::{Format, number, pause_text, print_fields, print_json, remark_on},
        pending,
    },
};

pub async fn run(mut client: Operator, group_id: String, format: Format) -> anyhow::Result<()> {
    let response = answer(client.explain_lag(v1::ExplainLagRequest { group_id })).await?;
    let lag = response.lag.unwrap_or_default();
    remark_on(&response.problems);
    if format == Format::Json {
        let steps = (response.next_steps.iter())
            .map(|step| json!({"purpose": step.purpose, "command": step.command}));
        let mut json = group_json(&lag);
        json["pending"] = response.pending.as_ref().map(pending::json).into();
        json["next_steps"] = steps.collect::<Value>();
        return Ok(print_json(&json)?);
    }
    let mut fields = vec![
        ("Group", lag.group_id.clone()),
        ("Members", number(lag.member_count)),
        ("Lag", total(&lag)),
        (
            "Status",
            format!("{}. {}", status(lag.status()), lag.explanation),
        ),
        ("Cause", cause(lag.cause())),
        ("Team", owner(&lag).to_owned()),
        ("Runbook", lag.rule.clone().unwrap_or_default().runbook),
    ];
    if let Some(row) = lag.partitions.first() {
        let (committed, end) = (number(row.committed_offset), number(row.log_end_offset));
        fields.extend([
            (
                "Partition",
                format!(
                    "{}:{}, committed at {committed} of {end}",
                    row.topic,
                    row.partition()
                ),
            ),
            (
                "Stuck for",
                row.stuck_for
                    .map(|span| age(Some(span)))
                    .unwrap_or_default(),
            ),
            (
                "Paused",
                row.pause.as_ref().map(pause_text).unwrap_or_default(),
            ),
        ]);
        match &response.pending {
            Some(record) => fields.extend(pending::fields(record)),
            None if row.member_id.is_empty() => fields.push(("Owner", "none".into())),
            None => fields.push((
                "Owner",
                format!(
                    "{} at {}, which is no session of this fleet",
                    row.client_id, row.host
                ),
            )),
        }
    }
    print_fields(&fields)?;
    if !response.next_steps.is_empty() {
        writeln!(
            io::stdout(),
            "\nA command that changes something shows its plan, and acts with --execute."
        )?;
        let steps = response
            .next_steps
            .iter()
            .map(|step| (&*step.purpose, step.command.clone()));
        print_fields(&Vec::from_iter(steps))?;
    }
    Ok(())
}
