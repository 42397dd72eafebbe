//! Operators' pauses. Each commit has the last command for its group and the last for its partition.
//!
//! Invariant: a resume is stored too, so that a commit that nobody could rewrite cannot bring an
//! old pause back.

use std::sync::Arc;

use jiff::Timestamp;

/// Times are in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PauseChange {
    pub at_ms: i64,
    pub is_for_group: bool,
    /// Unset for a resume.
    pub pause: Option<Pause>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pause {
    pub caller: String,
    pub reason: String,
    pub end_ms: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pauses {
    pub group: Option<Arc<PauseChange>>,
    pub partition: Option<Arc<PauseChange>>,
}

impl Pause {
    /// As in "paused by ...".
    pub fn describe(&self) -> String {
        let end = (self.end_ms).and_then(|millis| Timestamp::from_millisecond(millis).ok());
        let end = end.map(|end| format!(" until {end:.0}"));
        let reason = (!self.reason.is_empty()).then(|| format!(": {:?}", self.reason));
        format!(
            "by {}{}{}",
            self.caller,
            end.unwrap_or_default(),
            reason.unwrap_or_default()
        )
    }
}

impl Pauses {
    /// Keeps the later change. Returns whether that is this one.
    pub fn merge(&mut self, change: &Arc<PauseChange>) -> bool {
        let known = match change.is_for_group {
            true => &mut self.group,
            false => &mut self.partition,
        };
        let is_later = known.as_ref() < Some(change);
        if is_later {
            *known = Some(change.clone());
        }
        is_later
    }

    pub fn with(mut self, change: Option<&Arc<PauseChange>>) -> Self {
        change.map(|change| self.merge(change));
        self
    }

    pub fn changes(&self) -> impl Iterator<Item = &Arc<PauseChange>> {
        self.group.iter().chain(&self.partition)
    }

    /// The last change that has not ended, if that is a pause.
    pub fn in_force(&self, now_ms: i64) -> Option<&Arc<PauseChange>> {
        let has_not_ended = |change: &&Arc<PauseChange>| {
            let end_ms = change.pause.as_ref().and_then(|pause| pause.end_ms);
            end_ms.is_none_or(|end| now_ms < end)
        };
        let last = self.changes().filter(has_not_ended).max();
        last.filter(|change| change.pause.is_some())
    }

    pub fn next_end_ms(&self, now_ms: i64) -> Option<i64> {
        let ends = self
            .changes()
            .filter_map(|change| change.pause.as_ref()?.end_ms);
        ends.filter(|&end| end > now_ms).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_change_counts_in_any_order_and_an_ended_pause_uncovers_the_other() {
        let change = |at_ms, is_for_group, end_ms: Option<Option<i64>>| {
            let pause = end_ms.map(|end_ms| Pause {
                caller: "a".into(),
                reason: String::new(),
                end_ms,
            });
            Arc::new(PauseChange {
                at_ms,
                is_for_group,
                pause,
            })
        };
        let of_partition = Pauses::default().with(Some(&change(1, false, Some(None))));
        let both = of_partition.with(Some(&change(2, true, Some(Some(50)))));
        let at = |pauses: &Pauses, now| pauses.in_force(now).map(|change| change.at_ms);
        assert_eq!([at(&both, 49), at(&both, 50)], [Some(2), Some(1)]);
        let mut resumed = both.with(Some(&change(3, true, None)));
        assert!(!resumed.merge(&change(2, true, Some(None))));
        assert_eq!(at(&resumed, 10), None);
    }
}
