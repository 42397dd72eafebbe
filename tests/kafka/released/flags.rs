//! Flags, their variables and their values, as the binary's help shows them.

use std::collections::BTreeSet;

use regex::Regex;

use super::{NOTHING, missing};
use crate::support::*;

/// The one item that the library has beside the generated API.
const _: fn() -> std::process::ExitCode = topicwire::main;

#[tokio::test]
async fn every_released_flag_variable_and_value_is_accepted() {
    let word = Regex::new(
        r"^ +(?:(-\w), )?(--[\w-]+)|\[env: (\w+)|^ +- ([\w-]+):|\[possible values: (.*)\]",
    )
    .unwrap();
    let mut present = BTreeSet::new();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let mut help = topicwire();
        help.env("COLUMNS", "1000")
            .args(command.split_whitespace())
            .arg("--help");
        let lines = Process::run(&mut help, b"").await.1.stdout();
        let listed = lines.iter().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        commands.extend(
            names
                .filter(|&name| name != "help")
                .map(|name| format!("{command} {name}")),
        );
        let mut flag = String::new();
        for found in lines.iter().flat_map(|line| word.captures_iter(line)) {
            if let Some(long) = found.get(2) {
                flag = format!("topicwire{command} {}", long.as_str());
                present.insert(flag.clone());
            }
            let details = [1, 3, 4, 5]
                .into_iter()
                .filter_map(|group| found.get(group));
            let details = details.flat_map(|detail| detail.as_str().split(", "));
            present.extend(details.map(|detail| format!("{flag} {detail}")));
        }
    }
    assert_eq!(missing("flags.txt", &present), NOTHING);
}
