//! Seeded schedules of a client, a group and a broker, judged by an obvious model.

mod model;
mod world;

use std::{collections::BTreeSet, time::Duration};

use world::World;

use super::{Role, Rules};
use crate::session::Window;

const SEEDS: u64 = 600;
const STEPS: usize = 250;

fn rules(dice: &mut fastrand::Rng) -> Rules {
    Rules {
        role: [Role::Member, Role::Member, Role::Outsider, Role::Groupless][dice.usize(..4)],
        window: Window {
            max_records: dice.usize(1..20),
            max_bytes: dice.usize(100..4000),
            max_message_bytes: 1024,
            ack_timeout: Duration::from_secs(86_400),
            max_ahead: dice.u64(1..30),
        },
        auto_ack: false,
        stop_at_end: false,
        limit: None,
        drain_timeout: Duration::from_secs(2),
    }
}

/// Names the seed of a schedule that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

/// Returns what happened in any schedule, so that a test can require that its faults fired.
fn for_each_seed(
    adjust: impl Fn(&mut Rules, &mut fastrand::Rng),
    finish: impl Fn(&mut World),
) -> BTreeSet<&'static str> {
    let mut happened = BTreeSet::new();
    for seed in (0..SEEDS).map(Seed) {
        let mut dice = fastrand::Rng::with_seed(seed.0);
        let mut rules = rules(&mut dice);
        adjust(&mut rules, &mut dice);
        let mut world = World::new(rules, dice);
        (0..STEPS).for_each(|_| world.stumble());
        finish(&mut world);
        happened.extend(world.model.happened);
    }
    happened
}

#[test]
fn once_faults_stop_every_record_is_acked_and_committed() {
    let happened = for_each_seed(
        |_, _| {},
        |world| {
            world.recover();
            world.model.assert_complete();
            world.close();
            assert_eq!(world.model.end, Some(Ok(())));
        },
    );
    for fault in [
        "a drain",
        "a drain that ran out of time",
        "a loss",
        "a stale ack",
        "an invented ack",
        "a refused commit",
        "a commit whose answer was lost",
        "MAX_AHEAD_REACHED",
        "RECORDS_EXPIRED",
    ] {
        assert!(happened.contains(fault), "no schedule had {fault}");
    }
}

#[test]
fn a_close_in_the_midst_of_faults_ends_and_is_ok_only_if_all_acks_are_stored() {
    let happened = for_each_seed(|_, _| {}, World::close_among_faults);
    assert!(happened.contains("a clean end") && happened.contains("a failed end"));
}

#[test]
fn a_limit_is_met_exactly() {
    let happened = for_each_seed(
        |rules, dice| rules.limit = Some(dice.u64(1..20)),
        |world| {
            world.recover();
            let reached = Some(world.model.last_id) == world.model.rules.limit;
            assert_eq!(world.model.end.is_some(), reached);
        },
    );
    assert!(happened.contains("a clean end"));
}
