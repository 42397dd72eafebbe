//! Generates the gRPC API from `proto/`. `protox` compiles it, so no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

/// KEDA's interface stays out of `proto/`, from which clients are generated.
const SCALER: &str = "src/grpc/scaler";
/// So do the calls between instances.
const FLEET: &str = "src/grpc/fleet";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed={SCALER}/externalscaler.proto");
    println!("cargo::rerun-if-changed={FLEET}/peer.proto");

    let mut files = fs::read_dir("proto/topicwire/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    files.push(PathBuf::from(SCALER).join("externalscaler.proto"));
    files.push(PathBuf::from(FLEET).join("peer.proto"));
    let descriptors = protox::compile(files, ["proto", SCALER, FLEET])?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        // Few records have one, and a call may have very many records.
        .boxed(".topicwire.v1.NewRecord.encode")
        .compile_fds(descriptors)?;
    Ok(())
}
