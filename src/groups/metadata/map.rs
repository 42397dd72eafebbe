//! The progress map as one word of a commit's metadata. `docs/offsets.md` has the format.
//!
//! Invariant: a word that is damaged, or that was written for another offset or topic, says nothing.

use std::{
    io::{Read, Write},
    ops::Range,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};

use crate::model::{Disconnects, ProgressMap, RetryState, TopicId, varint};

/// Bounds what a reader makes of any word.
const MAX_INFLATED_BYTES: usize = 32 * 1024;
const RUNS: u64 = 0;
const BITSET: u64 = 1;

/// The commit that a map belongs to.
#[derive(Clone, Copy)]
pub struct Base {
    pub offset: i64,
    pub topic_id: Option<TopicId>,
}

impl Base {
    fn checksum(self, deflated: &[u8]) -> [u8; 4] {
        let id = self.topic_id.map_or(0, TopicId::bits).to_be_bytes();
        crc32c::crc32c(&[&id[..], &self.offset.to_be_bytes(), deflated].concat()).to_be_bytes()
    }
}

/// The word's value for as much of `map` as fits in `max_bytes`, and the offset where that ends.
pub fn encode(map: &ProgressMap, base: Base, max_bytes: usize) -> (Option<String>, i64) {
    let mut end = map.end();
    loop {
        let part = map.within(base.offset..end);
        if part.is_empty() {
            return (None, end);
        }
        let (length, limit) = match encode_whole(&part, base) {
            Ok(text) if text.len() <= max_bytes => return (Some(text), end),
            Ok(text) => (text.len(), max_bytes),
            Err(inflated_bytes) => (inflated_bytes, MAX_INFLATED_BYTES),
        };
        let share = 0.95 * limit as f64 / length as f64;
        end = base.offset + ((part.end() - base.offset) as f64 * share) as i64;
    }
}

/// Fails with the inflated size if that is above the limit.
fn encode_whole(map: &ProgressMap, base: Base) -> Result<String, usize> {
    let fits_bitset = map.settled_end() - base.offset < 8 * MAX_INFLATED_BYTES as i64;
    let forms = [Some(RUNS), fits_bitset.then_some(BITSET)];
    let forms = (forms.into_iter().flatten()).map(|form| serialize(map, base.offset, form));
    let (small, large): (Vec<_>, Vec<_>) = forms.partition(|form| form.len() <= MAX_INFLATED_BYTES);
    let deflate = |bytes: &Vec<u8>| {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        encoder
            .write_all(bytes)
            .and_then(|()| encoder.finish())
            .ok()
    };
    let smallest = small.iter().filter_map(deflate).min_by_key(Vec::len);
    let deflated = smallest.ok_or(large.iter().map(Vec::len).min().unwrap_or(usize::MAX))?;
    let bytes = [&base.checksum(&deflated)[..], &deflated].concat();
    Ok(format!("{}:{}", base.offset, URL_SAFE_NO_PAD.encode(bytes)))
}

pub fn decode(text: &str, base: Base) -> Option<ProgressMap> {
    let (offset, encoded) = text.split_once(':')?;
    let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let (checksum, deflated) = bytes.split_first_chunk()?;
    if offset.parse() != Ok(base.offset) || *checksum != base.checksum(deflated) {
        return None;
    }
    let mut inflated = Vec::new();
    let mut decoder = DeflateDecoder::new(deflated).take(MAX_INFLATED_BYTES as u64);
    decoder.read_to_end(&mut inflated).ok()?;
    Reader(&inflated).map(base.offset)
}

