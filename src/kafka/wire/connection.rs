//! One connection to a broker.
//!
//! Invariant: a connection whose request failed or was cancelled is dropped, never used again.

use std::{
    collections::HashMap,
    io,
    ops::RangeInclusive,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use bytes::{BufMut, BytesMut};
use futures_util::FutureExt;
use kafka_protocol::{
    ResponseError,
    messages::{ApiVersionsRequest, RequestHeader},
    protocol::Encodable,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::Instant,
};

use super::{
    deadline::{Delays, Timer},
    socket::{connect, handshake},
    text,
};
use crate::{
    kafka::{
        Error, Fault, KafkaConfig,
        codec::{Api, Malformed, response_body},
        error::ConnectFailure,
    },
    model::limits::MIB,
};

trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub struct Connection {
    pub address: Arc<str>,
    pub config: Arc<KafkaConfig>,
    /// Unset once it is authenticated for good.
    pub authenticate_at: Option<Instant>,
    /// A broker that has throttled a request reads nothing from its connection before this.
    pub muted_until: Instant,
    stream: Box<dyn Stream>,
    /// That of `stream`.
    socket: RawFd,
    versions: HashMap<i16, RangeInclusive<i16>>,
    correlation_id: i32,
}

impl Connection {
    /// It has yet to be authenticated.
    pub async fn open(address: &Arc<str>, config: Arc<KafkaConfig>) -> Result<Self, Error> {
        let transport = &config.transport;
        let socket = connect(address, transport).await;
        let socket = socket.map_err(|error| ConnectFailure::NoResponse.at(address, error))?;
        let descriptor = socket.as_raw_fd();
        let stream: Box<dyn Stream> = match &transport.tls {
            Some(tls) => Box::new(handshake(address, socket, tls).await?),
            None => Box::new(socket),
        };
        let mut connection = Self {
            address: address.clone(),
            config,
            authenticate_at: Some(Instant::now()),
            muted_until: Instant::now(),
            stream,
            socket: descriptor,
            versions: HashMap::new(),
            correlation_id: 0,
        };
        connection.negotiate_versions().await?;
        Ok(connection)
    }

    async fn negotiate_versions(&mut self) -> Result<(), Error> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("topicwire"))
            .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
        let client_id = self.config.transport.client_id.clone();
        let timer = &mut self.setup_timer();
        let size = self.send(&request, 3, &client_id, timer).await?;
        // A broker that lacks version 3 refuses in the form of version 0.
        let unsupported = ResponseError::UnsupportedVersion.code().to_be_bytes();
        let frame = self.read_frame(size, timer).await?;
        let response = if frame.starts_with(&unsupported) {
            let request = ApiVersionsRequest::default();
            let size = self.send(&request, 0, &client_id, timer).await?;
            self.receive::<ApiVersionsRequest>(size, 0, timer).await?
        } else {
            self.decode::<ApiVersionsRequest>(frame, 3)?
        };
        Error::check(response.error_code)?;
        self.mute(response.throttle_time_ms);
        let apis = response.api_keys.iter();
        self.versions = apis
            .map(|api| (api.api_key, api.min_version..=api.max_version))
            .collect();
        Ok(())
    }

    fn setup_timer(&self) -> Timer {
        let transport = &self.config.transport;
        let deadline = Instant::now() + transport.setup_timeout;
        Timer::new(deadline, transport.stall_timeout, Delays::default())
    }

    fn mute(&mut self, throttle_ms: i32) {
        let throttle = Duration::from_millis(throttle_ms.try_into().unwrap_or(0));
        self.muted_until = Instant::now() + throttle;
    }

    /// For an idle connection. A broker sends nothing unasked, so one that is readable is closed.
    pub fn is_closed(&mut self) -> bool {
        self.stream.read_u8().now_or_never().is_some()
    }

    /// The newest version that both sides speak.
    pub fn version<A: Api>(&self) -> Result<i16, Error> {
        let theirs = self.versions.get(&A::KEY);
        let common = A::VERSIONS
            .rev()
            .find(|version| theirs.is_some_and(|theirs| theirs.contains(version)));
        common.ok_or_else(|| {
            let message = format!(
                "the broker at {} does not support {}",
                self.address,
                A::NAME
            );
            Fault::Unsupported.because(message)
        })
    }

    /// For the requests that set a connection up.
    pub async fn call<A: Api>(&mut self, request: &A) -> Result<A::Response, Error> {
        let version = self.version::<A>()?;
        let client_id = self.config.transport.client_id.clone();
        let timer = &mut self.setup_timer();
        let size = self.send(request, version, &client_id, timer).await?;
        self.receive::<A>(size, version, timer).await
    }

    /// Waits until the response begins, and returns its size for [`Connection::receive`].
    pub(super) async fn send<A: Api>(
        &mut self,
        request: &A,
        version: i16,
        client_id: &str,
        timer: &mut Timer,
    ) -> Result<usize, Error> {
        timer.wait_out(self.muted_until).await;
        let is_first = self.correlation_id == 0;
        self.correlation_id = self.correlation_id % i32::MAX + 1;
        let header = RequestHeader::default()
            .with_request_api_key(A::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(text(client_id)));
        let mut frame = BytesMut::zeroed(4);
        let encoded = header.encode(&mut frame, if A::is_flexible(version) { 2 } else { 1 });
        encoded
            .and_then(|()| request.write(&mut frame, version))
            .map_err(|error| {
                Fault::Refused.because(format!(
                    "cannot encode {} version {version}: {error}",
                    A::NAME
                ))
            })?;
        let length = frame.len() as i32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());

        let exchange = async {
            self.write_frame(&frame, timer).await?;
            // The size and the correlation id, in one read.
            timer.limit(self.socket, self.stream.read_i64()).await
        };
        let prefix = exchange.await.map_err(|error| self.broken(error))?;
        let size = (prefix >> 32) - 4;
        let limit = if is_first {
            MIB
        } else {
            self.config.transport.max_response_bytes
        };
        let is_answer = prefix as i32 == self.correlation_id;
        match usize::try_from(size) {
            Ok(size) if is_answer && size <= limit => Ok(size),
            _ if is_first => {
                let began = format!("it begins with \"{}\"", prefix.to_be_bytes().escape_ascii());
                Err(ConnectFailure::NotKafka.at(&self.address, began))
            }
            _ if !is_answer => Err(self.malformed::<A>("it answers another request".into())),
            _ => Err(self.malformed::<A>(Malformed(format!(
                "it claims {size} bytes, and receive.message.max.bytes is {limit}"
            )))),
        }
    }

    async fn write_frame(&mut self, mut frame: &[u8], timer: &mut Timer) -> io::Result<()> {
        timer.on_request_begun();
        loop {
            match timer.limit(self.socket, self.stream.write(frame)).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written if written == frame.len() => return Ok(()),
                written => frame = &frame[written..],
            }
            timer.on_progress();
        }
    }

    pub(super) async fn receive<A: Api>(
        &mut self,
        size: usize,
        version: i16,
        timer: &mut Timer,
    ) -> Result<A::Response, Error> {
        let frame = self.read_frame(size, timer).await?;
        self.decode::<A>(frame, version)
    }

    async fn read_frame(&mut self, size: usize, timer: &mut Timer) -> Result<BytesMut, Error> {
        let mut frame = BytesMut::with_capacity(size).limit(size);
        timer.on_response_begun();
        while frame.has_remaining_mut() {
            let read = self.stream.read_buf(&mut frame);
            match timer.limit(self.socket, read).await {
                Ok(0) => return Err(self.broken(io::ErrorKind::UnexpectedEof.into())),
                Ok(_) if frame.has_remaining_mut() => timer.on_progress(),
                Ok(_) => {}
                Err(error) => return Err(self.broken(error)),
            }
        }
        Ok(frame.into_inner())
    }

    fn decode<A: Api>(&mut self, frame: BytesMut, version: i16) -> Result<A::Response, Error> {
        let body = response_body::<A>(&frame.freeze(), version);
        let decoded = body.and_then(|body| A::read(body, version));
        let decoded = decoded.map_err(|cause| self.malformed::<A>(cause))?;
        self.mute(decoded.throttle_ms);
        Ok(decoded.response)
    }

    fn malformed<A: Api>(&self, cause: Malformed) -> Error {
        let error = ConnectFailure::Malformed.at(&self.address, format!("{}: {cause}", A::NAME));
        Fault::Malformed.because(error.message)
    }

    /// A broker says nothing of a wrong protocol. It closes the connection at the first request,
    /// or at the second if it expects SASL. TLS 1.3 refuses a certificate only at the first read.
    fn broken(&self, error: io::Error) -> Error {
        if error.kind() == io::ErrorKind::TimedOut {
            return ConnectFailure::silent(&self.address);
        }
        let failure = match self.correlation_id {
            1 if self.config.transport.tls.is_some() => ConnectFailure::Tls,
            1 | 2 => ConnectFailure::HungUp,
            _ => ConnectFailure::NoResponse,
        };
        match error.kind() {
            io::ErrorKind::UnexpectedEof => failure.at(&self.address, "the connection was closed"),
            _ => failure.at(&self.address, error),
        }
    }
}
