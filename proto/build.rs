//! Generates the messages and the service from the .proto files. protox stands in for protoc.

use std::{env, fs, path::Path};

use prost::Message;

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=memtrace");
    let file = protox::compile(["memtrace/file/v2/piece.proto"], ["."])?;
    tonic_prost_build::configure().extern_path(".memtrace.v1", "crate").compile_fds(file)?;
    let descriptors = protox::compile(["memtrace/v1/memtrace.proto"], ["."])?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(tonic_prost_build::configure().build_transport(false).compile_fds(descriptors)?)
}
