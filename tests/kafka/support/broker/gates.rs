//! Gates between a cluster's nodes, which can cut one node off from the others.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

#[derive(Default)]
pub struct Gates {
    /// A node's id.
    pub isolated: watch::Sender<Option<u32>>,
    tasks: JoinSet<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Broker,
    Controller,
}

impl Gates {
    /// Returns the address of a gate in front of one port of a node.
    pub async fn add(&mut self, node: u32, port: Port, number: u16) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let isolated = self.isolated.subscribe();
        self.tasks.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (near, _) = listener.accept().await.unwrap();
                while connections.try_join_next().is_some() {}
                connections.spawn(carry(near, (node, port, number), isolated.clone()));
            }
        });
        address
    }
}

async fn carry(
    mut near: TcpStream,
    (node, port, number): (u32, Port, u16),
    mut isolated: watch::Receiver<Option<u32>>,
) -> io::Result<()> {
    // A request begins with its size, API key, version and correlation id, and then its client id.
    let mut header = [0; 14];
    near.read_exact(&mut header).await?;
    let mut client_id = vec![0; i16::from_be_bytes([header[12], header[13]]).max(0) as usize];
    near.read_exact(&mut client_id).await?;
    // Each client id that a node uses with a controller ends with the node's id.
    let caller = (client_id.last().filter(|_| port == Port::Controller))
        .and_then(|&last| char::from(last).to_digit(10));
    let forward = async {
        let mut far = TcpStream::connect(("127.0.0.1", number)).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        far.write_all(&[&header[..], &client_id].concat()).await?;
        copy_bidirectional(&mut near, &mut far).await.map(drop)
    };
    tokio::select! {
        biased;
        _ = isolated.wait_for(|&id| id.is_some() && (id == Some(node) || id == caller)) => Ok(()),
        ended = forward => ended,
    }
}
