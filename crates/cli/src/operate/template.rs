//! The templates that the host's own programs give the daemon: from recipes, and from `up --rootfs`.

use std::time::Duration;

use anyhow::{Context, Result};
use sandtree_client::{Code, proto};
use sandtree_host::Home;
use sandtree_image::{Image, Recipe, Report, Settings};

use super::{block_on, client, watched};

pub const BASE: &str = "base";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// On a slow and busy emulated host, the desktop needs more than the ten minutes that a template has unless told.
const READY_TIMEOUT: Duration = Duration::from_secs(1800);
const DEADLINE: Duration = Duration::from_secs(3600);

/// Makes `base` if it is missing. After a start it also follows its recipe, unless it has been replaced.
pub fn ensure_base(
    home: &Home,
    just_started: bool,
    report: &dyn Report,
    build: impl FnOnce() -> Result<Vec<Image>>,
) -> Result<()> {
    match find(home, BASE)? {
        Some(_) if !just_started => Ok(()),
        Some(template) if !Recipe::BASE.made(&template.description) => {
            report.step(&format!("Preparing the template {BASE} ({})", template.description));
            // Has the daemon boot it now, if the kernel or the agent has changed, and not at the first create.
            let template = proto::Template { create_time: None, ..template };
            block_on(watched(home, DEADLINE, async { Ok(client(home)?.put_template(template).await.map(drop)?) }))
        }
        _ => put(home, BASE, &build()?, Recipe::BASE.settings()?, report).map(drop),
    }
}

/// Sends the parts that the daemon lacks, and returns when the template has booted.
pub fn put(
    home: &Home,
    name: &str,
    parts: &[Image],
    settings: Settings,
    report: &dyn Report,
) -> Result<proto::Template> {
    let image = parts.first().context("the image has no part")?;
    let (user, cwd) = if image.warm_script.is_some() { ("user", "/home/user") } else { ("root", "/") };
    let (timeout, ready_timeout) = (Some(COMMAND_TIMEOUT.try_into()?), Some(READY_TIMEOUT.try_into()?));
    let template = proto::Template {
        name: name.into(),
        image_digests: parts.iter().map(|part| part.digest.clone()).collect(),
        description: image.description.clone(),
        size: Some(proto::Size { memory_mib: settings.memory_mib, ..Default::default() }),
        defaults: Some(proto::Defaults { user: user.into(), cwd: cwd.into(), timeout, env: settings.env }),
        warm_script: image.warm_script.clone().unwrap_or_default(),
        start: Some(proto::Start { argv: settings.start, ready_argv: settings.ready, ready_timeout }),
        ..Default::default()
    };
    let calls = async {
        let client = client(home)?;
        // Its sharing and its pool are the operator's choices, which a new image leaves alone.
        let template = match found(client.template(name).await)? {
            Some(old) => proto::Template { shared: old.shared, warm_pool: old.warm_pool, ..template },
            None => {
                let is_recipes = Recipe::named(name).is_ok_and(|recipe| recipe.made(&image.description));
                proto::Template { shared: name == BASE || is_recipes, ..template }
            }
        };
        for part in parts {
            if found(client.image(&part.digest).await)?.is_none() {
                report.step("Sending the image to the daemon");
                let total = part.path.metadata()?.len();
                client.import_image(&part.path, &part.digest, |sent| report.bytes(sent, total)).await?;
            }
        }
        report.step(&format!("Preparing the template {name}"));
        Ok(client.put_template(template).await?)
    };
    block_on(watched(home, DEADLINE, calls)).with_context(|| format!("can't make the template {name:?}"))
}

pub fn find(home: &Home, name: &str) -> Result<Option<proto::Template>> {
    block_on(watched(home, DEADLINE, async { found(client(home)?.template(name).await) }))
}

fn found<T>(result: sandtree_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => Ok(Some(result?)),
    }
}
