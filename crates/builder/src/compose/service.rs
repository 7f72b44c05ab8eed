//! What a service's keys mean for a sandbox.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, bail, ensure};
use sandtree_client::proto::{self, ComposeCommand, compose_service::Source};

use super::{
    section::{Section, saturating_u32},
    variables::quoted,
    yaml::Node,
};
use crate::{image::is_supported_platform, limits};

/// A sandbox is a whole machine with an init of its own: root can do anything in it, and its clients reach any port.
#[rustfmt::skip]
const IGNORED: [&str; 17] = [
    "cap_add", "cgroup", "container_name", "expose", "init", "labels", "logging", "mem_reservation", "memswap_limit",
    "ports", "privileged", "pull_policy", "restart", "stdin_open", "stop_grace_period", "stop_signal", "tty",
];
const MIN_MEMORY_MIB: u32 = 128;
/// Docker's, for both the interval and the time-out.
const DEFAULT_CHECK_TIME: Duration = Duration::from_secs(30);

/// The name of the only service.
pub fn only_name(services: &Section) -> Result<String> {
    match &services.keys()[..] {
        [] => bail!("it has no service under `services`"),
        [name] => Ok(name.clone()),
        names => bail!("a sandbox runs one service, and this has {}: {}", names.len(), names.join(", ")),
    }
}

/// The service, without the variables of its `env_file`; and the paths of those files.
pub fn read(mut top: Section, image_is_optional: bool) -> Result<(proto::ComposeService, Vec<String>)> {
    let mut services = top.section("services")?;
    let name = only_name(&services)?;
    let mut service = services.section(&name)?;
    let env_files = service.texts("env_file")?;
    check_count(&service, "env_file", env_files.len())?;
    if let Some(platform) = service.text("platform")?.filter(|platform| !is_supported_platform(platform)) {
        bail!(service.error("platform", format!("can only be linux/amd64, not {}", quoted(&platform))));
    }
    if !service.texts("security_opt")?.iter().all(|option| option.ends_with("unconfined")) {
        bail!(service.error("security_opt", "can only lift restrictions"));
    }
    let source = source(&mut service)?;
    ensure!(source.is_some() || image_is_optional, service.error("image", "is missing, and so is `build`"));
    let (size, limits) = resources(&mut service)?;
    let defaults = proto::Defaults {
        user: service.text("user")?.unwrap_or_default(),
        cwd: service.text("working_dir")?.unwrap_or_default(),
        env: service.pairs("environment")?,
        timeout: None,
    };
    let read = proto::ComposeService {
        name,
        source,
        size: Some(size),
        defaults: Some(defaults),
        limits: Some(limits),
        entrypoint: service.argv("entrypoint")?.map(|argv| ComposeCommand { argv }),
        command: service.argv("command")?.map(|argv| ComposeCommand { argv }),
        health_check: Some(health_check(service.section("healthcheck")?)?),
        offline: is_offline(&mut service, top.section("networks")?)?,
    };
    service.finish(&IGNORED)?;
    top.finish(&["name", "version", "volumes"])?;
    Ok((read, env_files))
}

fn check_count(service: &Section, key: &str, count: usize) -> Result<()> {
    let most = limits::COMPOSE_REFERENCES;
    ensure!(count <= most, service.error(key, format!("has over {most} entries")));
    Ok(())
}

fn source(service: &mut Section) -> Result<Option<Source>> {
    // Beside `build`, it only names the result.
    let image = service.text("image")?;
    if !service.has_value("build") {
        return Ok(image.map(Source::Image));
    }
    let context = if service.is_text("build") { service.text("build")? } else { None };
    let mut build = service.section("build")?;
    let context = context.or(build.text("context")?).unwrap_or(".".into());
    if context.contains("://") || context.starts_with("git@") {
        bail!(build.error("context", format!("must be a folder on this machine, not {}", quoted(&context))));
    }
    let read = proto::ComposeBuild {
        context,
        dockerfile: build.text("dockerfile")?.unwrap_or("Dockerfile".into()),
        target: build.text("target")?.unwrap_or_default(),
        args: build.pairs("args")?,
        no_cache: build.flag("no_cache")?,
        offline: build.text("network")?.is_some_and(|network| network == "none"),
    };
    build.finish(&["cache_from", "cache_to", "labels", "pull", "tags"]).map(|()| Some(Source::Build(read)))
}

