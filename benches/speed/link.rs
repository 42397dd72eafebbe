//! A link with latency, which unlike the tests' proxy carries any amount of data at once.

use std::time::Duration;

use bytes::BytesMut;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

pub const ROUND_TRIP: Duration = Duration::from_millis(30);
const CHUNK_BYTES: usize = 256 * 1024;
const CHUNKS_UNDER_WAY: usize = 4096;

pub struct Link {
    pub address: String,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub async fn to(target: &str, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, target) = (listener.local_addr().unwrap(), target.to_owned());
        let task = tokio::spawn(async move {
            let mut directions = JoinSet::new();
            loop {
                let near = listener.accept().await.unwrap().0;
                let far = TcpStream::connect(&target).await.unwrap();
                let [near, far] = [near, far].map(|stream| {
                    stream.set_nodelay(true).unwrap();
                    stream.into_split()
                });
                directions.spawn(carry(near.0, far.1, round_trip / 2));
                directions.spawn(carry(far.0, near.1, round_trip / 2));
            }
        });
        Self {
            address: address.to_string(),
            _task: AbortOnDropHandle::new(task),
        }
    }
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) -> io::Result<()> {
    let (sender, mut receiver) = mpsc::channel(CHUNKS_UNDER_WAY);
    let read = async move {
        let mut buffer = BytesMut::with_capacity(CHUNK_BYTES);
        while from.read_buf(&mut buffer).await? > 0 {
            let chunk = (Instant::now() + delay, buffer.split());
            sender.send(chunk).await.map_err(io::Error::other)?;
            if buffer.capacity() < CHUNK_BYTES / 4 {
                buffer.reserve(CHUNK_BYTES);
            }
        }
        Ok(())
    };
    let write = async {
        while let Some((due, chunk)) = receiver.recv().await {
            sleep_until(due).await;
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
