//! `topicwire token`. It works on the server's file, and calls no server.

use std::{
    fs::OpenOptions,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item};

use super::{
    arguments::Execution,
    output::{Format, Row, print_all, remark},
};
use crate::{
    access::{
        Tokens,
        tokens::{Token, mint},
    },
    files::Files,
    model::parse_duration,
};

/// A token's id is the start of its hash.
const ID_DIGITS: usize = 12;

// `list` and `revoke` are no subcommands, since with --add-to they are names of tokens.
#[derive(clap::Args)]
#[command(
    override_usage = "topicwire token <NAME> --add-to <FILE> [--expires-in <DURATION>]
       topicwire token list --tokens <FILE>
       topicwire token revoke <NAME|ID> --tokens <FILE> [--execute]"
)]
pub struct Options {
    /// A new token's name, by which the policy knows its bearer as token:NAME; or list, or revoke
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,

    /// What to revoke: every token of a name, or one token by its id
    #[arg(value_name = "NAME|ID", conflicts_with = "add_to")]
    revoked: Option<String>,

    /// The server's --tokens file, which is created if need be
    #[arg(long, value_name = "FILE", conflicts_with = "Execution")]
    add_to: Option<PathBuf>,

    /// The new token expires after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "add_to")]
    expires_in: Option<Duration>,

    /// The server's --tokens file, to list or revoke
    #[arg(long, env = "TOPICWIRE_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    if let Some(path) = &options.add_to {
        return add(&options.name, options.expires_in, path);
    }
    let revoked = match (&*options.name, &options.revoked) {
        ("list", None) => None,
        ("revoke", Some(revoked)) => Some(revoked),
        ("revoke", None) => bail!("name the token to revoke"),
        _ => bail!("a new token needs --add-to FILE"),
    };
    let path = options.tokens.context("name the file with --tokens")?;
    let tokens = load(&path)?;
    let rows = tokens.iter().map(|(hash, token)| Listed { hash, token });
    let mut rows = Vec::from_iter(rows.sorted_by_key(|row| (&row.token.name, row.hash)));
    let Some(revoked) = revoked else {
        return Ok(print_all(options.format, &rows)?);
    };
    rows.retain(|row| {
        [&*row.token.name, &*row.token.principal(), row.id()].contains(&revoked.as_str())
    });
    ensure!(
        !rows.is_empty(),
        "{} has no token {revoked:?}",
        path.display()
    );
    if options.execution.execute {
        remove(&path, &rows).with_context(|| path.display().to_string())?;
    }
    print_all(options.format, &rows)?;
    options.execution.conclude(rows.len(), 0)
}

fn load(path: &Path) -> anyhow::Result<Tokens> {
    Tokens::load(&mut Files::default(), path).map_err(|error| anyhow!(error.join("\n")))
}

fn add(name: &str, expires_in: Option<Duration>, path: &Path) -> anyhow::Result<()> {
    let expires = expires_in.map(|span| Timestamp::now().checked_add(span));
    let (token, mut entry) = mint(name, expires.transpose().context("--expires-in")?)?;
    let shown = path.display();
    let file = OpenOptions::new().append(true).create(true).open(path);
    let mut file = file.with_context(|| shown.to_string())?;
    let old = std::fs::read(path)?;
    if old.is_empty() {
        entry.insert_str(0, "version = 1\n");
    } else {
        load(path)?;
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

/// Keeps the rest of the file, with its comments, and its owner and mode.
fn remove(path: &Path, rows: &[Listed]) -> anyhow::Result<()> {
    let mut document: DocumentMut = Files::default()
        .text(path)
        .map_err(|error| anyhow!(error))?
        .parse()?;
    let entries = document.remove("token").map(Item::into_array_of_tables);
    let mut entries = entries
        .and_then(Result::ok)
        .context("put each token under [[token]] first")?;
    entries.retain(|entry| {
        let hash = entry
            .get("sha256")
            .and_then(Item::as_str)
            .unwrap_or_default();
        !rows
            .iter()
            .any(|row| row.hash.eq_ignore_ascii_case(hash.trim()))
    });
    document.insert("token", entries.into());
    Ok(std::fs::write(path, document.to_string())?)
}

struct Listed<'a> {
    hash: &'a str,
    token: &'a Token,
}

impl Listed<'_> {
    fn id(&self) -> &str {
        &self.hash[..ID_DIGITS]
    }
}

impl Row for Listed<'_> {
    const HEADINGS: &'static [&'static str] = &["NAME", "ID", "EXPIRES"];

    fn cells(&self) -> Vec<String> {
        let past = if self.token.has_expired() {
            " (expired)"
        } else {
            ""
        };
        let expires =
            (self.token.expires).map_or("never".into(), |time| format!("{time:.0}{past}"));
        vec![self.token.name.clone(), self.id().into(), expires]
    }

    fn json(&self) -> Value {
        json!({
            "name": self.token.name,
            "id": self.id(),
            "expire_time": self.token.expires.map(|time| time.to_string()),
            "expired": self.token.has_expired(),
        })
    }
}
