//! What `top` knows, and where its cursor is.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use itertools::Itertools;
use tokio::time::Instant;

use crate::{
    api::v1::{self, watch_lag_response::Event},
    cli::lag::format::{cause, owner, span, status, worst_first},
};

/// A watch sends only changes, so the sparklines keep their own time.
pub const TREND_STEP: Duration = Duration::from_secs(5);
pub const TREND_STEPS: usize = 24;

pub struct GroupRow {
    pub group: v1::GroupLag,
    pub trend: VecDeque<Option<i64>>,
    /// The stream that is open now has told of it.
    is_current: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Order {
    #[default]
    #[strum(to_string = "worst first")]
    Worst,
    Lag,
    #[strum(to_string = "time lag")]
    TimeLag,
    Name,
}

impl Order {
    pub fn next(self) -> Self {
        match self {
            Self::Worst => Self::Lag,
            Self::Lag => Self::TimeLag,
            Self::TimeLag => Self::Name,
            Self::Name => Self::Worst,
        }
    }

    fn compare(self, a: &v1::GroupLag, b: &v1::GroupLag) -> Ordering {
        match self {
            Self::Worst => worst_first(a, b),
            Self::Lag => b.total_lag.cmp(&a.total_lag),
            Self::TimeLag => span(b.max_time_lag).cmp(&span(a.max_time_lag)),
            Self::Name => a.group_id.cmp(&b.group_id),
        }
    }
}

/// What the keyboard is for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Browsing,
    Searching,
    Help,
}

pub struct TopState {
    pub mode: Mode,
    pub order: Order,
    /// Only groups that have each of its words are shown.
    pub search: String,
    groups: BTreeMap<String, GroupRow>,
    /// Why the figures are missing or old.
    pub trouble: Option<String>,
    /// Follows its group as the order changes. Unset means the worst.
    selected: Option<String>,
    /// The cursor, while the selected group is open.
    pub partition: Option<usize>,
    next_step: Instant,
}

impl TopState {
    pub fn new(now: Instant) -> Self {
        Self {
            mode: Mode::default(),
            order: Order::default(),
            search: String::new(),
            groups: BTreeMap::new(),
            trouble: Some("waiting for the first sample".into()),
            selected: None,
            partition: None,
            next_step: now + TREND_STEP,
        }
    }

    pub fn on_event(&mut self, event: Event) {
        match event {
            Event::Group(group) => {
                let old = self.groups.remove(&group.group_id);
                let mut trend = old.map(|row| row.trend).unwrap_or_default();
                trend.pop_back();
                trend.push_back(group.total_lag);
                let is_current = true;
                self.groups.insert(
                    group.group_id.clone(),
                    GroupRow {
                        group,
                        trend,
                        is_current,
                    },
                );
            }
            Event::GroupDeleted(id) => drop(self.groups.remove(&id)),
            Event::Synced(_) => {
                self.trouble = None;
                self.groups.retain(|_, row| row.is_current);
            }
            Event::Stale(problem) => {
                self.trouble = Some(format!("Kafka is unavailable: {}", problem.message))
            }
            Event::Heartbeat(_) => {}
        }
        if self
            .selected
            .take_if(|id| !self.groups.contains_key(id))
            .is_some()
        {
            self.partition = None;
        }
    }

    pub fn lose_server(&mut self, cause: &str) {
        self.trouble = Some(format!(
            "these figures are old; the server is unavailable: {cause}"
        ));
        self.groups
            .values_mut()
            .for_each(|group| group.is_current = false);
    }

    /// Says whether the sparklines moved.
    pub fn tick(&mut self, now: Instant) -> bool {
        if now < self.next_step {
            return false;
        }
        self.next_step = now + TREND_STEP;
        for entry in self.groups.values_mut() {
            entry
                .trend
                .push_back(entry.group.total_lag.filter(|_| entry.is_current));
            entry
                .trend
                .drain(..entry.trend.len().saturating_sub(TREND_STEPS));
        }
        true
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The groups that are shown, and the cursor's index among them.
    pub fn ranking(&self) -> (Vec<&GroupRow>, usize) {
        let search = self.search.to_lowercase();
        let is_found = |row: &&GroupRow| {
            let group = &row.group;
            let topics = group
                .partitions
                .iter()
                .map(|partition| &partition.topic)
                .dedup()
                .join(" ");
            let words = [
                &group.group_id,
                owner(group),
                &status(group.status()),
                &cause(group.cause()),
                &topics,
            ];
            let text = words.join(" ").to_lowercase();
            search.split_whitespace().all(|word| text.contains(word))
        };
        // A group that is open stays, even once its status no longer matches.
        let is_open = |row: &GroupRow| {
            self.partition.is_some() && self.selected.as_ref() == Some(&row.group.group_id)
        };
        let shown =
            (self.groups.values()).filter(|row| search.is_empty() || is_open(row) || is_found(row));
        let ranked = Vec::from_iter(shown.sorted_by(|a, b| self.order.compare(&a.group, &b.group)));
        let cursor = ranked
            .iter()
            .position(|row| Some(&row.group.group_id) == self.selected.as_ref());
        (ranked, cursor.unwrap_or(0))
    }

    pub fn step(&mut self, by: isize) {
        let moved =
            |from: usize, count: usize| from.saturating_add_signed(by).min(count.saturating_sub(1));
        let (ranked, cursor) = self.ranking();
        if let Some((row, entry)) = self.partition.zip(ranked.get(cursor)) {
            self.partition = Some(moved(row, entry.group.partitions.len()));
        } else {
            self.selected = ranked
                .get(moved(cursor, ranked.len()))
                .map(|row| row.group.group_id.clone());
        }
    }

    pub fn open(&mut self) {
        self.step(0);
        self.partition = self.partition.or(self.selected.as_ref().map(|_| 0));
    }
}
