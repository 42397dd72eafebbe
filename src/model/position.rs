//! Places in a partition's log.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    /// Milliseconds since the epoch.
    Time(i64),
}

/// The next offset to read. With its leader epoch, a reader detects a truncated log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub offset: i64,
    pub leader_epoch: Option<i32>,
}

impl Cursor {
    pub fn at(offset: i64) -> Self {
        Self {
            offset,
            leader_epoch: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadCommitted,
    ReadUncommitted,
}
