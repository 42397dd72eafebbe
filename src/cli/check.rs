//! `topicwire check`.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::output::{Format, Row, print_all, remark};
use crate::server::{self, Finding, Probe};

const RIGHTS_ARE_MISSING: u8 = 3;
const NAMES_SHOWN: usize = 5;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    #[command(flatten)]
    server: server::Options,

    #[command(flatten)]
    probe: Probe,
}

pub async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let findings = server::check(options.server, options.probe, remark).await?;
    print_all(options.format, &findings)?;
    Ok(
        match findings.iter().all(|finding| finding.missing.is_empty()) {
            true => ExitCode::SUCCESS,
            false => RIGHTS_ARE_MISSING.into(),
        },
    )
}

impl Row for Finding {
    const HEADINGS: &[&str] = &["FEATURE", "NEEDS", "RESULT"];

    fn cells(&self) -> Vec<String> {
        let result = match (self.checked, self.missing.len()) {
            (0, _) => "none checked".to_owned(),
            (checked, 0) => format!("ok on {checked}"),
            (_, ..=NAMES_SHOWN) => format!("MISSING on {}", self.missing.join(", ")),
            (_, count) => format!(
                "MISSING on {} and {} more",
                self.missing[..NAMES_SHOWN].join(", "),
                count - NAMES_SHOWN
            ),
        };
        vec![self.feature.to_owned(), self.right.clone(), result]
    }

    fn json(&self) -> Value {
        json!({"feature": self.feature, "needs": self.right, "checked": self.checked, "missing": self.missing})
    }
}
