//! Authenticates a connection with SASL, at its start and again before its session ends (KIP-368).

use std::{fmt::Display, ops::RangeInclusive, time::Duration};

use itertools::Itertools;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use rsasl::prelude::{Mechname, SASLClient, SASLConfig};
use tokio::time::Instant;

use super::{connection::Connection, text};
use crate::kafka::{Error, error::ConnectFailure, settings::Sasl};

/// With fewer than RFC 7677's least, the proof would make the password cheap to guess. Kafka allows
/// 16,384 at most, and an absurd count would hold a thread for hours.
const SCRAM_ITERATIONS: RangeInclusive<u64> = 4096..=1_000_000;
const LONGEST_SESSION: Duration = Duration::from_secs(24 * 3600);

struct Exchange<'a> {
    connection: &'a mut Connection,
    session_lifetime_ms: i64,
}

pub async fn authenticate_if_due(connection: &mut Connection) -> Result<(), Error> {
    if connection
        .authenticate_at
        .is_some_and(|due| Instant::now() >= due)
    {
        connection.authenticate_at = Box::pin(authenticate(connection)).await?;
    }
    Ok(())
}

/// Returns when to authenticate again, if the broker limits the session.
async fn authenticate(connection: &mut Connection) -> Result<Option<Instant>, Error> {
    let config = connection.config.clone();
    let Some(sasl) = &config.transport.sasl else {
        return Ok(None);
    };
    let began = Instant::now();
    let mut exchange = Exchange {
        connection,
        session_lifetime_ms: 0,
    };
    match sasl {
        Sasl::Password {
            mechanism,
            username,
            password,
        } => {
            exchange.handshake(mechanism).await?;
            exchange
                .with_password(mechanism, username, password)
                .await?;
        }
        Sasl::OAuthBearer => {
            let token = config.token().await;
            let token = token
                .map_err(|cause| ConnectFailure::NoToken.at(&exchange.connection.address, cause))?;
            exchange.handshake("OAUTHBEARER").await?;
            exchange.with_token(&token.value, &token.extensions).await?;
        }
    }
    let lifetime = u64::try_from(exchange.session_lifetime_ms)
        .ok()
        .filter(|&millis| millis > 0);
    Ok(lifetime.map(|millis| began + Duration::from_millis(millis).min(LONGEST_SESSION) * 4 / 5))
}

impl Exchange<'_> {
    fn refused(&self, details: impl Display) -> Error {
        ConnectFailure::Credentials.at(&self.connection.address, details)
    }

    async fn handshake(&mut self, mechanism: &str) -> Result<(), Error> {
        let request = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
        let response = self.connection.call(&request).await?;
        match (response.error_code, response.mechanisms.iter().join(", ")) {
            (0, _) => Ok(()),
            (_, offered) if offered.is_empty() => {
                Err(self.refused("it does not use SASL on this port, so check security.protocol"))
            }
            (_, offered) => Err(self.refused(format!("it offers {offered}, and not {mechanism}"))),
        }
    }

    async fn step(&mut self, message: Vec<u8>) -> Result<Vec<u8>, Error> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let response = self.connection.call(&request).await?;
        Error::check(response.error_code).map_err(|error| {
            self.refused(response.error_message.as_deref().unwrap_or(&error.message))
        })?;
        self.session_lifetime_ms = response.session_lifetime_ms;
        Ok(response.auth_bytes.into())
    }

    async fn with_password(
        &mut self,
        mechanism: &str,
        username: &str,
        password: &str,
    ) -> Result<(), Error> {
        if mechanism == "PLAIN" {
            // rsasl would normalize these, which Kafka does not.
            return self
                .step(format!("\0{username}\0{password}").into())
                .await
                .map(drop);
        }
        let config = SASLConfig::with_credentials(None, username.into(), password.into());
        let name = Mechname::parse(mechanism.as_bytes()).map_err(|error| self.refused(error))?;
        let session = config.and_then(|config| SASLClient::new(config).start_suggested(&[name]));
        let mut session = session.map_err(|error| self.refused(error))?;
        let mut challenge = None;
        loop {
            let mut message = Vec::new();
            let state = session.step(challenge.as_deref(), &mut message);
            if state.map_err(|error| self.refused(error))?.is_finished() {
                return Ok(());
            }
            let answer = self.step(message).await?;
            let attributes = answer.split(|&byte| byte == b',');
            let mut counts = attributes.filter_map(|attribute| {
                str::from_utf8(attribute.strip_prefix(b"i=")?)
                    .ok()?
                    .parse::<u64>()
                    .ok()
            });
            if let Some(count) = counts.find(|count| !SCRAM_ITERATIONS.contains(count)) {
                let (least, most) = SCRAM_ITERATIONS.into_inner();
                return Err(self.refused(format!(
                    "it asks for {count} SCRAM iterations, and only {least} to {most} are safe"
                )));
            }
            challenge = Some(answer);
        }
    }

    /// RFC 7628. `extensions` are keys and values, in turn.
    async fn with_token(&mut self, token: &str, extensions: &[String]) -> Result<(), Error> {
        let pairs = extensions
            .iter()
            .tuples()
            .map(|(key, value)| format!("{key}={value}\x01"));
        let message = format!(
            "n,,\x01auth=Bearer {token}\x01{}\x01",
            pairs.collect::<String>()
        );
        match self.step(message.into()).await? {
            refusal if refusal.is_empty() => Ok(()),
            refusal => Err(self.refused(String::from_utf8_lossy(&refusal))),
        }
    }
}
