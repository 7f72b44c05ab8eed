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

    let mut all = public;
    for package in ["guest", "builder", "deletions"] {
        all.extend(protos_in(&format!("sandtree/{package}/v1"))?);
    }
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    let generator = tonic_prost_build::configure().bytes(".").btree_map(".");
    generator.compile_fds_with_config(protox::compile(all, [ROOT])?, config)?;
    Ok(())
}
