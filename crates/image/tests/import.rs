//! Files become images. What is in an image is read back with squashfs-tools, and no VM.
#![allow(clippy::unwrap_used)]

use std::{fs, path::PathBuf, process::Command};

use sandtree_image::{Cache, Image, Quiet, import, layer, sha256, tool};
use tar::{Builder, EntryType, Header};

/// `cap_dac_override,cap_fowner=ep`. Its fifth byte is a line feed.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\x0a\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

struct Bench(tempfile::TempDir);

impl Bench {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn import(&self, bytes: &[u8]) -> Result<Image, String> {
        fs::write(self.path("input"), bytes).unwrap();
        import(&Cache::at(self.path("cache")), &self.path("input"), &Quiet).map_err(|error| format!("{error:#}"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, script: &str) -> Vec<u8> {
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]).current_dir(self.0.path());
        tool::output(command).unwrap()
    }

    /// Lines of mode, owner and name.
    fn list(&self, image: &Image) -> Vec<String> {
        let listing = self.shell(&format!("unsquashfs -lln -d '' '{}'", image.path.display()));
        let line = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let name = line.split_once(" /").map_or("", |(_, name)| name);
            format!("{} {} /{name}", words[0], words[1])
        };
        String::from_utf8(listing).unwrap().lines().map(line).collect()
    }
}

/// Writes the name as it is given, as `Builder` would tidy or refuse it.
fn add(tarball: &mut Builder<Vec<u8>>, kind: EntryType, name: &str, mode: u32, owner: u64, body: &str) {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(owner);
    header.set_gid(owner);
    header.set_username("daemon").unwrap();
    let data = if kind.is_file() { body } else { "" };
    if !kind.is_file() {
        header.set_link_name_literal(body).unwrap();
    }
    header.set_size(data.len() as u64);
    header.set_cksum();
    tarball.append(&header, data.as_bytes()).unwrap();
}

fn files(names: &[&str]) -> Vec<u8> {
    let mut tarball = Builder::new(Vec::new());
    for name in names {
        add(&mut tarball, EntryType::Regular, name, 0o755, 0, name);
    }
    tarball.into_inner().unwrap()
}

fn system() -> Vec<u8> {
    let mut tarball = Builder::new(Vec::new());
    add(&mut tarball, EntryType::Directory, "./", 0o755, 0, "");
    add(&mut tarball, EntryType::Symlink, "./bin", 0o777, 0, "./usr//bin");
    add(&mut tarball, EntryType::Regular, "./usr/bin/sh", 0o4755, 0, "shell");
    add(&mut tarball, EntryType::Link, "./usr/bin/dash", 0o4755, 0, "./usr/bin/sh");
    tarball.append_pax_extensions([("SCHILY.xattr.security.capability", CAPABILITY)]).unwrap();
    add(&mut tarball, EntryType::Regular, "./usr/bin/ping", 0o755, 0, "ping");
    add(&mut tarball, EntryType::Directory, "./home/", 0o2750, 3_000_000, "");
    add(&mut tarball, EntryType::Directory, "./tmp/", 0o1777, 0, "");
    tarball.into_inner().unwrap()
}

#[test]
fn owners_modes_links_and_capabilities_survive() {
    let bench = Bench::new();
    let image = bench.import(&system()).unwrap();
    let expected = [
        "drwxr-xr-x 0/0 /",
        "lrwxrwxrwx 0/0 /bin -> ./usr//bin",
        "drwxr-s--- 3000000/3000000 /home",
        "drwxrwxrwt 0/0 /tmp",
        "drwxr-xr-x 0/0 /usr",
        "drwxr-xr-x 0/0 /usr/bin",
        "-rwsr-xr-x 0/0 /usr/bin/dash",
        "-rwxr-xr-x 0/0 /usr/bin/ping",
        "-rwsr-xr-x 0/0 /usr/bin/sh",
    ];
    assert_eq!(bench.list(&image), expected);
    let unpack = format!("unsquashfs -no-xattrs -d out '{}' usr >&2", image.path.display());
    assert_eq!(bench.shell(&format!("{unpack}; stat -c %h out/usr/bin/dash; cat out/usr/bin/dash")), b"2\nshell");
    // Only root could unpack a capability, so look for it in the image, where that table is not compressed.
    assert!(fs::read(&image.path).unwrap().windows(CAPABILITY.len()).any(|bytes| bytes == CAPABILITY));
}

