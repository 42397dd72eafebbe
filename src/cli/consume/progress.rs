//! Follows how far `consume` has got: for opening again, and for the bar of a search.

use std::collections::BTreeMap;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::api::v1;
use crate::model::packed::PackedRecord;

const TEMPLATE: &str = "{wide_bar} {percent}% of {human_len} offsets, {msg}, {eta} left";

pub struct Progress {
    /// The next record to write, by partition. Unset until the first Assigned.
    positions: Option<BTreeMap<(String, i32), v1::PartitionOffset>>,
    passed_offsets: u64,
    pub written: u64,
    /// It shows only on a terminal, and only once the server has said how much is left.
    bar: Option<ProgressBar>,
    has_end: bool,
}

impl Progress {
    pub fn new(has_end: bool) -> Self {
        Self {
            positions: None,
            passed_offsets: 0,
            written: 0,
            bar: None,
            has_end,
        }
    }

    pub fn positions(&self) -> Option<Vec<v1::PartitionOffset>> {
        Some(self.positions.as_ref()?.values().cloned().collect())
    }

    pub fn on_assigned(&mut self, assigned: v1::Assigned) {
        let keyed = |at: v1::PartitionOffset| ((at.topic.clone(), at.partition()), at);
        let positions = self.positions.get_or_insert_default();
        positions.extend(assigned.partitions.into_iter().map(keyed));
    }

    pub fn on_removed(&mut self, topics: &[String]) {
        if let Some(positions) = &mut self.positions {
            positions.retain(|(topic, _), _| !topics.contains(topic));
        }
    }

    pub fn on_written(&mut self, batch: &v1::Batch, records: &[PackedRecord]) {
        self.written += records.len() as u64;
        if let Some(last) = records.last() {
            let partition = (batch.topic.clone(), batch.partition());
            self.advance(&partition, last.offset + 1, batch.leader_epoch);
        }
    }

    pub fn on_progress(&mut self, progress: v1::Progress) {
        for at in progress.positions {
            self.advance(
                &(at.topic.clone(), at.partition()),
                at.offset(),
                at.leader_epoch,
            );
        }
        if !self.has_end {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template(TEMPLATE).unwrap_or(ProgressStyle::default_bar());
            let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
            bar.with_style(style).with_finish(ProgressFinish::AndClear)
        });
        bar.update(|state| {
            state.set_len(self.passed_offsets + progress.remaining.unsigned_abs());
            state.set_pos(self.passed_offsets);
        });
        bar.set_message(format!("{} found", self.written));
    }

    fn advance(&mut self, partition: &(String, i32), offset: i64, leader_epoch: Option<i32>) {
        if let Some(position) = (self.positions.as_mut()).and_then(|all| all.get_mut(partition)) {
            self.passed_offsets += u64::try_from(offset - position.offset()).unwrap_or(0);
            position.offset = Some(offset);
            position.leader_epoch = leader_epoch;
        }
    }

    /// Takes the bar off the terminal meanwhile, so that other output has lines of its own.
    pub fn without_bar<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// What a search has come to.
    pub fn summary(&self) -> String {
        let count = self.written;
        let plural = if count == 1 { "" } else { "s" };
        format!(
            "found {count} record{plural} in {} offsets",
            self.passed_offsets
        )
    }
}
