//! Arguments that several commands share.

use anyhow::{Context, bail};

use super::output::remark;

/// One group, named as an argument or as in Kafka's tools.
#[derive(clap::Args)]
pub struct Named {
    /// The group
    #[arg(value_name = "GROUP")]
    id: Option<String>,

    /// The group, as Kafka's tools name it
    #[arg(long, value_name = "GROUP", conflicts_with = "id")]
    group: Option<String>,
}

impl Named {
    pub fn optional(self) -> Option<String> {
        self.id.or(self.group)
    }

    pub fn required(self) -> anyhow::Result<String> {
        self.optional().context("name a group")
    }
}

#[derive(clap::Args)]
pub struct Execution {
    /// Apply the changes. Without this, the command is a dry run
    #[arg(long)]
    pub execute: bool,

    /// Only show what would be done, which is the default
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
}

impl Execution {
    /// Ends a command that has printed its plan or its results.
    pub fn conclude(&self, changes: usize, failures: usize) -> anyhow::Result<()> {
        if !self.execute && changes > 0 {
            remark("nothing was changed; add --execute to do this");
        }
        match (failures, self.execute) {
            (0, _) => Ok(()),
            (_, true) => bail!("{failures} of {} failed", changes + failures),
            (_, false) => bail!("{failures} of {} would fail", changes + failures),
        }
    }
}