/// Like values stand together, which is what lets them compress.
fn serialize(map: &ProgressMap, base: i64, form: u64) -> Vec<u8> {
    let mut out = Writer::default();
    out.numbers([form]);
    out.ranges(base, map.leader_epochs.iter().map(|(range, _)| range));
    let epochs = map.leader_epochs.iter();
    out.numbers(epochs.map(|(_, epoch)| epoch.cast_unsigned().into()));
    match form {
        RUNS => out.ranges(base, map.settled.iter()),
        _ => out.bitset(base, map),
    }
    out.ranges(base, map.retries.iter().map(|(range, _)| range));
    let states = || map.retries.iter().map(|(_, state)| state);
    out.numbers(states().map(|state| state.attempts.into()));
    out.numbers(states().map(|state| match state.disconnects {
        Disconnects::None => 0,
        Disconnects::One => 1,
        Disconnects::Several(batch_limit) => u64::from(batch_limit) + 1,
    }));
    // Rounded up, so that no retry is early.
    let second = |state: &RetryState| Some(u64::try_from(state.due_ms?).ok()?.div_ceil(1000));
    let first = states().filter_map(second).min().unwrap_or(0);
    out.numbers([first]);
    out.numbers(states().map(|state| second(state).map_or(0, |due| due - first + 1)));
    out.0
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn numbers(&mut self, numbers: impl IntoIterator<Item = u64>) {
        for number in numbers {
            varint::put_unsigned(&mut self.0, number);
        }
    }

    fn ranges<'a>(&mut self, base: i64, ranges: impl Iterator<Item = &'a Range<i64>>) {
        let ranges = Vec::from_iter(ranges);
        let ends = [base]
            .into_iter()
            .chain(ranges.iter().map(|range| range.end));
        self.numbers([ranges.len() as u64]);
        self.numbers(
            ranges
                .iter()
                .zip(ends)
                .map(|(range, end)| range.start.abs_diff(end)),
        );
        self.numbers(ranges.iter().map(|range| range.end.abs_diff(range.start)));
    }

    fn bitset(&mut self, base: i64, map: &ProgressMap) {
        let index = |offset: i64| (offset - base).max(0) as usize;
        let mut bits = vec![0; index(map.settled_end()).div_ceil(8)];
        for at in map.settled.iter().cloned().flatten().map(index) {
            bits[at / 8] |= 1 << (at % 8);
        }
        self.numbers([bits.len() as u64]);
        self.0.extend(bits);
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn map(mut self, base: i64) -> Option<ProgressMap> {
        let form = self.number()?;
        let ranges = self.ranges(base)?;
        let epochs = self.numbers::<i32>(ranges.len())?;
        let mut map = ProgressMap {
            leader_epochs: ranges.into_iter().zip(epochs).collect(),
            settled: match form {
                RUNS => self.ranges(base)?.into_iter().collect(),
                BITSET => self.bitset(base)?.into_iter().collect(),
                _ => return None,
            },
            ..ProgressMap::default()
        };
        let ranges = self.ranges(base)?;
        let attempts = self.numbers(ranges.len())?;
        let disconnects = self.numbers(ranges.len())?;
        let first: i64 = self.number()?;
        for (at, range) in ranges.into_iter().enumerate() {
            let state = RetryState {
                attempts: attempts[at],
                due_ms: match self.number::<i64>()? {
                    0 => None,
                    later => Some(first.checked_add(later - 1)?.checked_mul(1000)?),
                },
                disconnects: match disconnects[at] {
                    0 => Disconnects::None,
                    1 => Disconnects::One,
                    more => Disconnects::Several(more - 1),
                },
            };
            map.retries.insert(range, state);
        }
        Some(map)
    }

    fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let (number, length) = varint::unsigned(self.0, varint::MAX_BYTES)?;
        self.0 = &self.0[length..];
        number.try_into().ok()
    }

    fn numbers<T: TryFrom<u64>>(&mut self, count: usize) -> Option<Vec<T>> {
        (0..count).map(|_| self.number()).collect()
    }

    fn ranges(&mut self, base: i64) -> Option<Vec<Range<i64>>> {
        let count = self.number()?;
        let gaps = self.numbers(count)?;
        let mut end = base;
        let range = |gap| {
            let start = end.checked_add(gap)?;
            end = start.checked_add(self.number()?)?;
            (start < end).then_some(start..end)
        };
        gaps.into_iter().map(range).collect()
    }

    fn bitset(&mut self, base: i64) -> Option<Vec<Range<i64>>> {
        let length: usize = self.number()?;
        let bits = self.0.split_off(..length)?;
        let mut runs = Vec::<Range<i64>>::new();
        for at in (0..8 * length).filter(|at| bits[at / 8] >> (at % 8) & 1 == 1) {
            let end = base.checked_add(at as i64 + 1)?;
            match runs.last_mut() {
                Some(run) if run.end == end - 1 => run.end = end,
                _ => runs.push(end - 1..end),
            }
        }
        Some(runs)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use fastrand::Rng;

    use super::*;
    use crate::model::FetchPosition;

    const NOW_MS: i64 = 1_800_000_000_000;

    fn base(offset: i64) -> Base {
        let topic_id = TopicId::new(7);
        Base { offset, topic_id }
    }

    fn epoch_at(offset: i64) -> i32 {
        (offset / 700 % 1000) as i32
    }

    /// A map, and the same as plain collections.
    struct Case {
        offsets: Range<i64>,
        map: ProgressMap,
        settled: BTreeSet<i64>,
        retries: BTreeMap<i64, RetryState>,
    }

    fn case(rng: &mut Rng) -> Case {
        let first = rng.i64(0..1 << 60) >> rng.u8(..60);
        let offsets = first..first + rng.i64(1..3000);
        let (flip_one_in, fail_one_in) = (1 << rng.u8(1..10), 1 << rng.u8(..10));
        let mut case = Case {
            offsets: offsets.clone(),
            map: ProgressMap::default(),
            settled: BTreeSet::new(),
            retries: BTreeMap::new(),
        };
        let mut is_settled = false;
        for offset in offsets {
            (case.map.leader_epochs).insert(offset..offset + 1, epoch_at(offset));
            if is_settled {
                case.settled.insert(offset);
                case.map.settle(offset..offset + 1);
            } else if rng.u32(..fail_one_in) == 0 {
                let several = Disconnects::Several(rng.u32(1..100_000));
                let state = RetryState {
                    attempts: rng.u32(1..) >> rng.u8(..32),
                    due_ms: rng.bool().then(|| NOW_MS + rng.i64(0..86_400_000)),
                    disconnects: [Disconnects::None, Disconnects::One, several][rng.usize(..3)],
                };
                case.retries.insert(offset, state);
                case.map.retries.insert(offset..offset + 1, state);
            }
            is_settled ^= rng.u32(..flip_one_in) == 0;
        }
        case
    }

    #[test]
    fn it_agrees_with_a_plain_set_up_to_where_it_was_cut_and_says_nothing_above() {
        let mut cuts = 0;
        for seed in 0..150 {
            let rng = &mut Rng::with_seed(seed);
            let case = case(rng);
            let base = base(case.offsets.start);
            let max_bytes = rng.usize(..30_000) >> rng.u8(..8);
            let (text, end) = encode(&case.map, base, max_bytes);
            assert!(text.as_ref().is_none_or(|text| text.len() <= max_bytes));
            let read = text.map_or_else(ProgressMap::default, |text| decode(&text, base).unwrap());
            cuts += usize::from(end < case.map.end());
            for offset in case.offsets.start - 1..case.offsets.end + 9 {
                let under = |leader_epoch| {
                    read.is_settled(FetchPosition {
                        offset,
                        leader_epoch,
                    })
                };
                let is_settled = offset < end && case.settled.contains(&offset);
                assert_eq!(under(Some(epoch_at(offset))), is_settled, "seed {seed}");
                assert!(!under(None) && !under(Some(epoch_at(offset) + 1)));
                let state = case.retries.get(&offset).filter(|_| offset < end);
                let mut state = state.copied().unwrap_or_default();
                state.due_ms = state.due_ms.map(|due| (due + 999) / 1000 * 1000);
                assert_eq!(read.retry_state(offset), state, "seed {seed}");
            }
        }
        assert!((20..130).contains(&cuts), "{cuts}");
    }

    #[test]
    fn a_word_that_is_cut_off_garbled_or_moved_says_nothing() {
        for seed in 0..20 {
            let rng = &mut Rng::with_seed(seed);
            let case = case(rng);
            let base = base(case.offsets.start);
            let Some(text) = encode(&case.map, base, 300).0 else {
                continue;
            };
            for at in 0..text.len() {
                assert_eq!(decode(&text[..at], base), None);
                let garbled = format!("{}{}{}", &text[..at], rng.alphanumeric(), &text[at + 1..]);
                assert!(garbled == text || decode(&garbled, base).is_none());
            }
            let moved = Base {
                offset: base.offset + 1,
                ..base
            };
            let renumbered = text.replacen(&base.offset.to_string(), &moved.offset.to_string(), 1);
            assert_eq!(
                (decode(&text, moved), decode(&renumbered, moved)),
                (None, None)
            );
            for topic_id in [None, TopicId::new(8)] {
                assert_eq!(decode(&text, Base { topic_id, ..base }), None);
            }
        }
    }

    #[test]
    fn no_bytes_make_the_reader_panic_and_a_later_form_says_nothing() {
        for seed in 0..300 {
            let rng = &mut Rng::with_seed(seed);
            let case = case(&mut Rng::with_seed(seed % 4));
            let mut bytes = serialize(&case.map, case.offsets.start, seed % 2);
            let at = rng.usize(1..bytes.len());
            bytes.splice(at..at, vec![rng.u8(..); rng.usize(1..11)]);
            let read = Reader(&bytes).map(i64::MAX - rng.i64(0..5000));
            assert!(read.is_none_or(|map| map.settled_count() <= 5000));
            bytes[0] = 2;
            assert_eq!(Reader(&bytes).map(0), None);
        }
    }

    #[test]
    fn over_22_000_offsets_fit_however_they_are_scattered() {
        let mut rng = Rng::with_seed(1);
        let mut map = ProgressMap::default();
        map.leader_epochs.insert(0..100_000, 3);
        for offset in (1..100_000).filter(|_| rng.bool()) {
            map.settle(offset..offset + 1);
        }
        let (_, end) = encode(&map, base(0), 4000);
        assert!((22_000..24_000).contains(&end), "{end}");
    }
}
