//! Safe owners of librdkafka's C objects, for what the `rdkafka` crate lacks or gets wrong:
//! OAuth tokens, truststores, and records that are produced without a copy.

mod bearer;
mod destination;
mod socket;
mod trust;

use std::{
    borrow::Cow,
    ffi::{CStr, CString, c_char, c_int},
};

pub use bearer::{RegisteredProducer, Token, TokenRegistry};
pub use destination::{Destination, HoldsValues};
use rdkafka::bindings as c;
pub use socket::unacknowledged_bytes;
pub use trust::verify_as_java_does;

use super::{Error, Fault};

// The bindings type error codes as a Rust enum, for which a code from a newer broker would be
// undefined behaviour. These declarations keep them as integers.
unsafe extern "C" {
    safe fn rd_kafka_err2str(code: c_int) -> *const c_char;
    fn rd_kafka_error_code(error: *const c::rd_kafka_error_t) -> c_int;
}

fn check(code: c_int) -> Result<(), Error> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the text is static or thread-local, and is copied at once.
    Err(Fault::of(code).because(unsafe { text(rd_kafka_err2str(code)) }))
}

/// # Safety
/// `error` is null, or valid and ours to destroy.
unsafe fn check_owned(error: *mut c::rd_kafka_error_t) -> Result<(), Error> {
    // SAFETY: as required of the caller. Each of these takes null, and the text is copied first.
    unsafe {
        let result = match rd_kafka_error_code(error) {
            0 => Ok(()),
            code => Err(Fault::of(code).because(text(c::rd_kafka_error_string(error)))),
        };
        c::rd_kafka_error_destroy(error);
        result
    }
}

/// # Safety
/// `text` is null or a C string that lives for `'a`.
unsafe fn text<'a>(text: *const c_char) -> Cow<'a, str> {
    if text.is_null() {
        return Cow::Borrowed("");
    }
    // SAFETY: as required of the caller.
    unsafe { CStr::from_ptr(text) }.to_string_lossy()
}

fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Fault::Refused.because("a name holds a NUL character"))
}

/// Whether a record that failed may be in the log all the same.
pub fn may_be_stored(message: &rdkafka::message::BorrowedMessage<'_>) -> bool {
    // SAFETY: the message is valid while it is borrowed.
    let status = unsafe { c::rd_kafka_message_status(message.ptr()) };
    status != c::rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED
}
