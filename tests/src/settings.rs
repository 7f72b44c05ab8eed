//! Running the daemon with other settings. Sandboxes live through it, and so does the port.

use std::time::Instant;

use sandtree_client::Client;

use serde_json::{Value, json};

use crate::{TIME_LIMIT, client, end_daemon, eventually, on_host};

/// While it lives, the daemon runs with other settings.
#[must_use = "dropping it restores the settings"]
pub struct OtherSettings {
    original: String,
}

/// Restarts the daemon with these keys of `[daemon]`: `json!({"quota": {"sandboxes": 1}})`.
pub async fn with_settings(settings: Value) -> OtherSettings {
    with_launch(json!({ "settings": settings }), &client()).await
}

/// What goes in the settings where `config.toml` would name a file.
pub fn config_file(text: &str) -> Value {
    json!({ "config_file": "a file of the test's", "text": text })
}

/// Changes anything that the daemon is told, and waits until `client` reaches the new daemon.
pub async fn with_launch(changes: Value, client: &Client) -> OtherSettings {
    let original = on_host("cat $LAUNCH");
    let mut launch = serde_json::from_str(&original).unwrap();
    merge(&mut launch, changes);
    let restore = OtherSettings { original };
    relaunch(&launch.to_string());
    eventually(true, async || client.health().await.unwrap_or(false)).await;
    restore
}

fn merge(into: &mut Value, changes: Value) {
    match changes {
        Value::Object(fields) if into.is_object() => {
            fields.into_iter().for_each(|(key, new)| merge(&mut into[key], new))
        }
        changes => *into = changes,
    }
}

fn relaunch(launch: &str) {
    on_host(&format!("cat > $LAUNCH <<'END'\n{launch}\nEND"));
    end_daemon("TERM", "true");
}

impl Drop for OtherSettings {
    fn drop(&mut self) {
        relaunch(&self.original);
        let start = Instant::now();
        // The program, since a destructor can't wait for a client.
        while !crate::cli_command(&["ls"]).output().unwrap().status.success() && start.elapsed() < TIME_LIMIT {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }
}