#[test]
fn every_compression_gives_the_same_image() {
    let bench = Bench::new();
    fs::write(bench.path("root.tar"), system()).unwrap();
    let plain = bench.import(&system()).unwrap();
    let sha256 = bench.shell(&format!("sha256sum <'{}' | head -c 64", plain.path.display()));
    assert_eq!(plain.digest, format!("sha256:{}", String::from_utf8(sha256).unwrap()));
    for bytes in
        [bench.shell("gzip <root.tar"), bench.shell("xz <root.tar"), zstd::encode_all(&system()[..], 1).unwrap()]
    {
        assert_eq!(bench.import(&bytes).unwrap().digest, plain.digest);
        assert!(bench.import(&bytes[..bytes.len() - 3]).unwrap_err().contains("damaged"));
    }
}

#[test]
fn long_names_and_sparse_files_survive_each_of_tars_formats() {
    let bench = Bench::new();
    let long = "n".repeat(150);
    bench.shell(&format!(
        "mkdir -p root/{long}; cd root; echo text >{long}/é; ln {long}/é hard; ln -s {long}//é soft; \
         truncate -s 1M sparse; echo end >>sparse"
    ));
    for options in ["--format=gnu --sparse", "--format=posix"] {
        let image = bench.import(&bench.shell(&format!("tar {options} -C root -c ."))).unwrap();
        let unpack = format!("rm -rf out; unsquashfs -d out '{}' >&2", image.path.display());
        assert_eq!(
            bench.shell(&format!("{unpack}; diff -r --no-dereference root out >&2; stat -c %h out/hard")),
            b"2\n"
        );
    }
}

#[test]
fn a_links_target_keeps_its_start_at_any_length_in_a_tarball_and_in_a_layer() {
    let bench = Bench::new();
    fs::create_dir(bench.path("root")).unwrap();
    for (number, start) in ["/", "./", "../../"].into_iter().enumerate() {
        for length in [99, 100, 101, 512, 4095] {
            let name = format!("root/{number}-{length:0>width$}", width = length.min(200));
            std::os::unix::fs::symlink(format!("{start:x<length$}"), bench.path(&name)).unwrap();
        }
    }
    for format in ["gnu", "posix"] {
        let imported = bench.import(&bench.shell(&format!("tar --format={format} -C root -c ."))).unwrap().path;
        let (input, diff_id) = (fs::File::open(bench.path("input")).unwrap(), sha256(&bench.path("input")).unwrap());
        let folder = tempfile::tempdir().unwrap();
        let layer = layer::convert(input, &format!("sha256:{diff_id}"), folder.path(), &|| Ok(())).unwrap();
        for image in [imported, layer.file.unwrap()] {
            let unpack = format!("rm -rf out; unsquashfs -d out '{}' >&2", image.display());
            bench.shell(&format!("{unpack}; diff -r --no-dereference root out >&2"));
        }
    }
}

#[test]
fn only_a_tarball_that_can_run_it_gets_the_script() {
    let has_script = |names: &[&str]| Bench::new().import(&files(names)).unwrap().warm_script.is_some();
    assert!(!has_script(&["/app"]) && !has_script(&["bin/sh"]));
    assert!(has_script(&["bin/sh", "bin/mkdir", "usr/bin/chown"]));
}

#[test]
fn a_whole_ext4_file_is_used_as_it_is() {
    let bench = Bench::new();
    let bytes = bench.shell("truncate -s 4M disk; mkfs.ext4 -q disk >&2; cat disk");
    assert_eq!(bench.import(&bytes).unwrap().path, bench.path("input"));
    assert!(bench.import(&bytes[..1 << 20]).unwrap_err().contains("cut short"));
}

#[test]
fn what_is_no_root_file_system_is_refused_with_the_reason() {
    let bench = Bench::new();
    let mut dangling = Builder::new(Vec::new());
    add(&mut dangling, EntryType::Link, "a", 0o644, 0, "b");
    for (bytes, reason) in [
        (Vec::new(), "neither a tarball"),
        (b"<html>Not found</html>".to_vec(), "neither a tarball"),
        (b"QFI\xfb".to_vec(), "whole disk"),
        (bench.shell("echo text | gzip"), "holds no tarball"),
        (files(&["etc/../../escape"]), "`..`"),
        (files(&["a", "./a"]), "twice"),
        (files(&["a", "a/b"]), "a/b"),
        (files(&["rootfs/bin/sh"]), "under \"rootfs\""),
        (files(&["manifest.json"]), "docker export"),
        (files(&["some-file"])[..515].to_vec(), "ends in the middle"),
        (files(&["one", "two"])[..1024].to_vec(), "cut short"),
        (dangling.into_inner().unwrap(), "not before it"),
    ] {
        let error = bench.import(&bytes).unwrap_err();
        assert!(error.contains(reason), "{reason}: {error}");
    }
    assert!(fs::read_dir(bench.path("cache")).unwrap().all(|entry| entry.unwrap().path().is_file()));
}
