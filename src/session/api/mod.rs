//! The types that cross a session's boundary: its settings, commands and events.

mod command;
mod event;
mod operator;
mod options;
mod receipt;
mod retries;
mod spec;
mod takeover;

pub use command::*;
pub use event::*;
pub use operator::*;
pub use options::SessionOption;
pub use receipt::{Entry, ReceiptWriter, Span};
pub use retries::*;
pub use spec::*;
pub use takeover::{Handover, HeldRecords, Takeover};
