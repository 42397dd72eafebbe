//! One consumer, run for one client.
//!
//! [`machine`] decides what is sent and committed, and does no I/O. [`driver`] runs it between the
//! client, the topic watcher and Kafka: on a thread of its own if the session has a group, and else
//! as a task. The latter kind is called a listener.

mod broadcast;
mod dead_letters;
mod driver;
mod event;
mod feed;
mod machine;
mod membership;
mod nudge;
mod opening;
mod outbox;
mod placement;
mod registry;
mod seek;
mod slots;
mod spec;
mod subscription;
mod summary;
mod warrant;

pub use event::{Command, Delivery, Event, Nack, Notice, Request, Scope, Seek, Start};
pub use feed::Hubs;
pub use outbox::Events;
pub use registry::{Services, Sessions, shutting_down};
pub use slots::{Capacity, Slots};
pub use spec::{DeadLetterPolicy, Group, MissingOffset, RetryPolicy, Source, Spec, Window};
pub use summary::Summary;
