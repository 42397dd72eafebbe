//! The operator's rules for other applications' leftover groups.

use std::{collections::BTreeSet, fmt, str::FromStr, time::Duration};

use crate::{
    groups::broadcast,
    model::{Filter, parse_duration},
};

/// `PATTERN=IDLE`.
#[derive(Clone, Debug)]
pub struct Rule {
    text: String,
    groups: Filter,
    pub idle: Duration,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = r"expected PATTERN=IDLE, such as 'cfgs-broadcast-\d+=10m'";
        let (pattern, idle) = text.rsplit_once('=').ok_or(form)?;
        let pattern = pattern.trim();
        let idle = parse_duration(idle)?;
        if pattern.is_empty() {
            return Err(form.into());
        } else if idle < Duration::from_secs(1) {
            return Err("the idle time must be at least 1s".into());
        }
        let groups = Filter::new("PATTERN", BTreeSet::new(), pattern, "", true);
        Ok(Self {
            text: text.trim().to_owned(),
            groups: groups.map_err(|problem| problem.message)?,
            idle,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Debug, Default)]
pub struct SweepConfig {
    pub rules: Vec<Rule>,
    /// The rules only log what they would delete.
    pub dry_run: bool,
    /// Where the offsets log cannot be read, offsets that do not change count as idleness.
    pub unverified: bool,
    /// Dead broadcasts stay too. It comes with `dry_run`.
    pub read_only: bool,
}

impl SweepConfig {
    /// Of several that match, the one with the longest idle time. Broadcasts have their own way to
    /// be swept.
    pub fn rule_for(&self, group: &str) -> Option<&Rule> {
        let matching = self.rules.iter().filter(|rule| rule.groups.matches(group));
        (matching.max_by_key(|rule| rule.idle)).filter(|_| !broadcast::is_generated(group))
    }

    /// Whether a rule will delete the group once it is idle. Kafka's own expiry comes before a rule
    /// of over a week, so that one does not say that the group is disposable.
    pub fn will_sweep(&self, group: &str) -> bool {
        const WEEK: Duration = Duration::from_secs(7 * 86_400);
        !self.dry_run && self.rule_for(group).is_some_and(|rule| rule.idle <= WEEK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_rule_that_matches_the_whole_id_applies() {
        let rules = [r"a=b-\d+=10m", "a=.* = 2 days", "x.*=1s"];
        let sweep_config = SweepConfig {
            rules: rules.map(|rule| rule.parse().unwrap()).into(),
            ..SweepConfig::default()
        };
        let idle = |id: &str| sweep_config.rule_for(id).map(|rule| rule.idle.as_secs());
        assert_eq!(idle("a=b-17"), Some(2 * 86_400));
        assert_eq!(idle("ya=b-17"), None);
        assert_eq!(idle("x"), Some(1));
        assert_eq!(idle(&broadcast::new_id("x")), None);
    }

    #[test]
    fn a_dry_run_or_a_rule_of_years_sweeps_nothing() {
        let will_sweep = |rule: &str, dry_run| {
            let rules = vec![rule.parse().unwrap()];
            SweepConfig {
                rules,
                dry_run,
                ..SweepConfig::default()
            }
            .will_sweep("a")
        };
        assert!(will_sweep("a=7d", false));
        assert!(!will_sweep("a=7d", true) && !will_sweep("a=3650d", false));
    }

    #[test]
    fn a_rule_needs_a_pattern_and_a_real_idle_time() {
        for wrong in ["", "a.*", "=10m", "a=", "a=10", "a=0s", "a=-5m", "*a=10m"] {
            assert!(wrong.parse::<Rule>().is_err(), "{wrong}");
        }
    }
}
