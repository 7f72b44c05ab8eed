//! The process that builds recipes on first use. mmdebstrap needs the operator's rights, which the builder has given
//! up. So this takes nothing from the daemon but the name of a recipe that is compiled in.

use anyhow::{Result, bail};
use sandtree_client::proto;
use sandtree_daemon::BUILDER;
use sandtree_home::Home;
use sandtree_image::{Recipe, Report, Sources};

use crate::{daemon::block_on, system, template};

pub fn run(home: &Home) -> Result<()> {
    super::end_with_parent();
    let home = home.clone();
    block_on(async {
        match sandtree_builder::serve_recipes(super::narrow_client(&home, BUILDER)?, move |name, report| {
            build(&home, name, report)
        })
        .await {}
    })
}

fn build(home: &Home, name: &str, report: &dyn Report) -> Result<proto::Template> {
    let recipe = Recipe::named(name)?;
    let parts = recipe.build(None, &system::cache(home)?, Sources::from_env()?, report)?;
    match template::find(home, name)? {
        None => template::put(home, name, &parts, recipe.settings()?, report),
        Some(template) if template.shared => Ok(template),
        Some(_) => bail!("the operator has a template of that name, and doesn't share it"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_knows_every_recipe_but_base() {
        let names: Vec<_> = Recipe::all().filter(|recipe| *recipe != Recipe::BASE).map(|recipe| recipe.name).collect();
        assert_eq!(names, proto::RECIPES);
    }
}
