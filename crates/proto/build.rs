//! Compiles the protocols with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const ROOT: &str = "../../proto";

fn protos_in(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(format!("{ROOT}/{folder}"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={ROOT}");
    let public = protos_in("sandtree/v1")?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.bin"), protox::compile(&public, [ROOT])?.encode_to_vec())?;

    let all = [public, protos_in("sandtree/guest/v1")?, protos_in("sandtree/builder/v1")?].concat();
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(protox::compile(all, [ROOT])?)?;
    Ok(())
}
