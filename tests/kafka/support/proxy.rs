//! A TCP proxy on loopback that can go silent.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::transport::Channel;

pub struct Proxy {
    address: String,
    frozen: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Sends connections to each of `targets` in turn.
    pub async fn to(targets: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let targets: Vec<_> = targets.iter().map(|it| it.to_string()).collect();
        let frozen = CancellationToken::new();
        let freeze = frozen.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            for target in targets.iter().cycle() {
                let (mut near, _) = listener.accept().await.unwrap();
                let (mut far, freeze) = (TcpStream::connect(target).await.unwrap(), freeze.clone());
                connections.spawn(async move {
                    let copied =
                        freeze.run_until_cancelled(copy_bidirectional(&mut near, &mut far));
                    if copied.await.is_none() {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        Self {
            address,
            frozen,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address))
            .unwrap()
            .connect_lazy()
    }

    /// The connections stay open, and carry nothing more.
    pub fn freeze(&self) {
        self.frozen.cancel();
    }
}