/// Those under `deploy` go over the service's own.
fn resources(service: &mut Section) -> Result<(proto::Size, proto::Limits)> {
    let mut deploy = service.section("deploy")?;
    let mut resources = deploy.section("resources")?;
    let mut limits = resources.section("limits")?;
    let cpus = limits.number("cpus")?.or(service.number("cpus")?).unwrap_or_default();
    let memory_mib = limits.mebibytes("memory")?.or(service.mebibytes("mem_limit")?);
    let processes = limits.number("pids")?.or(service.number("pids_limit")?).map_or(0, saturating_u32);
    resources.section("reservations")?.finish(&["cpus", "memory"])?;
    [limits, resources, deploy].into_iter().try_for_each(|section| section.finish(&[]))?;
    let size = proto::Size { cpus, memory_mib: memory_mib.map_or(0, |mib| mib.max(MIN_MEMORY_MIB)), disk_mib: 0 };
    Ok((size, proto::Limits { processes, ..Default::default() }))
}

fn is_offline(service: &mut Section, mut networks: Section) -> Result<bool> {
    let joined = match service.peek("networks") {
        Some(Node::Mapping(_)) => service.section("networks")?.keys(),
        _ => service.texts("networks")?,
    };
    check_count(service, "networks", joined.len())?;
    match service.text("network_mode")?.as_deref() {
        None => {}
        Some(mode @ ("none" | "bridge" | "default")) => return Ok(mode == "none"),
        Some(mode) => bail!(service.error("network_mode", format!("is none or bridge here, not {}", quoted(mode)))),
    }
    let mut all_internal = true;
    for name in BTreeSet::from_iter(if joined.is_empty() { vec!["default".into()] } else { joined }) {
        if name != "default" && networks.peek(&name).is_none() {
            bail!(service.error("networks", format!("has {}, which the file does not define", quoted(&name))));
        }
        let mut network = networks.section(&name)?;
        all_internal &= network.flag("internal")?;
        // Another may well have been set up to reach less than the internet.
        if network.text("driver")?.is_some_and(|driver| driver != "bridge") {
            bail!(network.error("driver", "can only be bridge"));
        }
        network.finish(&["labels", "name"])?;
    }
    Ok(all_internal)
}

fn health_check(mut check: Section) -> Result<proto::ComposeHealthCheck> {
    let (form, test) = (check.is_text("test").then_some("CMD-SHELL"), check.texts("test")?);
    let test: Vec<_> = form.into_iter().chain(test.iter().map(String::as_str)).collect();
    let argv = match (check.flag("disable")?, &test[..]) {
        (true, _) | (_, ["NONE"]) => Some(Vec::new()),
        (_, []) => None,
        (_, ["CMD", argv @ ..]) if !argv.is_empty() => Some(argv.to_vec()),
        (_, ["CMD-SHELL", script]) => Some(vec!["/bin/sh", "-c", script]),
        _ => bail!(check.error("test", "is a string, or a list of NONE, CMD and its words, or CMD-SHELL and a script")),
    };
    let timeout = check.duration("timeout")?.unwrap_or(DEFAULT_CHECK_TIME);
    let interval = check.duration("interval")?.unwrap_or(DEFAULT_CHECK_TIME);
    let checks = interval.saturating_add(timeout).saturating_mul(check.number("retries")?.map_or(3, saturating_u32));
    let total = checks.saturating_add(check.duration("start_period")?.unwrap_or_default());
    check.finish(&["start_interval"])?;
    let on_wire = |time: Duration| time.min(Duration::from_secs(1_000_000_000)).try_into().ok();
    Ok(proto::ComposeHealthCheck {
        command: argv.map(|argv| ComposeCommand { argv: argv.into_iter().map(String::from).collect() }),
        timeout: on_wire(timeout),
        total_timeout: on_wire(total),
    })
}
