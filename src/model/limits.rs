//! Bounds on what a caller may ask for. `docs/limits.md` states each one.

use std::time::Duration;

pub const MIB: usize = 1 << 20;

/// Settings, policies, certificates and keys.
pub const SETTINGS_FILE_BYTES: usize = 4 * MIB;
pub const LIST_ITEMS: usize = 10_000;
/// A resumed session lists every partition that its pattern took.
pub const OFFSETS: usize = 100_000;
/// The items of all the lists of one message, checked before it is decoded. No request that is
/// within the limits of its own lists has more.
pub const MESSAGE_ITEMS: usize = OFFSETS + LIST_ITEMS;
/// The same for a whole request, where most are the headers of its records.
pub const REQUEST_ITEMS: usize = 2_000_000;
pub const PATTERN_BYTES: usize = 16 * 1024;
pub const COMPILED_PATTERN_BYTES: usize = 4 * MIB;
/// Group, client and command ids.
pub const ID_BYTES: usize = 1024;
/// Leaves room for the rest of a broadcast's id.
pub const BROADCAST_PREFIX_BYTES: usize = 960;
/// What Kafka's protocol can carry. GroupService works on any client's groups.
pub const ANY_GROUP_ID_BYTES: usize = 32_767;
pub const DELETE_WAIT: Duration = Duration::from_secs(1800);
pub const LOG_WATCHES: usize = 32;
pub const WINDOW_RECORDS: usize = 1_000_000;
pub const WINDOW_BYTES: usize = 1024 * MIB;
pub const SMALLEST_MESSAGE_BYTES: usize = 1024;
pub const ACK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
pub const NACK_DELAY: Duration = Duration::from_secs(24 * 3600);
pub const BACKOFF_STEPS: usize = 100;
/// A record that waits holds up its partition for every worker of the queue.
pub const QUEUE_DELAY: Duration = Duration::from_secs(60);
/// Of those that a Reply names.
pub const IGNORED_IDS: usize = 10_000;
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(3600);
/// A classic group's rebalance waits for every drain, and for five minutes at most.
pub const CLASSIC_DRAIN_TIMEOUT: Duration = Duration::from_secs(240);
/// Kafka's default for `offset.metadata.max.bytes`.
pub const COMMIT_METADATA_BYTES: usize = 4096;
/// A longer reason is cut, since a stack trace should not cost a client its nack.
pub const NACK_REASON_BYTES: usize = 2048;
/// A record above this is large: sessions share one copy of it, which waits for room.
pub const SMALL_RECORD_BYTES: usize = 64 * 1024;
/// librdkafka writes at most 1,000,000,000 bytes, and a dead letter has more headers than its record.
pub const RECORD_BYTES: usize = 990_000_000;
/// Runs of records in the receipts of a takeover. The largest window has half as many records.
pub const RECEIPT_ENTRIES: usize = 2 * WINDOW_RECORDS;
pub const WAITING_COMMITS: usize = 10_000;
pub const PRODUCE_RECORDS: usize = 100_000;
pub const PRODUCE_REQUEST_BYTES: usize = 32 * MIB;
/// An Ack may have as many outputs as a Produce.
pub const COMMAND_BYTES: usize = PRODUCE_REQUEST_BYTES;
/// A request about groups may list many offsets.
pub const GROUP_REQUEST_BYTES: usize = 8 * MIB;
/// Any other request.
pub const REQUEST_BYTES: usize = 4 * MIB;
/// A request for health or reflection.
pub const STANDARD_REQUEST_BYTES: usize = 64 * 1024;
/// Commands that are decoded and wait for their session. One larger command waits alone.
pub const QUEUED_COMMAND_BYTES: usize = MIB;
/// Replies and other events that a client has not read.
pub const UNREAD_EVENT_BYTES: usize = 16 * MIB;
/// A pause is stored with each partition's commit.
pub const PAUSE_REASON_BYTES: usize = 200;
pub const PAUSE_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);
/// Addresses, over all `--peer` names.
pub const PEERS: usize = 256;
/// Listings and replays of dead letters that run at once.
pub const DEAD_LETTER_SCANS: usize = 16;
pub const DEAD_LETTER_REASONS: usize = 1000;
pub const REPLAY_RECORDS: u64 = 10_000_000;
/// Keys and prefixes of one filter, and the values of one condition.
pub const FILTER_VALUES: usize = 10_000;
/// On headers, and as many on fields.
pub const FILTER_CONDITIONS: usize = 16;
pub const FILTER_BYTES: usize = MIB;
pub const KEY_PREFIX_BYTES: usize = 256;
pub const POINTER_STEPS: usize = 32;
pub const LAST_RECORDS: u32 = 1_000_000;
/// A schema with all that it refers to.
pub const SCHEMA_BYTES: usize = 4 * MIB;
pub const SCHEMA_REFERENCES: usize = 200;
/// Of a schema's text, and of a decoded value.
pub const NESTING: usize = 100;
pub const DECODED_BYTES: usize = 16 * MIB;
/// All the records of one call once they are encoded, which defaults can make larger than their JSON.
pub const ENCODED_CALL_BYTES: usize = 2 * PRODUCE_REQUEST_BYTES;
/// Fields and list items of one value that is held as a tree, in which each takes memory.
pub const VALUE_ITEMS: usize = 500_000;
