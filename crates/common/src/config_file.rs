//! Files that the configuration names. The launcher reads them, since the emulated host has none of this machine's.

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// A path in `config.toml`, and the file's text once [`read_files`] has been over the settings.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Written")]
pub struct ConfigFile {
    #[serde(rename = "config_file")]
    path: PathBuf,
    text: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be the path of a file")]
enum Written {
    Path(PathBuf),
    Carried { config_file: PathBuf, text: String },
}

impl From<Written> for ConfigFile {
    fn from(written: Written) -> Self {
        match written {
            Written::Path(path) => Self::new(path, ""),
            Written::Carried { config_file, text } => Self::new(config_file, text),
        }
    }
}

impl ConfigFile {
    pub fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { path: path.into(), text: text.into() }
    }

    /// For messages: the daemon may be unable to open it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    fn read(path: &Path, folder: &Path) -> Result<Self> {
        let path = match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(path),
        };
        let read = || {
            let mut bytes = Vec::new();
            File::open(&path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() <= MAX_FILE_BYTES, "it is larger than 1 MiB");
            String::from_utf8(bytes).ok().context("it is not UTF-8 text; keys and certificates must be PEM, not DER")
        };
        let text = read().with_context(|| format!("can't read {}, which the configuration names", path.display()))?;
        Ok(Self::new(path, text.trim_start_matches('\u{feff}')))
    }
}

/// The text may be a private key.
impl fmt::Debug for ConfigFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// Reads every [`ConfigFile`] in `settings`, at any depth. Relative paths start at `folder`.
pub fn read_files<T: Serialize + DeserializeOwned>(settings: &T, folder: &Path) -> Result<T> {
    fn visit(value: &mut Value, folder: &Path) -> Result<()> {
        if let Some(path) = value.get("config_file").and_then(Value::as_str) {
            *value = serde_json::to_value(ConfigFile::read(Path::new(path), folder)?)?;
            return Ok(());
        }
        match value {
            Value::Object(fields) => fields.values_mut().try_for_each(|field| visit(field, folder)),
            Value::Array(items) => items.iter_mut().try_for_each(|item| visit(item, folder)),
            _ => Ok(()),
        }
    }
    let mut value = serde_json::to_value(settings)?;
    visit(&mut value, folder)?;
    Ok(serde_json::from_value(value)?)
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs};

    use super::*;

    fn read(contents: &[u8]) -> Result<ConfigFile> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("key.pem"), contents).unwrap();
        let settings: BTreeMap<String, Vec<ConfigFile>> = serde_json::from_str(r#"{"keys": ["key.pem"]}"#).unwrap();
        Ok(read_files(&settings, folder.path())?["keys"][0].clone())
    }

    #[test]
    fn a_files_text_travels_with_the_settings_and_stays_out_of_logs() {
        let file = read("\u{feff}secret".as_bytes()).unwrap();
        let carried: ConfigFile = serde_json::from_str(&serde_json::to_string(&file).unwrap()).unwrap();
        assert_eq!(carried.text(), "secret");
        assert!(!format!("{carried:?}").contains("secret"));
    }

    #[test]
    fn a_named_file_past_its_limit_or_not_text_is_refused() {
        assert!(read(&vec![b'x'; MAX_FILE_BYTES]).is_ok());
        assert!(format!("{:#}", read(&vec![b'x'; MAX_FILE_BYTES + 1]).unwrap_err()).contains("larger than 1 MiB"));
        assert!(format!("{:#}", read(b"\x30\x82\xff").unwrap_err()).contains("not DER"));
    }
}
