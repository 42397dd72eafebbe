use std::sync::Arc;

use fastrand::Rng;
use futures_util::FutureExt;

use super::{item::TURN, *};
use crate::{
    kafka::{
        FetchMode,
        codec::{DecodeOptions, tests::encode},
        fetch::{memory::FetchMemory, partition::Output},
    },
    memory::MemoryBudget,
    model::Record,
};

const PARTITIONS: usize = 3;

struct Rig {
    queue: FetchQueue,
    memory: FetchMemory,
    large: LargeReads,
    now: Instant,
    /// By partition: the next offset to be pushed.
    pushed: [i64; PARTITIONS],
}

fn name(partition: usize) -> TopicPartition {
    TopicPartition::new("orders", partition as i32)
}

impl Rig {
    fn new() -> Self {
        let memory = FetchMemory::new(&MemoryBudget::new(1024 * MIB));
        Self {
            queue: FetchQueue::default(),
            large: LargeReads::new(memory.large_records.clone(), FetchMode::Backlog),
            memory,
            now: Instant::now(),
            pushed: [0; PARTITIONS],
        }
    }

    /// Adds one item, which has batches of these counts.
    fn push(&mut self, partition: usize, codec: i16, counts: &[i64], value: &[u8]) {
        let next = &mut self.pushed[partition];
        let start = FetchPosition::at(*next);
        let record = |offset| Record::new(FetchPosition::at(offset), None, None, Some(value), &[]);
        let batches = counts.iter().flat_map(|count| {
            *next += count;
            encode(codec, &Vec::from_iter((*next - count..*next).map(record)))
        });
        let output = Output::Batches(batches.collect(), start, Vec::new());
        let memory = self.memory.acquire(FetchMode::Backlog, 0).now_or_never();
        let options = DecodeOptions {
            checks_crcs: true,
            max_record_bytes: MIB,
        };
        let (id, memory) = (name(partition).with_id(None), Arc::new(memory.unwrap()));
        let item = Item::new(self.now, id, output, &memory, options);
        self.queue.push(self.now, item);
    }

    /// Returns each record's partition and offset.
    fn take(&mut self, mut budget: usize) -> Vec<(usize, i64)> {
        let (events, _) = (self.queue).take(self.now, &mut budget, &mut self.large, |_, _| {});
        let records = events.into_iter().flat_map(|event| match event {
            ReaderEvent::Records(name, records) => {
                (records.into_iter()).map(move |it| (name.index as usize, it.position.offset))
            }
            other => panic!("{other:?}"),
        });
        records.collect()
    }

    fn unpause(&mut self, partition: usize, offset: i64, consumed: i64) -> bool {
        let position = FetchPosition::at(offset);
        (self.queue).unpause(self.now, &name(partition), position, consumed)
    }
}

#[test]
fn turns_and_pauses_give_every_record_once_and_in_order() {
    for seed in 0..100 {
        let (rng, mut rig) = (&mut Rng::with_seed(seed), Rig::new());
        let mut next = [0; PARTITIONS];
        for step in 0.. {
            let (partition, is_ending) = (rng.usize(..PARTITIONS), step >= 100);
            rig.now += TURN * rng.u32(..3) / 2;
            if rig.queue.is_paused(&name(partition)) && rng.bool() {
                assert!(rig.unpause(partition, next[partition], next[partition]));
            } else if !is_ending && rng.u8(..5) == 0 {
                rig.queue.pause(rig.now, &[name(partition)].into());
            } else if !is_ending && rng.bool() {
                let counts = [rng.i64(1..20), rng.i64(1..20)];
                rig.push(partition, rng.i16(0..5), &counts, b"value");
            }
            for (partition, offset) in rig.take(rng.usize(..2000)) {
                assert!(!rig.queue.is_paused(&name(partition)), "seed {seed}");
                assert_eq!(offset, next[partition], "seed {seed}");
                next[partition] += 1;
            }
            if is_ending && rig.queue.is_empty() && rig.queue.paused().count() == 0 {
                break;
            }
        }
        assert_eq!((next, rig.queue.bytes()), (rig.pushed, 0), "seed {seed}");
    }
}

#[test]
fn a_slow_consumer_gets_each_partition_in_turn_even_within_one_batch() {
    let mut rig = Rig::new();
    for partition in [0, 0, 1, 2] {
        rig.push(partition, 3, &[1000], b"value");
    }
    let taken = Vec::from_iter((0..6).flat_map(|_| {
        rig.now += 2 * TURN;
        rig.take(1)
    }));
    assert_eq!(taken, [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1)]);
}

#[test]
fn a_paused_partition_can_go_back_within_its_first_item_and_no_further() {
    for (offset, can) in [(9, false), (10, true), (11, true), (12, false)] {
        let mut rig = Rig::new();
        rig.push(0, 4, &[10], b"value");
        rig.take(usize::MAX);
        rig.push(0, 4, &[10], b"value");
        assert_eq!(rig.take(1), [(0, 10)]);
        rig.queue.pause(rig.now, &[name(0)].into());
        assert_eq!(rig.unpause(0, offset, 11), can);
        assert_eq!(rig.take(1), Vec::from_iter(can.then_some((0, offset))));
    }
}

#[test]
fn paused_batches_expire_with_time_with_their_size_and_when_memory_is_short() {
    let mut rig = Rig::new();
    for partition in 0..PARTITIONS {
        assert_eq!(rig.queue.expired(rig.now, false), []);
        rig.now += TURN;
        rig.push(partition, 0, &[600], &[0; 10_000]);
        rig.queue.pause(rig.now, &[name(partition)].into());
    }
    assert_eq!(rig.queue.expired(rig.now, false), [name(0)]);
    assert_eq!(rig.queue.expired(rig.now, true).len(), 3);
    assert_eq!(rig.queue.expired(rig.now + IDLE_TIMEOUT, false).len(), 3);
}
