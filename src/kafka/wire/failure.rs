//! Why a broker cannot be reached, in words that tell the operator what to check.

use std::fmt::Display;

use crate::kafka::{Error, Fault};

#[derive(Clone, Copy, strum::Display)]
pub enum ConnectFailure {
    #[strum(to_string = "no broker answers")]
    NoResponse,
    #[strum(to_string = "the broker hangs up, so check security.protocol")]
    HungUp,
    #[strum(to_string = "the answer is not Kafka's, so check the port and security.protocol")]
    NotKafka,
    #[strum(to_string = "the broker's answer is malformed")]
    Malformed,
    #[strum(to_string = "TLS failed, so check security.protocol and the client's certificate")]
    Tls,
    #[strum(to_string = "the broker's certificate is not trusted")]
    Certificate,
    #[strum(to_string = "the broker refuses the credentials")]
    Credentials,
    #[strum(to_string = "there is no OAuth token")]
    NoToken,
    #[strum(to_string = "the broker's metadata is outdated")]
    Outdated,
}

impl ConnectFailure {
    /// The message is the kind of failure, a colon, and the details. Even wrong credentials are
    /// worth another try, since they can be reloaded.
    pub fn at(self, address: &str, details: impl Display) -> Error {
        Fault::Retriable.because(format!("{self}: {address}: {details}"))
    }

    pub fn silent(address: &str) -> Error {
        Self::NoResponse.at(address, "it did not answer in time")
    }

    pub fn is_cause_of(self, error: &Error) -> bool {
        error.message.starts_with(&self.to_string())
    }
}
