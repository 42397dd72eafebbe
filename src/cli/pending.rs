//! A pending record, as `groups skip` and `lag --explain` print it.

use serde_json::{Value, json};

use super::output::{Row, offset_json, offset_text, word};
use crate::api::v1;

fn state(pending: &v1::PendingRecord) -> String {
    word(pending.state().as_str_name(), "RECORD_STATE_")
}

pub fn fields(pending: &v1::PendingRecord) -> [(&'static str, String); 5] {
    let owner = pending.session.as_ref().map(|session| {
        let client = format!("{} {}", session.client_id, session.principal);
        format!(
            "session {} on {}, for {} at {}",
            session.session_id,
            session.replica,
            client.trim(),
            session.peer
        )
    });
    let last_nack = pending
        .last_nack_reason
        .lines()
        .next()
        .unwrap_or(match pending.attempts {
            0 => "",
            _ => "unknown: it had no reason, was in an earlier session, or needs the right to consume",
        });
    [
        (
            "Record",
            pending.record.as_ref().map(offset_text).unwrap_or_default(),
        ),
        ("State", state(pending)),
        ("Failed attempts", pending.attempts.to_string()),
        ("Last nack", last_nack.to_owned()),
        (
            "Owner",
            owner.unwrap_or("none: the group is stopped".into()),
        ),
    ]
}

pub fn json(pending: &v1::PendingRecord) -> Value {
    json!({
        "record": pending.record.as_ref().map(offset_json),
        "state": state(pending),
        "attempts": pending.attempts,
        "last_nack_reason": pending.last_nack_reason,
        "session": pending.session.as_ref().map(Row::json),
    })
}
