use std::ops::Range;

use fastrand::Rng;

use super::*;

type Results = Vec<BTreeSet<TopicPartition>>;

const STICKY: Assignor = Assignor::CooperativeSticky;
const ALL: [Assignor; 3] = [Assignor::Range, Assignor::RoundRobin, STICKY];
const SEEDS: Range<u64> = 0..1000;

/// Topics are named by their place in `counts`.
#[derive(Clone, Debug)]
struct Group {
    members: Vec<Candidate>,
    counts: Vec<i32>,
}

fn member(id: &str, topics: impl IntoIterator<Item = usize>) -> Candidate {
    Candidate {
        member_id: id.into(),
        instance_id: None,
        subscription: MemberSubscription {
            topics: topics
                .into_iter()
                .map(|topic| topic.to_string().into())
                .collect(),
            owned: BTreeSet::new(),
            generation: -1,
        },
    }
}

/// A member that reads topic 0.
fn claimant(id: &str, generation: i32, indexes: &[i32]) -> Candidate {
    let mut member = member(id, [0]);
    let owned = indexes.iter().map(|&index| TopicPartition::new("0", index));
    member.subscription.owned = owned.collect();
    member.subscription.generation = generation;
    member
}

/// Each member's partitions, as `topic:index`.
fn shown(assignor: Assignor, members: &[Candidate], counts: &[i32]) -> Vec<String> {
    let (members, counts) = (members.to_vec(), counts.to_vec());
    let results = Group { members, counts }.assign(assignor);
    let show = |partition: &TopicPartition| format!("{}:{}", partition.topic, partition.index);
    let show_all = |result: &BTreeSet<_>| Vec::from_iter(result.iter().map(show)).join(" ");
    results.iter().map(show_all).collect()
}

impl Group {
    /// Its claims overlap, and some are of partitions that are gone or that never were.
    fn random(rng: &mut Rng, has_equal_topics: bool) -> Self {
        let counts = Vec::from_iter((0..rng.usize(1..7)).map(|_| rng.i32(0..12)));
        let members = (0..rng.usize(1..9)).map(|id| {
            let topics = (0..=counts.len()).filter(|_| has_equal_topics || rng.u8(..5) < 2);
            let mut member = member(&id.to_string(), topics);
            member.subscription.generation = rng.i32(-1..3);
            for _ in 0..rng.usize(..3) * rng.usize(..20) {
                let topic = rng.usize(..=counts.len()).to_string();
                let partition = TopicPartition::new(topic, rng.i32(-1..13));
                member.subscription.owned.insert(partition);
            }
            member
        });
        let members = members.collect();
        Self { members, counts }
    }

    fn count(&self, topic: &str) -> i32 {
        let count = topic.parse().ok().and_then(|at: usize| self.counts.get(at));
        count.copied().unwrap_or(0)
    }

    /// Checks that partitions exist, and go to one subscriber at most.
    fn assign(&self, assignor: Assignor) -> Results {
        let results = assign(assignor, &self.members, &|topic| self.count(topic));
        assert_eq!(results.len(), self.members.len());
        let mut seen = BTreeSet::new();
        for (member, result) in self.members.iter().zip(&results) {
            for partition in result {
                assert!(member.subscription.topics.contains(&partition.topic));
                assert!((0..self.count(&partition.topic)).contains(&partition.index));
                assert!(seen.insert(partition), "{partition} has two owners");
            }
        }
        results
    }

    /// Afterwards each member claims what it was given, and nothing else.
    fn round(&mut self) -> Results {
        let results = self.assign(STICKY);
        for (member, result) in self.members.iter_mut().zip(&results) {
            member.subscription.owned = result.clone();
            member.subscription.generation = 9;
        }
        results
    }

    fn is_complete(&self, results: &Results) -> bool {
        let topics = self
            .members
            .iter()
            .flat_map(|member| &member.subscription.topics);
        let topics = BTreeSet::from_iter(topics);
        let total: i32 = topics.iter().map(|topic| self.count(topic)).sum();
        results.iter().flatten().count() == total as usize
    }

    /// No chain of handovers leads from a member to one that has two partitions fewer.
    fn is_balanced(&self, results: &Results) -> bool {
        let all = 0..results.len();
        let can_pass = |from: usize, to: usize| {
            let topics = &self.members[to].subscription.topics;
            results[from]
                .iter()
                .any(|partition| topics.contains(&partition.topic))
        };
        all.clone().all(|start| {
            let mut reached = vec![start];
            while let Some(next) = all
                .clone()
                .find(|to| !reached.contains(to) && reached.iter().any(|&from| can_pass(from, *to)))
            {
                reached.push(next);
            }
            reached
                .iter()
                .all(|&end| results[start].len() < results[end].len() + 2)
        })
    }
}

#[test]
fn range_gives_consecutive_runs_of_each_topic() {
    let members = [
        member("c", [0, 1]),
        member("a", [0]),
        member("b", [0, 1, 2]),
    ];
    let results = shown(Assignor::Range, &members, &[5, 3]);
    assert_eq!(results, ["0:4 1:2", "0:0 0:1", "0:2 0:3 1:0 1:1"]);
}

#[test]
fn round_robin_passes_over_those_who_do_not_subscribe() {
    let members = [
        member("a", [0]),
        member("b", [0, 1]),
        member("c", [0, 1, 2]),
    ];
    let results = shown(Assignor::RoundRobin, &members, &[1, 3, 2]);
    assert_eq!(results, ["0:0", "1:0 1:2", "1:1 2:0 2:1"]);
}

