//! Builds a list of steps on a template.

use anyhow::{Context, Result, anyhow, bail};
use sandtree_client::{
    CommandOptions,
    proto::{self, build_step::Action},
};

use crate::{
    error,
    image::{BuiltImage, ImageConfig, Rootfs},
    job::Job,
    limits,
    step::{
        command::{self, CommandFailed, LeftoverProcesses},
        copy::{self, Destination},
        runner::{self, StepRunner},
    },
};

pub fn build(job: &Job, list: &proto::BuildSteps) -> Result<BuiltImage> {
    if list.steps.len() > limits::INSTRUCTIONS {
        bail!(error::invalid(format!("a build has at most {} steps", limits::INSTRUCTIONS)));
    }
    let base = job.call(job.client.template(&list.template))?;
    let proto::Defaults { user, cwd, env, .. } = base.defaults.clone().unwrap_or_default();
    let config = ImageConfig { user, cwd, env, ..ImageConfig::default() };
    let files = Rootfs::Template { name: base.name.clone(), content_hash: runner::content_hash(base) };
    let mut runner = StepRunner::new(job, files);
    for step in &list.steps {
        runner.no_cache |= step.no_cache;
        let title = &step.title[..step.title.floor_char_boundary(200)];
        match &step.action {
            Some(Action::Run(run)) => run_command(job, &mut runner, title, run),
            Some(Action::Copy(copy)) => copy_files(job, &mut runner, title, copy, &config),
            None => Err(error::invalid("it has no action")),
        }
        .with_context(|| title.to_owned())?;
    }
    // The result has to be a step's snapshot, of which a template takes only the files.
    if list.steps.is_empty() {
        runner.step("Saving the files".into(), &(), |_| Ok(()))?;
    }
    Ok(BuiltImage { files: runner.files.clone(), config, description: format!("steps, from {}", list.template) })
}

fn run_command(job: &Job, runner: &mut StepRunner, title: &str, run: &proto::RunStep) -> Result<()> {
    let network = Some(job.spec.network.clone().unwrap_or_default());
    let options = CommandOptions::new(&run.argv).user(&run.user).cwd(&run.cwd);
    let options = run.env.iter().fold(options, |options, (name, value)| options.env(name, value));
    let ran = runner.step(title.into(), &(run, &network), |sandbox| {
        command::run(job, sandbox, options, &network, LeftoverProcesses::Keep)
    });
    ran.map_err(|error| match error.downcast_ref() {
        Some(CommandFailed { exit_code, output_tail, hint }) => {
            anyhow!("it exited with {exit_code}: {output_tail}{hint}")
        }
        None => error,
    })
}

fn copy_files(
    job: &Job,
    runner: &mut StepRunner,
    title: &str,
    step: &proto::CopyStep,
    config: &ImageConfig,
) -> Result<()> {
    if step.mode.is_some_and(|mode| mode > 0o7777) {
        bail!(error::invalid("a mode is at most 7777 in octal"));
    }
    let owner = Some(step.owner.clone()).filter(|owner| !owner.is_empty());
    let to = Destination::new(config, &step.destination, owner, step.mode);
    let mut payload = copy::new_payload(job)?;
    copy::from_archive(job, &step.archive, &step.source, &mut payload)?;
    runner.step(title.into(), &("COPY", payload.digest(), payload.needs_folder, &to), |sandbox| {
        copy::put(job, sandbox, payload, &to)
    })
}
