//! The templates that the host's own programs give the daemon: from recipes, and from `up --rootfs`.

use std::time::Duration;

use anyhow::{Context, Result};
use sandtree_client::{Code, proto};
use sandtree_home::Home;
use sandtree_image::{Image, Recipe, Report, Settings, Sources};

use crate::{
    daemon::{block_on, client, with_deadline},
    lock::lock,
    system,
};

pub const BASE: &str = "base";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// On a slow and busy emulated host, the desktop needs more than the ten minutes that a template has by default.
const READY_TIMEOUT: Duration = Duration::from_secs(1800);
const DEADLINE: Duration = Duration::from_secs(3600);

/// Makes `base` if it is missing. The caller holds the home's lock.
pub fn ensure_base(home: &Home, report: &dyn Report) -> Result<()> {
    if find(home, BASE)?.is_none() {
        let parts = Recipe::BASE.build(None, &system::cache(home)?, Sources::from_env()?, report)?;
        put(home, BASE, &parts, Recipe::BASE.settings()?, report)?;
    }
    Ok(())
}

/// Brings the recipes' templates up to this version, except those that were replaced by other images. A template that
/// can't be updated stays as it is. It takes the home's lock only after each build, so that `down` need not wait.
pub fn update_all(home: &Home, report: &dyn Report) {
    for recipe in Recipe::all() {
        if let Err(error) = update(home, recipe, report) {
            let name = recipe.name;
            report.note(&format!("The template {name} was not updated; the next start tries again: {error:#}"));
        }
    }
}

fn update(home: &Home, recipe: Recipe, report: &dyn Report) -> Result<()> {
    let Some(template) = find(home, recipe.name)? else { return Ok(()) };
    let distribution = recipe.distribution_of(&template.description);
    let build = || recipe.build(distribution, &system::cache(home)?, Sources::from_env()?, report);
    let parts = distribution.map(|_| build()).transpose()?;
    let _lock = lock(home, report)?;
    if find(home, recipe.name)?.as_ref() != Some(&template) {
        return Ok(());
    }
    let old = proto::Template { create_time: None, ..template };
    match parts {
        // Its size follows the daemon's default.
        Some(parts) if recipe == Recipe::BASE => put(home, BASE, &parts, recipe.settings()?, report).map(drop),
        Some(parts) => {
            let new = describe(recipe.name, &parts, recipe.settings()?)?;
            send(home, with_image_of(new, old), &parts, report).map(drop)
        }
        // Has the daemon boot it now, if the kernel or the agent has changed, and not at the first create.
        None if recipe == Recipe::BASE => send(home, old, &[], report).map(drop),
        None => Ok(()),
    }
}

/// Keeps the size, the start command and the variables that the operator may have changed.
fn with_image_of(new: proto::Template, mut old: proto::Template) -> proto::Template {
    let env = &mut old.defaults.get_or_insert_default().env;
    for (name, value) in new.defaults.unwrap_or_default().env {
        env.entry(name).or_insert(value);
    }
    let proto::Template { image_digests, description, warm_script, .. } = new;
    proto::Template { image_digests, description, warm_script, ..old }
}

/// Makes or replaces a template, and returns when it has booted.
pub fn put(
    home: &Home,
    name: &str,
    parts: &[Image],
    settings: Settings,
    report: &dyn Report,
) -> Result<proto::Template> {
    let new = describe(name, parts, settings)?;
    // Its sharing and its pool are the operator's choices, which a new image leaves alone.
    let template = match find(home, name)? {
        Some(old) => proto::Template { shared: old.shared, warm_pool: old.warm_pool, ..new },
        None => {
            let is_recipes = Recipe::named(name).is_ok_and(|recipe| recipe.distribution_of(&new.description).is_some());
            proto::Template { shared: name == BASE || is_recipes, ..new }
        }
    };
    send(home, template, parts, report)
}

fn describe(name: &str, parts: &[Image], settings: Settings) -> Result<proto::Template> {
    let image = parts.first().context("the image has no part")?;
    let (user, cwd) = if image.warm_script.is_some() { ("user", "/home/user") } else { ("root", "/") };
    let (timeout, ready_timeout) = (Some(COMMAND_TIMEOUT.try_into()?), Some(READY_TIMEOUT.try_into()?));
    Ok(proto::Template {
        name: name.into(),
        image_digests: parts.iter().map(|part| part.digest.clone()).collect(),
        description: image.description.clone(),
        size: Some(proto::Size { memory_mib: settings.memory_mib, ..Default::default() }),
        defaults: Some(proto::Defaults { user: user.into(), cwd: cwd.into(), timeout, env: settings.env }),
        warm_script: image.warm_script.clone().unwrap_or_default(),
        start: Some(proto::Start { argv: settings.start, ready_argv: settings.ready, ready_timeout }),
        ..Default::default()
    })
}

/// Sends the parts that the daemon lacks, then the template.
fn send(home: &Home, template: proto::Template, parts: &[Image], report: &dyn Report) -> Result<proto::Template> {
    let name = template.name.clone();
    let calls = async {
        let client = client(home)?;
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
    block_on(with_deadline(home, DEADLINE, calls)).with_context(|| format!("can't make the template {name:?}"))
}

pub fn find(home: &Home, name: &str) -> Result<Option<proto::Template>> {
    block_on(with_deadline(home, DEADLINE, async { found(client(home)?.template(name).await) }))
}

fn found<T>(result: sandtree_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => Ok(Some(result?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_replaces_the_image_and_keeps_the_operators_changes() {
        let template = |digest: &str, memory_mib, env: &[(&str, &str)]| proto::Template {
            image_digests: vec![digest.into()],
            size: Some(proto::Size { memory_mib, ..Default::default() }),
            defaults: Some(proto::Defaults {
                env: env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let new = template("new", 1024, &[("A", "recipe"), ("B", "recipe")]);
        let updated = with_image_of(new, template("old", 4096, &[("A", "mine")]));
        assert_eq!(updated, template("new", 4096, &[("A", "mine"), ("B", "recipe")]));
    }
}
