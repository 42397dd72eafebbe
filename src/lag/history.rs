//! What is remembered of a group between samples, and how a new reading is judged by it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    ages::Answer,
    report::{Outlook, Row},
    status::{Fact, Finding, KEPT_SAMPLES, Point, Status, judge, rates},
    survey::{GroupReading, RowReading, Span},
};
use crate::model::{Partition, TopicId};

/// A session that commits without joining does so every 10 seconds.
const BEAT_MS: u32 = 12_000;

#[derive(Clone, Default)]
pub struct History {
    tracks: BTreeMap<Partition, Track>,
    pulse: Option<Pulse>,
}

#[derive(Clone, Copy)]
struct Pulse {
    beat: u64,
    since_ms: u32,
    has_changed: bool,
}

#[derive(Clone)]
struct Track {
    /// The log when this life of the topic was first seen.
    origin: Span,
    points: VecDeque<Point>,
    /// The group's members did not read its topic, the last time that showed.
    is_dropped: bool,
    has_had_owner: bool,
    /// From the first offset to the second, the log held no record.
    blank: Option<(i64, i64)>,
    last_known: Outlook,
}

/// What a reading is judged with.
pub struct Moment {
    pub at_ms: u32,
    pub wall_ms: i64,
    pub is_broadcast: bool,
    pub has_sweep_rule: bool,
}

/// What the rest of the group means for a row.
struct Context {
    has_commits: bool,
    /// What standing still means.
    still: Status,
    is_abandoned: bool,
}

impl History {
    /// Takes the reading in. `answers` has what is known of each row's first unread record.
    pub fn advance(
        &mut self,
        moment: &Moment,
        reading: GroupReading,
        answers: Vec<Option<Answer>>,
    ) -> Vec<Row> {
        let context = self.context(moment, &reading);
        let owned = reading.rows.iter().filter(|it| it.owner.is_some());
        let read_topics: BTreeSet<_> = owned.map(|it| it.partition.topic.clone()).collect();
        let mut before = std::mem::take(&mut self.tracks);
        let judge_row = |(row, answer): (RowReading, _)| {
            let old = before.remove(&row.partition);
            let mut track = match (old, &row.span) {
                (Some(old), Ok(span)) if !TopicId::differ(old.origin.topic_id, span.topic_id) => {
                    old
                }
                (_, Ok(span)) => Track::new(*span),
                (Some(old), Err(_)) => old,
                (None, Err(_)) => return Row::unknown(row, false, Outlook::default()),
            };
            if reading.is_settled {
                track.is_dropped = !read_topics.contains(&row.partition.topic);
            }
            track.has_had_owner |= row.owner.is_some();
            let row = track.advance(moment, &context, row, answer);
            self.tracks.insert(row.reading.partition.clone(), track);
            row
        };
        let rows = reading
            .rows
            .into_iter()
            .zip(answers)
            .map(judge_row)
            .collect();
        // A rebalance hides the partitions that are assigned and not committed.
        if !reading.is_settled && !reading.state.is_vacant() {
            self.tracks.append(&mut before);
        }
        rows
    }

    fn context(&mut self, moment: &Moment, reading: &GroupReading) -> Context {
        self.pulse = reading.beat.map(|beat| match self.pulse {
            Some(pulse) if pulse.beat == beat => pulse,
            before => Pulse {
                beat,
                since_ms: moment.at_ms,
                has_changed: before.is_some(),
            },
        });
        let is_alive = match self.pulse {
            _ if !reading.state.is_vacant() => Some(true),
            Some(it) if moment.at_ms.wrapping_sub(it.since_ms) < BEAT_MS => {
                it.has_changed.then_some(true)
            }
            _ => Some(false),
        };
        let is_abandoned = match is_alive {
            Some(true) => false,
            Some(false) => moment.is_broadcast || moment.has_sweep_rule,
            None => moment.has_sweep_rule,
        };
        Context {
            has_commits: reading.rows.iter().any(|it| it.committed.is_some()),
            still: match is_alive {
                Some(true) => Status::Stalled,
                _ if is_abandoned => Status::Abandoned,
                None if moment.is_broadcast => Status::Unknown,
                _ => Status::Stopped,
            },
            is_abandoned,
        }
    }
}

