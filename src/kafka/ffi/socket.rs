//! What the kernel knows of a socket, and Rust's libraries do not tell.

use std::{
    ffi::{c_int, c_ulong},
    os::fd::RawFd,
};

/// From `linux/sockios.h`.
const SIOCOUTQ: c_ulong = 0x5411;

unsafe extern "C" {
    fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
}

/// The bytes that were written to a TCP socket, and that its peer has yet to acknowledge. Zero if
/// the system does not say.
pub fn unacknowledged_bytes(socket: RawFd) -> usize {
    let mut bytes: c_int = 0;
    if cfg!(target_os = "linux") {
        // SAFETY: this request changes nothing, and writes one integer or fails.
        unsafe { ioctl(socket, SIOCOUTQ, &raw mut bytes) };
    }
    bytes.try_into().unwrap_or(0)
}
