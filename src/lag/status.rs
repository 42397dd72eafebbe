//! The verdicts. `docs/lag.md` has the rules behind them. The names are metric labels.

/// From the least to the most urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Ok,
    Unknown,
    Abandoned,
    FallingBehind,
    Rewound,
    Stopped,
    Stalled,
    DataLost,
}

/// Of several at one [`Level`], the last is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    BetweenRuns,
    LongJob,
    WaitingRetries,
    Paused,
    TimeLag,
    TooSlow,
    NoCommits,
    UnreadTopic,
    DeadLetters,
    Rewind,
    NoMembers,
    NotMoving,
    StuckPartition,
    CircuitOpen,
    RebalanceLoop,
    HangingTransaction,
    Retention,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// It explains why nothing is wrong.
    Expected,
    Trouble,
    Outage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnosis {
    pub level: Level,
    pub cause: Cause,
}

impl Level {
    pub fn because(self, cause: Cause) -> Diagnosis {
        Diagnosis { level: self, cause }
    }
}
