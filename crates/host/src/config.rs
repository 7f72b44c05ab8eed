//! `config.toml`.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};

const MAX_BYTES: u64 = 1 << 20;

/// The whole file. `D`, `G` and `A` are the daemon's, gateway's and agent's tables, which this crate does not look into.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Configuration<D: Default, G: Default = (), A: Default = ()> {
    pub host: HostSettings,
    pub emulated: EmulatedSettings,
    pub daemon: D,
    pub gateway: G,
    pub agent: A,
}

/// The `[host]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSettings {
    pub engine: EngineChoice,
    pub listen: IpAddr,
    /// What the home's clients call the daemon, in place of its address.
    #[serde(deserialize_with = "name")]
    pub name: Option<String>,
    pub log_format: LogFormat,
    #[serde(deserialize_with = "port")]
    pub port: Option<u16>,
    pub firecracker_dir: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
}

impl Default for HostSettings {
    fn default() -> Self {
        Self {
            engine: EngineChoice::default(),
            listen: Ipv4Addr::LOCALHOST.into(),
            name: None,
            log_format: LogFormat::default(),
            port: None,
            firecracker_dir: None,
            kernel: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineChoice {
    #[default]
    Auto,
    Native,
    Emulated,
}

/// The `[emulated]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmulatedSettings {
    #[serde(deserialize_with = "memory_mib")]
    pub memory_mib: u32,
    #[serde(deserialize_with = "disk_gib")]
    pub disk_gib: u32,
}

impl Default for EmulatedSettings {
    fn default() -> Self {
        Self { memory_mib: 6144, disk_gib: 64 }
    }
}

fn within<'de, D: Deserializer<'de>, T: TryFrom<i64>>(input: D, range: RangeInclusive<i64>) -> Result<T, D::Error> {
    let rule = || D::Error::custom(format!("must be a whole number from {} to {}", range.start(), range.end()));
    let value = i64::deserialize(input).map_err(|_| rule())?;
    T::try_from(value).ok().filter(|_| range.contains(&value)).ok_or_else(rule)
}

fn port<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u16>, D::Error> {
    within(input, 1..=65535).map(Some)
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(input)?;
    let plain =
        (1..=253).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b));
    plain.then_some(Some(name)).ok_or_else(|| D::Error::custom("must be a host name, with no scheme or port"))
}

fn memory_mib<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    within(input, 1024..=524_288)
}

fn disk_gib<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    within(input, 2..=8192)
}

impl<D: Default + DeserializeOwned, G: Default + DeserializeOwned, A: Default + DeserializeOwned>
    Configuration<D, G, A>
{
    /// A missing file means the defaults. Paths in the file are relative to its folder, or start with `~/`.
    pub fn load(file: &Path) -> Result<Self> {
        let read = || {
            match fs::metadata(file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !file.is_symlink() => {
                    return Ok(Self::default());
                }
                metadata => ensure!(metadata?.len() <= MAX_BYTES, "it is larger than 1 MiB"),
            }
            Self::parse(&fs::read(file)?)
        };
        let mut config = read().with_context(|| format!("can't use {}", file.display()))?;
        for path in [&mut config.host.firecracker_dir, &mut config.host.kernel].into_iter().flatten() {
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => file.parent().unwrap_or(file).join(&path),
            };
        }
        if let Some(folder) = std::env::var_os("SANDTREE_FIRECRACKER_DIR").filter(|folder| !folder.is_empty()) {
            config.host.firecracker_dir = Some(std::path::absolute(folder)?);
        }
        Ok(config)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.context("it is not UTF-8 text; save it as UTF-8")?.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| {
            let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return anyhow!(error) };
            let index = before.matches('\n').count();
            let line: String = text.lines().nth(index).unwrap_or_default().trim().chars().take(120).collect();
            anyhow!("line {}, `{line}`: {}", index + 1, error.message())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Config = Configuration<toml::Table>;

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let text = "# mine\n[host]\nengine = \"native\"\nport = 8000\n[emulated]\ndisk_gib = 9\n";
        let plain = Config::parse(text.as_bytes()).unwrap();
        assert_eq!((plain.host.engine, plain.host.port), (EngineChoice::Native, Some(8000)));
        assert_eq!(plain.emulated, EmulatedSettings { disk_gib: 9, ..Default::default() });
        assert_eq!(Config::parse(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap(), plain);
    }

    #[test]
    fn an_error_names_the_line_the_key_and_the_rule() {
        for (text, start, rule) in [
            ("[host]\r\n\r\nprot = 1\r\n", "line 3, `prot = 1`", "expected one of `engine`, `listen`"),
            ("[host]\nlisten = \"::1:80:\"", "line 2, `listen = \"::1:80:\"`", "IP address"),
            ("[host]\nname = \"https://a\"", "line 2, `name = \"https://a\"`", "no scheme"),
            ("\u{feff}[host]\nport = 70000", "line 2, `port = 70000`", "from 1 to 65535"),
            ("[emulated]\nmemory_mib = \"6G\"", "line 2, `memory_mib = \"6G\"`", "from 1024"),
            ("[host]\nengine = \"kvm\"", "line 2, `engine = \"kvm\"`", "`auto`, `native`, `emulated`"),
            ("[hosts]", "line 1, `[hosts]`", "unknown field"),
            ("[host]\nport = 1\nport = 2", "line 3, `port = 2`", "duplicate"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(start) && error.contains(rule), "{error}");
        }
        assert!(Config::parse(b"\xff\xfe[\0").unwrap_err().to_string().contains("UTF-8"));
    }

    #[test]
    fn a_configuration_past_its_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "#".repeat(1 << 20)).unwrap();
        Config::load(file.path()).unwrap();
        file.as_file().set_len(MAX_BYTES + 1).unwrap();
        assert!(format!("{:#}", Config::load(file.path()).unwrap_err()).contains("larger than 1 MiB"));
    }

    #[test]
    fn the_emulated_hosts_size_is_refused_just_past_its_range() {
        for (key, least, most) in [("memory_mib", 1024, 524_288), ("disk_gib", 2, 8192)] {
            let accepted = |value| Config::parse(format!("[emulated]\n{key} = {value}").as_bytes()).is_ok();
            assert_eq!([least - 1, least, most, most + 1].map(accepted), [false, true, true, false], "{key}");
        }
    }

    #[test]
    fn paths_are_relative_to_the_file_and_the_file_is_optional() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config.toml");
        assert_eq!(Config::load(&file).unwrap().host.kernel, None);
        fs::write(&file, "[host]\nkernel = 'mine/vmlinux'").unwrap();
        assert_eq!(Config::load(&file).unwrap().host.kernel, Some(folder.path().join("mine/vmlinux")));
    }
}
