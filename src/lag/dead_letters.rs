//! What share of a group's records its sessions have dead-lettered lately. No I/O.

use super::{collect::RowReading, evidence::SampleContext, status::Level, trend::STALL_SAMPLES};
use crate::model::{DeadLetterCount, TopicPartition};

/// The share is of about this many records, or of one sample's if those are more.
const RECORDS: f64 = 200.0;
const LEAST_FOR_AN_OUTAGE: f64 = 10.0;
/// For how many samples after the last dead letter there is trouble, and an outage.
const TROUBLE_SAMPLES: i64 = 30;
const OUTAGE_SAMPLES: i64 = 360;

#[derive(Clone, Default)]
pub struct DeadLetters {
    /// At the last sample: each partition's settled offsets, and its count.
    last: Vec<(TopicPartition, i64, Option<DeadLetterCount>)>,
    dead: f64,
    settled: f64,
    /// Since the first dead letter.
    samples: u32,
}

/// Of the recent records, rounded.
#[derive(Clone, Copy, Debug)]
pub struct DeadShare {
    pub dead: u64,
    pub settled: u64,
    pub level: Level,
}

impl DeadLetters {
    /// `history` is set while a commit counts dead letters.
    pub fn advance(
        history: &mut Option<Box<Self>>,
        context: &SampleContext,
        rows: &[RowReading],
    ) -> Option<DeadShare> {
        let counts = rows
            .iter()
            .filter_map(|row| row.progress().notes.dead_letters);
        let Some(last_ms) = counts.map(|count| count.last_ms).max() else {
            *history = None;
            return None;
        };
        let history = history.get_or_insert_default();
        history.add(rows);
        let samples_ago = context.wall_ms.saturating_sub(last_ms) / context.interval_ms;
        let is_flood = history.dead >= LEAST_FOR_AN_OUTAGE.max(history.settled / 2.0);
        let level = if is_flood && samples_ago < OUTAGE_SAMPLES {
            Level::Outage
        } else if samples_ago >= TROUBLE_SAMPLES {
            return None;
        } else if history.samples < STALL_SAMPLES {
            // If this is the start of an outage, that is the only alert.
            Level::Expected
        } else {
            Level::Trouble
        };
        Some(DeadShare {
            dead: history.dead.ceil().max(1.0) as u64,
            settled: history.settled.max(history.dead).ceil().max(1.0) as u64,
            level,
        })
    }

    fn add(&mut self, rows: &[RowReading]) {
        let scale = (RECORDS / self.dead.max(self.settled)).min(1.0);
        let (mut dead, mut settled) = (0.0, 0.0);
        let mut now = Vec::with_capacity(rows.len());
        for row in rows {
            let progress = row.progress();
            let count = progress.notes.dead_letters;
            let position = row.resumes_at.unwrap_or(0).saturating_add(progress.settled);
            let at = self
                .last
                .binary_search_by(|last| last.0.cmp(&row.partition));
            let (from, counted) = match (at.ok().map(|at| &self.last[at]), count) {
                (Some(&(_, from, before)), _) => (from, before),
                // Nothing says among how many records those of a retry partition were.
                (None, Some(count)) if !row.is_retry() => (count.first_offset, None),
                (None, _) => (position, count),
            };
            let is_same = |before: &DeadLetterCount| {
                Some(before.first_offset) == count.map(|now| now.first_offset)
            };
            let counted = counted.filter(is_same).map_or(0, |before| before.count);
            dead += f64::from(count.map_or(0, |now| now.count.saturating_sub(counted)));
            if !row.is_retry() {
                settled += position.saturating_sub(from).max(0) as f64;
            }
            now.push((row.partition.clone(), position, count));
        }
        self.last = now;
        self.dead = self.dead * scale + dead;
        self.settled = self.settled * scale + settled;
        self.samples = self.samples.saturating_add(1);
    }
}
