//! Writes the frames of a large message to the socket together.
//!
//! The gRPC libraries of Go, Java and Node.js take frames of only 16 KiB, and h2 flushes after each.
//! A system call and a wake-up for every frame would cost both sides more than a copy does.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_write_buf;

/// HTTP/2's default. A write of this size is most likely followed by the rest of its message.
const FRAME_BYTES: usize = 16 * 1024;
const GATHERED_BYTES: usize = 256 * 1024;

pub struct Gathering<S> {
    stream: S,
    /// It takes no memory while it is empty.
    unsent: BytesMut,
    /// The last write was a whole frame, and nothing has asked for a flush since.
    expects_more: bool,
}

impl<S: AsyncWrite + Unpin> Gathering<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            unsent: BytesMut::new(),
            expects_more: false,
        }
    }

    fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            let stream = Pin::new(&mut self.stream);
            if ready!(poll_write_buf(stream, context, &mut self.unsent))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        self.unsent = BytesMut::new();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathering<S> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let is_frame = (FRAME_BYTES..2 * FRAME_BYTES).contains(&length);
        if length > self.unsent.capacity() - self.unsent.len() {
            ready!(self.poll_send(context))?;
            if !is_frame {
                return Pin::new(&mut self.stream).poll_write_vectored(context, parts);
            }
            self.unsent.reserve(GATHERED_BYTES);
        }
        (parts.iter()).for_each(|part| self.unsent.extend_from_slice(part));
        self.expects_more = is_frame;
        Poll::Ready(Ok(length))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.expects_more) {
            // h2 flushes whenever it is polled, so the bytes go out even if no more follow.
            context.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Gathering<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use bytes::Bytes;
    use http_body_util::{BodyExt, StreamBody};
    use hyper::{Request, Response, body::Frame, service::service_fn};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use tokio_stream::StreamExt;
    use tokio_util::task::AbortOnDropHandle;

    use super::*;

    /// The response stays open, so nothing that follows could push its last frame out.
    #[tokio::test]
    async fn a_message_of_any_size_arrives_whole_though_nothing_follows_it() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for length in [
            1,
            FRAME_BYTES,
            FRAME_BYTES + 1,
            5 * FRAME_BYTES,
            40 * FRAME_BYTES + 9,
        ] {
            let message = Bytes::from_iter((0..length).map(|_| rng.u8(..)));
            let (near, far) = tokio::io::duplex(10_000);
            let respond = service_fn(|_| {
                let frame = Ok::<_, Infallible>(Frame::data(message.clone()));
                let frames = tokio_stream::once(frame).chain(tokio_stream::pending());
                async { Ok::<_, Infallible>(Response::new(StreamBody::new(frames))) }
            });
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(Gathering::new(far)), respond);
            let client = async {
                let handshake =
                    hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near));
                let (mut sender, connection) = handshake.await.unwrap();
                let _task = AbortOnDropHandle::new(tokio::spawn(connection));
                let request = Request::new(String::new());
                let mut body = sender.send_request(request).await.unwrap().into_body();
                let mut received = Vec::new();
                while received.len() < length {
                    received.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
                }
                received
            };
            tokio::select! {
                received = client => assert!(received == message),
                ended = server => panic!("{ended:?}"),
                () = tokio::time::sleep(Duration::from_secs(30)) => panic!("{length} bytes are stuck"),
            }
        }
    }
}