#[test]
fn static_members_come_first_and_ids_compare_as_in_java() {
    let mut members = ["\u{ff5e}", "\u{1f600}", "y", "z"].map(|id| member(id, [0]));
    members[2].instance_id = Some("second".into());
    members[3].instance_id = Some("first".into());
    for assignor in [Assignor::Range, Assignor::RoundRobin] {
        assert_eq!(
            shown(assignor, &members, &[4]),
            ["0:3", "0:2", "0:1", "0:0"]
        );
    }
}

#[test]
fn the_newest_claim_wins_and_a_tie_goes_to_nobody() {
    let sticky = |members: &[Candidate]| shown(STICKY, members, &[2]);
    let newer = [claimant("a", 3, &[0]), claimant("b", 4, &[0])];
    assert_eq!(sticky(&newer), ["0:1", "0:0"]);
    let tied = [claimant("a", 4, &[0, 1]), claimant("b", 4, &[0])];
    assert_eq!(sticky(&tied), ["0:1", ""]);
    let lone = [claimant("a", -1, &[1]), claimant("b", 4, &[])];
    assert_eq!(sticky(&lone), ["0:1", "0:0"]);
}

#[test]
fn each_topic_is_spread_over_the_members() {
    let mut members = [member("a", [0, 1]), member("b", [0, 1])];
    assert_eq!(shown(STICKY, &members, &[2, 2]), ["0:0 1:0", "0:1 1:1"]);
    let all = [("0", 0), ("0", 1), ("1", 0), ("1", 1)];
    members[0].subscription.owned = all.map(|(topic, at)| TopicPartition::new(topic, at)).into();
    assert_eq!(shown(STICKY, &members, &[2, 2]), ["0:0 1:0", ""]);
}

#[test]
fn eager_assignors_hand_out_everything() {
    for seed in SEEDS {
        let group = Group::random(&mut Rng::with_seed(seed), false);
        for assignor in [Assignor::Range, Assignor::RoundRobin] {
            assert!(group.is_complete(&group.assign(assignor)), "seed {seed}");
        }
    }
}

#[test]
fn nobody_is_given_what_another_claims_as_recently() {
    for seed in SEEDS {
        let group = Group::random(&mut Rng::with_seed(seed), false);
        for (member, result) in group.members.iter().zip(group.assign(STICKY)) {
            let own = &member.subscription;
            for other in group
                .members
                .iter()
                .filter(|other| other.member_id != member.member_id)
            {
                for partition in result.intersection(&other.subscription.owned) {
                    let is_newer = own.generation > other.subscription.generation;
                    assert!(is_newer && own.owned.contains(partition), "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn two_rounds_end_in_a_balance_that_stays() {
    for seed in SEEDS {
        let mut group = Group::random(&mut Rng::with_seed(seed), seed % 4 == 0);
        let (first, second) = (group.round(), group.round());
        let takes_nothing = first
            .iter()
            .zip(&second)
            .all(|(old, new)| old.is_subset(new));
        assert!(takes_nothing, "seed {seed}");
        assert!(group.is_complete(&second), "seed {seed}");
        assert!(group.is_balanced(&second), "seed {seed}");
        assert_eq!(group.round(), second, "seed {seed}");
    }
}

#[test]
fn with_equal_subscriptions_no_more_moves_than_must() {
    for seed in SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut group = Group::random(rng, true);
        let mut owned = vec![BTreeSet::new(); group.members.len()];
        let partitions = group.assign(Assignor::Range).into_iter().flatten();
        let mut total = 0;
        for partition in partitions {
            total += 1;
            // The first members get more, and some partitions stay unclaimed.
            let last = rng.usize(..=owned.len());
            if let Some(owned) = owned.get_mut(rng.usize(..=last)) {
                owned.insert(partition);
            }
        }
        rng.shuffle(&mut owned);
        for (member, owned) in group.members.iter_mut().zip(&owned) {
            member.subscription.owned = owned.clone();
        }
        let (share, spare) = (total / owned.len(), total % owned.len());
        let within_share: usize = owned.iter().map(|owned| owned.len().min(share)).sum();
        let over_share = owned.iter().filter(|owned| owned.len() > share).count();
        let results = group.assign(STICKY);
        let kept = owned
            .iter()
            .zip(&results)
            .flat_map(|(old, new)| old.intersection(new));
        assert_eq!(
            kept.count(),
            within_share + over_share.min(spare),
            "seed {seed}"
        );
    }
}

#[test]
fn no_bytes_of_a_member_do_harm() {
    for seed in SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut group = Group::random(rng, false);
        for member in &mut group.members {
            let mut bytes = member.subscription.encode(STICKY, "rack").to_vec();
            for _ in 0..rng.usize(..4) {
                let at = rng.usize(..bytes.len());
                bytes[at] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
            }
            match rng.u8(..8) {
                0 => bytes.truncate(rng.usize(..bytes.len())),
                1 => rng.fill(&mut bytes),
                _ => {}
            }
            member.subscription = MemberSubscription::decode(&bytes).unwrap_or_default();
        }
        for assignor in ALL {
            group.assign(assignor);
        }
    }
    for assignor in ALL {
        assert!(assign(assignor, &[], &|_| 1).is_empty());
    }
}

#[test]
fn a_large_group_doubles_in_two_rounds() {
    for has_equal_topics in [true, false] {
        let rng = &mut Rng::with_seed(1);
        let mut members = Vec::from_iter((0..1000).map(|id| {
            member(
                &id.to_string(),
                (0..50).filter(|_| has_equal_topics || rng.bool()),
            )
        }));
        let newcomers = members.split_off(500);
        let counts = vec![1000; 50];
        let mut group = Group { members, counts };
        group.round();
        group.members.extend(newcomers);
        group.round();
        assert!(group.round().iter().all(|result| result.len() == 50));
    }
}
