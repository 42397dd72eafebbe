//! Generates the gRPC API from `proto/`. `protox` compiles it, so no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

/// KEDA's interface stays out of `proto/`, from which clients are generated.
const SCALER: &str = "src/grpc/scaler";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed={SCALER}/externalscaler.proto");

    let mut files = fs::read_dir("proto/topicwire/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    files.push(PathBuf::from(SCALER).join("externalscaler.proto"));
    let descriptors = protox::compile(files, ["proto", SCALER])?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(descriptors)?;
    Ok(())
}
