//! Tells whether the running daemon was started with the configuration as it is now.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use sandtree_home::Home;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::config::Configuration;

/// A hash of the values in `config.toml`, and of the files that the daemon's settings name. Comments don't change it.
pub struct Fingerprint(String);

impl Fingerprint {
    /// Take it right after `config` is loaded, since a start can last long enough for an edit.
    pub fn of(home: &Home, config: &Configuration) -> Result<Self> {
        let text = fs::read_to_string(home.config_file()).unwrap_or_default();
        let values: toml::Table = text.trim_start_matches('\u{feff}').parse().unwrap_or_default();
        let mut hash = Sha256::new_with_prefix(serde_json::to_vec(&values)?);
        add_named_files(&serde_json::to_value(&config.daemon)?, &mut hash);
        Ok(Self(hex::encode(hash.finalize())))
    }

    /// For whoever starts the daemon.
    pub fn record(&self, home: &Home) -> Result<()> {
        let file = record_file(home);
        fs::write(&file, &self.0).with_context(|| format!("can't write {}", file.display()))
    }

    /// What to tell the operator, if the running daemon was started with another.
    pub fn warning(&self, home: &Home) -> Option<String> {
        (fs::read_to_string(record_file(home)).ok()? != self.0).then(|| {
            format!(
                "{}, or a file that it names, has changed since the daemon started, and the change is not yet in \
                 force; run `sandtree down` and then `sandtree up`",
                home.config_file().display()
            )
        })
    }
}

fn record_file(home: &Home) -> PathBuf {
    home.run_dir().join("config-fingerprint")
}

fn add_named_files(settings: &Value, hash: &mut Sha256) {
    match settings {
        Value::Object(file) if file.contains_key("config_file") => hash.update(settings["text"].to_string()),
        Value::Object(fields) => fields.values().for_each(|field| add_named_files(field, hash)),
        Value::Array(items) => items.iter().for_each(|item| add_named_files(item, hash)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_value_or_named_file_is_not_in_force_and_a_comment_is_no_change() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.create().unwrap();
        let fingerprint = |more: &str, password: &str| {
            let login = "[daemon.images.registries.'a.test']\nusername = 'u'\npassword_file = 'password'";
            fs::write(home.config_file(), format!("{login}\n{more}")).unwrap();
            fs::write(home.root().join("password"), password).unwrap();
            Fingerprint::of(&home, &Configuration::of(&home).unwrap()).unwrap()
        };
        fingerprint("", "old").record(&home).unwrap();
        let edits = [("# a comment", "old"), ("[gateway]\nenabled = false", "old"), ("", "new")];
        let warned = edits.map(|(more, password)| fingerprint(more, password).warning(&home).is_some());
        assert_eq!(warned, [false, true, true]);
    }
}
