//! `topicwire whoami` and `topicwire can-i`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    client::answer,
    connection::{Server, connect},
    output::{
        Format, Row, or_dash, print_all, print_fields, print_json, remark, time_json, time_text,
        word,
    },
};
use crate::api::v1::{
    self, access_service_client::AccessServiceClient, check_access_request::Resource,
};

const DENIED: u8 = 3;

#[derive(clap::Args)]
pub struct Whoami {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Args)]
pub struct CanI {
    right: Right,

    kind: Kind,

    /// The topic's name, or the group's id
    name: String,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Right {
    Consume = v1::Right::Consume as isize,
    Produce = v1::Right::Produce as isize,
    Describe = v1::Right::Describe as isize,
    Administer = v1::Right::Administer as isize,
    Create = v1::Right::Create as isize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Topic,
    Group,
}

pub async fn whoami(server: &Server, Whoami { format }: Whoami) -> anyhow::Result<()> {
    let mut client = AccessServiceClient::new(connect(server).await?);
    let caller = answer(client.get_caller(v1::GetCallerRequest {})).await?;
    let settings = caller.settings.unwrap_or_default();
    if format == Format::Table {
        print_fields(&[
            ("Caller", caller.principals.join(", ")),
            (
                "Expires",
                caller
                    .expire_time
                    .map_or("never".into(), |end| time_text(Some(end))),
            ),
            ("Instance", settings.replica.clone()),
        ])?;
    }
    let json =
        json!({"principals": caller.principals, "expire_time": time_json(caller.expire_time)});
    Ok(print_grants(format, json, &caller.grants, &settings)?)
}

pub async fn can_i(server: &Server, options: CanI) -> anyhow::Result<ExitCode> {
    let request = v1::CheckAccessRequest {
        right: options.right as i32,
        resource: Some(match options.kind {
            Kind::Topic => Resource::Topic(options.name),
            Kind::Group => Resource::GroupId(options.name),
        }),
    };
    let mut client = AccessServiceClient::new(connect(server).await?);
    let verdict = answer(client.check_access(request)).await?;
    if options.format == Format::Table {
        writeln!(
            io::stdout(),
            "{}",
            if verdict.allowed { "yes" } else { "no" }
        )?;
    }
    let settings = verdict.settings.unwrap_or_default();
    print_grants(
        options.format,
        json!({"allowed": verdict.allowed}),
        &verdict.grants,
        &settings,
    )?;
    Ok(if verdict.allowed {
        ExitCode::SUCCESS
    } else {
        DENIED.into()
    })
}

fn print_grants(
    format: Format,
    mut json: Value,
    grants: &[v1::Grant],
    settings: &v1::AccessSettings,
) -> io::Result<()> {
    if format == Format::Json {
        json["grants"] = grants.iter().map(Row::json).collect();
        json["replica"] = settings.replica.clone().into();
        json["has_policy"] = settings.has_policy.into();
        json["read_only"] = settings.read_only.into();
        json["failed_reloads"] = settings.failed_reloads.clone().into();
        return print_json(&json);
    }
    match (settings.has_policy, grants) {
        (false, _) => {
            remark("the instance has no access policy, so every caller may do everything")
        }
        (true, []) => remark("no grant applies"),
        (true, _) => print_all(format, grants)?,
    }
    if settings.read_only {
        remark("the instance runs with --read-only, and writes nothing for anybody");
    }
    for name in &settings.failed_reloads {
        remark(&format!(
            "the last reload of the {name} file failed on {}, so the one before is in force; its \
             log names the mistake",
            settings.replica
        ));
    }
    Ok(())
}

fn rights(grant: &v1::Grant) -> Vec<String> {
    grant
        .rights()
        .map(|right| word(right.as_str_name(), "RIGHT_"))
        .collect()
}

impl Row for v1::Grant {
    const HEADINGS: &[&str] = &["GRANT ON LINE", "ALLOWS", "TOPICS", "GROUPS"];

    fn cells(&self) -> Vec<String> {
        let names = |listed: &[String], pattern: &str| {
            let pattern = (!pattern.is_empty()).then(|| format!("/{pattern}/"));
            or_dash(&listed.iter().chain(&pattern).join(","))
        };
        vec![
            self.line.to_string(),
            rights(self).join(","),
            names(&self.topics, &self.topic_pattern),
            names(&self.groups, &self.group_pattern),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "line": self.line,
            "allow": rights(self),
            "topics": self.topics,
            "topic_pattern": self.topic_pattern,
            "groups": self.groups,
            "group_pattern": self.group_pattern,
        })
    }
}
