//! Operators' pauses as words of a commit's metadata.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use itertools::Itertools;

use crate::model::{Pause, PauseChange};

pub const GROUP: &str = "pause=";
pub const PARTITION: &str = "partition_pause=";

pub fn word(change: &PauseChange) -> String {
    let name = if change.is_for_group {
        GROUP
    } else {
        PARTITION
    };
    let details = change.pause.as_ref().map(|pause| {
        let [caller, reason] =
            [&pause.caller, &pause.reason].map(|text| URL_SAFE_NO_PAD.encode(text));
        format!(":{}:{caller}:{reason}", pause.end_ms.iter().join(""))
    });
    format!("{name}{}{}", change.at_ms, details.unwrap_or_default())
}

pub fn read(value: &str, is_for_group: bool) -> Option<Arc<PauseChange>> {
    let text = |encoded| String::from_utf8(URL_SAFE_NO_PAD.decode(encoded).ok()?).ok();
    let mut parts = value.split(':');
    let at_ms = parts.next()?.parse().ok()?;
    let pause = parts
        .next_tuple()
        .map(|(end, caller, reason): (&str, _, _)| Pause {
            end_ms: end.parse().ok(),
            caller: text(caller).unwrap_or_default(),
            reason: text(reason).unwrap_or_default(),
        });
    Some(Arc::new(PauseChange {
        at_ms,
        is_for_group,
        pause,
    }))
}
