//! Compiles the protos with protox, so that building needs no protoc.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const PROTOS: &str = "windrose/v1";
/// The service on the broker's port. It is not behind the gateway, and so is left out of the API's descriptors.
const CLOUDEVENTS: &str = "io/cloudevents/v1/service.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTOS}");
    let mut files =
        fs::read_dir(PROTOS)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();

    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure().btree_map(".").compile_fds(compiler.file_descriptor_set())?;

    println!("cargo::rerun-if-changed={CLOUDEVENTS}");
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".")
        .codec_path("crate::codec::SmallBufferCodec")
        .compile_fds(protox::compile([CLOUDEVENTS], ["."])?)?;
    Ok(())
}
