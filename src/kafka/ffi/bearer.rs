//! Hands an OAuth token to every live handle. librdkafka would ask each for its own, and only
//! while it is polled.

use std::{collections::HashSet, ffi::c_int, ops::Deref, ptr, sync::Arc};

use jiff::Timestamp;
use parking_lot::Mutex;
use rdkafka::{
    bindings as c,
    producer::{Producer, ProducerContext, ThreadedProducer},
};

use super::{c_string, check};
use crate::kafka::{Error, Fault};

#[derive(Clone)]
pub struct Token {
    pub value: String,
    pub expires_ms: i64,
    pub principal: String,
    /// Keys and values, in turn.
    pub extensions: Vec<String>,
}

#[derive(Default)]
pub struct TokenRegistry(Mutex<State>);

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// The addresses of handles, each valid while its [`Registration`] lives.
    handles: HashSet<usize>,
}

impl TokenRegistry {
    pub fn distribute(&self, token: Token) -> Result<(), Error> {
        let mut state = self.0.lock();
        for &handle in &state.handles {
            // SAFETY: a registration takes this lock before its handle is destroyed.
            unsafe { give(&token, ptr::with_exposed_provenance_mut(handle)) }?;
        }
        state.token = Some(token);
        Ok(())
    }

    pub fn valid_token(&self) -> Option<Token> {
        let now = Timestamp::now().as_millisecond();
        self.0
            .lock()
            .token
            .clone()
            .filter(|token| token.expires_ms > now)
    }
}

struct Registration(Arc<TokenRegistry>, usize);

impl Registration {
    /// # Safety
    /// `handle` is valid until the result is dropped.
    unsafe fn new(registry: Arc<TokenRegistry>, handle: *mut c::rd_kafka_t) -> Self {
        let mut state = registry.0.lock();
        if let Some(token) = &state.token {
            // SAFETY: as required of the caller. If the token has expired, the next one reaches it.
            unsafe { give(token, handle) }.ok();
        }
        state.handles.insert(handle.expose_provenance());
        drop(state);
        Self(registry, handle.addr())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.0.lock().handles.remove(&self.1);
    }
}

/// A producer that is given tokens.
pub struct RegisteredProducer<C: ProducerContext + 'static> {
    // Declared first, so that it is dropped first.
    _registration: Option<Registration>,
    producer: ThreadedProducer<C>,
}

impl<C: ProducerContext + 'static> RegisteredProducer<C> {
    pub fn new(producer: ThreadedProducer<C>, registry: Option<Arc<TokenRegistry>>) -> Self {
        let handle = producer.client().native_ptr();
        Self {
            // SAFETY: the producer is dropped after the registration.
            _registration: registry.map(|registry| unsafe { Registration::new(registry, handle) }),
            producer,
        }
    }
}

impl<C: ProducerContext + 'static> Deref for RegisteredProducer<C> {
    type Target = ThreadedProducer<C>;

    fn deref(&self) -> &Self::Target {
        &self.producer
    }
}

/// # Safety
/// `handle` is valid.
unsafe fn give(token: &Token, handle: *mut c::rd_kafka_t) -> Result<(), Error> {
    let value = c_string(&token.value)?;
    let principal = c_string(&token.principal)?;
    let extensions = token.extensions.iter().map(|extension| c_string(extension));
    let extensions = extensions.collect::<Result<Vec<_>, _>>()?;
    let mut pointers = Vec::from_iter(extensions.iter().map(|extension| extension.as_ptr()));
    let mut why = [0; 512];
    // SAFETY: every argument is valid for the call, which copies what it keeps.
    let code = unsafe {
        c::rd_kafka_oauthbearer_set_token(
            handle,
            value.as_ptr(),
            token.expires_ms,
            principal.as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            why.as_mut_ptr(),
            why.len(),
        )
    };
    // Its own words may quote the token.
    let refused = |_| Fault::Refused.because("the token, or a SASL extension, is malformed");
    check(code as c_int).map_err(refused)
}
