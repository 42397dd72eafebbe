//! The gRPC services. Each handler validates, calls the domain, and converts.

mod access;
mod admission;
mod auth;
mod batch;
mod commands;
mod consumer;
mod dead_letters;
mod deadline;
mod events;
mod fields;
mod filter;
mod fleet;
mod group;
mod inbound;
mod lag;
mod methods;
mod new_record;
mod open;
mod operator;
mod paging;
mod producer;
mod scaler;
mod schema;
mod status;
mod streams;
mod topic;

pub use access::AccessApi;
pub use admission::admit;
pub use auth::authorize;
pub use consumer::ConsumerApi;
pub use dead_letters::DeadLetterApi;
pub use fleet::{Fleet, PeerConfig, PeerTls};
pub use group::GroupApi;
pub use lag::LagApi;
pub use methods::known_method;
pub use operator::OperatorApi;
pub use producer::ProducerApi;
pub use scaler::ScalerApi;
pub use topic::TopicApi;

/// Every `.proto` file, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
