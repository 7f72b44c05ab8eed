//! The templates that `up` gives the daemon.

use std::time::Duration;

use anyhow::{Context, Result};
use sandtree_client::{Code, proto};
use sandtree_host::Home;
use sandtree_image::{Image, Recipe, Report};

use super::{block_on, client, watched};

pub const BASE: &str = "base";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(3600);

/// Makes `base` if it is missing. After a start it also follows its recipe, unless it has been replaced.
pub fn ensure_base(
    home: &Home,
    just_started: bool,
    report: &dyn Report,
    build: impl FnOnce() -> Result<Image>,
) -> Result<()> {
    let existing = block_on(watched(home, DEADLINE, async { found(client(home)?.template(BASE).await) }))?;
    match existing {
        Some(_) if !just_started => Ok(()),
        Some(template) if !Recipe::BASE.made(&template.description) => {
            report.step(&format!("Preparing the template {BASE} ({})", template.description));
            // Has the daemon boot it now, if the kernel or the agent has changed, and not at the first create.
            let template = proto::Template { create_time: None, ..template };
            block_on(watched(home, DEADLINE, async { Ok(client(home)?.put_template(template).await.map(drop)?) }))
        }
        _ => put(home, BASE, &build()?, report),
    }
}

/// Sends the image unless the daemon has it, and returns when the template has booted.
pub fn put(home: &Home, name: &str, image: &Image, report: &dyn Report) -> Result<()> {
    let (user, cwd) = if image.warm_script.is_some() { ("user", "/home/user") } else { ("root", "/") };
    let timeout = Some(COMMAND_TIMEOUT.try_into()?);
    let template = proto::Template {
        name: name.into(),
        image_digests: vec![image.digest.clone()],
        description: image.description.clone(),
        defaults: Some(proto::Defaults { user: user.into(), cwd: cwd.into(), timeout, ..Default::default() }),
        warm_script: image.warm_script.unwrap_or_default().into(),
        ..Default::default()
    };
    let calls = async {
        let client = client(home)?;
        // Its sharing and its pool are the operator's choices, which a new image leaves alone.
        let template = match found(client.template(name).await)? {
            Some(old) => proto::Template { shared: old.shared, warm_pool: old.warm_pool, ..template },
            None => proto::Template { shared: name == BASE, ..template },
        };
        if found(client.image(&image.digest).await)?.is_none() {
            report.step("Sending the image to the daemon");
            let total = image.path.metadata()?.len();
            client.import_image(&image.path, &image.digest, |sent| report.bytes(sent, total)).await?;
        }
        report.step(&format!("Preparing the template {name}"));
        Ok(client.put_template(template).await.map(drop)?)
    };
    block_on(watched(home, DEADLINE, calls)).with_context(|| format!("can't make the template {name:?}"))
}

fn found<T>(result: sandtree_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => Ok(Some(result?)),
    }
}
