//! Joins what an image says to what the caller asked for.

use anyhow::{Result, bail};
use sandtree_client::proto;

use crate::{
    error,
    hash::hashed_name,
    image::{BuiltImage, Rootfs},
};

pub fn describe(built: BuiltImage, mut template: proto::Template, run_entrypoint: bool) -> Result<proto::Template> {
    let BuiltImage { files, config, description } = built;
    match files {
        Rootfs::Parts(parts) => template.image_digests = parts,
        Rootfs::Snapshot(id) => template.snapshot = id,
        Rootfs::Template { name, .. } => bail!("the build took no step on the template {name}"),
    }
    let defaults = template.defaults.get_or_insert_default();
    defaults.env = config.env.clone().into_iter().chain(std::mem::take(&mut defaults.env)).collect();
    defaults.cwd = config.resolve(&defaults.cwd);
    if defaults.user.is_empty() {
        defaults.user.clone_from(&config.user);
    }
    if run_entrypoint {
        let start = template.start.get_or_insert_default();
        start.argv = [&config.entrypoint[..], if start.argv.is_empty() { &config.cmd } else { &start.argv }].concat();
        if start.argv.is_empty() {
            bail!(error::invalid("the image has no ENTRYPOINT or CMD to run"));
        }
        if start.ready_argv.is_empty() {
            start.ready_argv = config.health_check;
        }
    }
    if template.name.is_empty() {
        (template.name, template.cached) = (hashed_name("image", &template), true);
    }
    if template.description.is_empty() {
        template.description = description;
    }
    Ok(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn built(description: &str) -> BuiltImage {
        let config = r#"{"Env": ["A=1", "B=2"], "WorkingDir": "/app", "User": "app", "Entrypoint": ["init"],
            "Cmd": ["serve"], "Healthcheck": {"Test": ["CMD-SHELL", "probe"]}}"#;
        let config = serde_json::from_str::<crate::image::RawImageConfig>(config).unwrap().into();
        BuiltImage { files: Rootfs::Parts(vec!["part".into()]), config, description: description.into() }
    }

    #[test]
    fn the_callers_settings_go_over_the_images_and_nothing_runs_unasked() {
        let defaults =
            proto::Defaults { cwd: "src".into(), env: [("B".into(), "3".into())].into(), ..Default::default() };
        let given = proto::Template { name: "mine".into(), defaults: Some(defaults), ..Default::default() };
        let template = describe(built("a"), given, false).unwrap();
        let defaults = template.defaults.unwrap();
        assert_eq!(
            [&defaults.user, &defaults.cwd, &defaults.env["A"], &defaults.env["B"]],
            ["app", "/app/src", "1", "3"]
        );
        assert_eq!((template.start, template.cached), (None, false));
    }

    #[test]
    fn the_entrypoint_takes_the_callers_command_in_place_of_its_own() {
        let start = |argv: &[&str]| {
            let start =
                Some(proto::Start { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() });
            let start =
                describe(built("a"), proto::Template { start, ..Default::default() }, true).unwrap().start.unwrap();
            [start.argv, start.ready_argv].map(|words| words.join(" "))
        };
        assert_eq!(start(&[]), ["init serve", "/bin/sh -c probe"]);
        assert_eq!(start(&["other"])[0], "init other");
    }

    #[test]
    fn a_template_with_no_name_is_named_for_its_content_and_not_its_source() {
        let name = |source, run| describe(built(source), Default::default(), run).unwrap().name;
        assert_eq!(name("a", false), name("b", false));
        assert_ne!(name("a", false), name("a", true));
    }
}
