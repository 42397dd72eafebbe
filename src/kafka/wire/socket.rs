//! Opens a socket to a broker, and sets TLS up on it.

use std::{io, net::SocketAddr, pin::Pin};

use openssl::x509::X509VerifyResult;
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};
use tokio_openssl::SslStream;

use crate::kafka::{
    Error,
    error::ConnectFailure,
    settings::{Tls, Transport},
};

/// Tries each address of the name in turn.
pub async fn connect(address: &str, transport: &Transport) -> io::Result<TcpStream> {
    let mut targets = Vec::from_iter(lookup_host(address).await?);
    targets.retain(|target| transport.ipv6.is_none_or(|ipv6| ipv6 == target.is_ipv6()));
    // A caller may give up before a dead address does, so each attempt begins at another.
    fastrand::shuffle(&mut targets);
    let mut last_error = io::Error::other("the name has no address of broker.address.family");
    for &target in &targets {
        let time_limit = transport.setup_timeout / targets.len() as u32;
        match timeout(time_limit, connect_to(target, transport))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

async fn connect_to(target: SocketAddr, transport: &Transport) -> io::Result<TcpStream> {
    let socket = if target.is_ipv6() {
        TcpSocket::new_v6()
    } else {
        TcpSocket::new_v4()
    }?;
    socket.set_keepalive(transport.keepalive)?;
    socket.set_nodelay(transport.nodelay)?;
    // Closing then discards what is unsent, so a write that was given up cannot arrive later.
    socket.set_zero_linger()?;
    if transport.send_buffer_bytes > 0 {
        socket.set_send_buffer_size(transport.send_buffer_bytes)?;
    }
    if transport.receive_buffer_bytes > 0 {
        socket.set_recv_buffer_size(transport.receive_buffer_bytes)?;
    }
    socket.connect(target).await
}

pub async fn handshake(
    address: &str,
    socket: TcpStream,
    tls: &Tls,
) -> Result<SslStream<TcpStream>, Error> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let stream = tls.connector.configure().and_then(|configuration| {
        let configuration = configuration.verify_hostname(tls.verifies_hostname);
        let ssl = configuration.into_ssl(host.trim_matches(['[', ']', '.']))?;
        SslStream::new(ssl, socket)
    });
    let mut stream = stream.map_err(|error| ConnectFailure::Tls.at(address, error))?;
    match (
        Pin::new(&mut stream).connect().await,
        stream.ssl().verify_result(),
    ) {
        (Ok(()), _) => Ok(stream),
        (Err(error), X509VerifyResult::OK) => Err(ConnectFailure::Tls.at(address, error)),
        (Err(_), verdict) => Err(ConnectFailure::Certificate.at(address, verdict)),
    }
}

#[cfg(test)]
mod tests {
    use openssl::{
        asn1::Asn1Time,
        hash::MessageDigest,
        pkey::PKey,
        rsa::Rsa,
        ssl::{Ssl, SslAcceptor, SslMethod},
        x509::{X509, X509Name, extension::SubjectAlternativeName},
    };
    use tokio::net::TcpListener;

    use super::*;

    /// With a certificate for these names, and a client's settings that trust it.
    fn broker(names: &str) -> (SslAcceptor, Tls) {
        let key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_text("CN", "broker").unwrap();
        let subject = subject.build();
        let [today, tomorrow] = [0, 1].map(|days| Asn1Time::days_from_now(days).unwrap());
        let mut draft = X509::builder().unwrap();
        let names =
            (SubjectAlternativeName::new().dns(names)).build(&draft.x509v3_context(None, None));
        draft.set_version(2).unwrap();
        draft.append_extension(names.unwrap()).unwrap();
        draft.set_subject_name(&subject).unwrap();
        draft.set_issuer_name(&subject).unwrap();
        draft.set_not_before(&today).unwrap();
        draft.set_not_after(&tomorrow).unwrap();
        draft.set_pubkey(&key).unwrap();
        draft.sign(&key, MessageDigest::sha256()).unwrap();
        let certificate = draft.build();
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        acceptor.set_certificate(&certificate).unwrap();
        acceptor.set_private_key(&key).unwrap();
        let pem = String::from_utf8(certificate.to_pem().unwrap()).unwrap();
        let parsed = |key: &str| match key {
            "ssl.endpoint.identification.algorithm" => "https".into(),
            _ => "true".into(),
        };
        let tls = Tls::new(&[("ssl.ca.pem".into(), pem)].into(), &parsed);
        (acceptor.build(), tls.unwrap())
    }

    #[tokio::test]
    async fn a_wildcard_may_stand_for_a_part_of_one_label() {
        let (acceptor, tls) = broker("kafka-*.example.com");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (address, is_trusted) in [
            ("kafka-12.example.com:9093", true),
            ("other-12.example.com:9093", false),
            ("kafka-1.2.example.com:9093", false),
            ("kafka-1.example.com.other.net:9093", false),
            ("a.kafka-1.example.com:9093", false),
        ] {
            let near = TcpStream::connect(listener.local_addr().unwrap()).await;
            let (far, _) = listener.accept().await.unwrap();
            let mut far = SslStream::new(Ssl::new(acceptor.context()).unwrap(), far).unwrap();
            let client = handshake(address, near.unwrap(), &tls);
            let (outcome, _) = tokio::join!(client, Pin::new(&mut far).accept());
            let refusal = outcome
                .err()
                .map(|error| error.message.contains("hostname mismatch"));
            assert_eq!(refusal, (!is_trusted).then_some(true), "{address}");
        }
    }
}
