//! `topicwire token`.

use std::{
    fs::OpenOptions,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, anyhow, ensure};

use super::output::remark;
use crate::{
    access::{Tokens, tokens::mint},
    files::Files,
};

#[derive(clap::Args)]
pub struct Options {
    /// The policy knows its bearer as token:NAME
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,

    /// The server's --tokens file, which is created if need be
    #[arg(long, value_name = "FILE")]
    add_to: PathBuf,
}

pub fn run(Options { name, add_to }: Options) -> anyhow::Result<()> {
    let (token, mut entry) = mint(&name)?;
    let shown = add_to.display();
    let file = OpenOptions::new().append(true).create(true).open(&add_to);
    let mut file = file.with_context(|| shown.to_string())?;
    let old = std::fs::read(&add_to)?;
    if old.is_empty() {
        entry.insert_str(0, "version = 1\n");
    } else {
        Tokens::load(&mut Files::default(), &add_to).map_err(|error| anyhow!(error.join("\n")))?;
        ensure!(
            str::from_utf8(&old).is_ok(),
            "{shown}: save it as UTF-8 first"
        );
    }
    file.write_all(entry.as_bytes())
        .with_context(|| shown.to_string())?;
    writeln!(io::stdout(), "{token}")?;
    remark(&format!(
        "{shown} now knows token:{name}; the token is not shown again"
    ));
    Ok(())
}