impl Track {
    fn new(origin: Span) -> Self {
        Self {
            origin,
            points: VecDeque::new(),
            is_dropped: false,
            has_had_owner: false,
            blank: None,
            last_known: Outlook::default(),
        }
    }

    fn advance(
        &mut self,
        moment: &Moment,
        context: &Context,
        reading: RowReading,
        answer: Option<Answer>,
    ) -> Row {
        let Ok(span) = reading.span.clone() else {
            return Row::unknown(reading, self.is_dropped, self.last_known);
        };
        self.remember(moment, &reading, &span, answer);
        // Most clients commit only partitions that gave them records, so a group that began at
        // the end has none for a quiet one.
        let owes_a_commit =
            self.has_had_owner && (!context.has_commits || span.end > self.origin.end);
        let is_ignored = self.is_dropped || reading.committed.is_none() && !owes_a_commit;
        let finding = judge(&self.points);
        let status = match finding {
            _ if self.is_dropped => Status::Ok,
            Finding::Fine => Status::Ok,
            _ if is_ignored => Status::Unknown,
            Finding::TooEarly | Finding::Doubtful => Status::Unknown,
            Finding::FallingBehind => Status::FallingBehind,
            Finding::Rewound => Status::Rewound,
            Finding::Still => context.still,
            Finding::DataLost if context.is_abandoned => Status::Abandoned,
            Finding::DataLost => Status::DataLost,
        };
        let time_lag = answer.and_then(|answer| match answer {
            Answer::NoneBefore(_) => Some(Duration::ZERO),
            Answer::Record(written) => {
                let age = moment.wall_ms.saturating_sub(written?);
                Some(Duration::from_millis(age.try_into().unwrap_or(0)))
            }
        });
        let has_moved = self.points.iter().rev().nth(1).map(|it| it.position)
            != self.points.back().map(|it| it.position);
        self.last_known = Outlook {
            status: (finding != Finding::Doubtful).then_some(status),
            time_lag: time_lag.or(self
                .last_known
                .time_lag
                .filter(|_| !has_moved || status != Status::Ok)),
        };
        Row {
            status,
            time_lag,
            is_ignored,
            last_known: self.last_known,
            rates: rates(&self.points),
            commit_ms: None,
            reading,
        }
    }

    fn remember(
        &mut self,
        moment: &Moment,
        reading: &RowReading,
        span: &Span,
        answer: Option<Answer>,
    ) {
        let (position, next) = (
            reading.resumes_at.unwrap_or(self.origin.first),
            reading.next(span),
        );
        let previous = self.points.back().filter(|it| it.position == position);
        let is_blank = self
            .blank
            .is_some_and(|(from, to)| from <= position && span.first <= to);
        let lost = match reading.resumes_at.map_or(0, |at| span.first - at) {
            ..=0 => Fact::No,
            _ if is_blank => Fact::No,
            1 if !previous.is_some_and(|it| it.waiting == Fact::Yes || it.lost == Fact::Yes) => {
                Fact::Perhaps
            }
            _ => Fact::Yes,
        };
        let waiting = match answer {
            Some(Answer::NoneBefore(_)) => Fact::No,
            None if span.stable_end - next == 1 => Fact::Perhaps,
            _ => Fact::Yes,
        };
        if waiting == Fact::No && lost == Fact::No {
            self.blank = Some((position, span.stable_end));
        }
        if self.points.len() == KEPT_SAMPLES {
            self.points.pop_front();
        } else {
            self.points.reserve_exact(1);
        }
        let (at_ms, stable_end) = (moment.at_ms, span.stable_end);
        self.points.push_back(Point {
            at_ms,
            position,
            stable_end,
            waiting,
            lost,
        });
    }
}
