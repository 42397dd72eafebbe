//! Fuzzes the record and response decoders, built without the rest of the server.

#![no_main]
// Only the decoders of these modules are used here.
#![allow(dead_code, unused_imports)]

#[path = "../src/kafka/codec/mod.rs"]
mod codec;
#[path = "../src/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A checked CRC would keep nearly every input from the decoder.
    drop(codec::harness::records(bytes, 2, 1000, false));
    codec::harness::response(bytes);
});
