//! `sandtree agent`. The job runs in this process, so the model's key stays here, and any daemon will do.

mod folder;
mod saved_job;

use std::{
    fs,
    path::{self, Path, PathBuf},
    pin::pin,
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use futures::TryStreamExt;
use sandtree_agent::{
    Agent, Api, Budgets, Event, ModelSettings, Models, Outcome, Owner, PATCH, Settings, Spec, Spent, StrategyName,
    new_job_id,
};
use sandtree_client::Client;
use sandtree_home::Home;
use sandtree_launcher::Configuration;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, value::StrDeserializer},
};

use self::saved_job::SavedJob;
use crate::{
    print::{self, count, escape},
    signals::{self, StopSignals},
};

#[derive(clap::Args)]
pub struct Args {
    /// Go on with a job that was interrupted. It keeps its flags, but can be given another model
    #[arg(long, value_name = "JOB", conflicts_with_all = ["NewJob", "BudgetArgs"])]
    resume: Option<String>,
    /// Remove a job that was interrupted, with its snapshots
    #[arg(long, value_name = "JOB", exclusive = true)]
    discard: Option<String>,
    #[command(flatten)]
    job: NewJob,
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    budgets: BudgetArgs,
}

#[derive(clap::Args)]
struct NewJob {
    #[arg(required_unless_present_any = ["resume", "discard"])]
    task: Option<String>,
    /// The project: this folder, without .git and what its .gitignore files name [default: an empty one]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// The project: a repository to clone
    #[arg(long, value_name = "URL", conflicts_with = "dir")]
    git: Option<String>,
    /// A command that exits with 0 when the task is done [default: the project's tests, if it has any]
    #[arg(long, value_name = "COMMAND")]
    check: Option<String>,
    /// A command that prepares the project, such as by installing what it needs
    #[arg(long, value_name = "COMMAND")]
    setup: Option<String>,
    /// Throw away changes to these paths, such as tests/. The patterns are those of .gitignore
    #[arg(long, value_name = "PATTERN")]
    protect: Vec<String>,
    /// Let the model change or remove the project's tests [default: they must pass as they are]
    #[arg(long)]
    edit_tests: bool,
    /// Write the patch to the folder, unless the job failed
    #[arg(long, requires = "dir")]
    apply: bool,
    /// Save the report, the patch, the runners-up and a zip of the project in this new folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// linear, best-of-n or mcts
    #[arg(long, default_value = "linear", value_parser = named::<StrategyName>)]
    strategy: StrategyName,
    /// The N of best-of-n, or the most ways that mcts tries from one step
    #[arg(long, value_name = "N", default_value_t = Spec::default().width)]
    width: usize,
    /// coder, tester, reviewer, refactorer, documenter, devops, or one from config.toml
    #[arg(long, default_value_t = Spec::default().role)]
    role: String,
    #[arg(long, value_name = "NAME", default_value_t = Spec::default().template)]
    template: String,
    /// What the sandboxes can reach: none, open, or a list such as 'pypi.org,*.github.com'
    #[arg(long, value_name = "POLICY", default_value_t = Spec::default().network)]
    network: String,
    /// Add one of the tenant's secrets to the sandboxes' requests
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
}

/// The flags that are no part of the job itself. They are saved for `--resume`.
#[derive(Serialize, Deserialize)]
struct Flags {
    apply_to: Option<PathBuf>,
    out: Option<PathBuf>,
    model: Model,
    prompt_tokens: Option<usize>,
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
struct Model {
    /// [default: those of config.toml]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// An OpenAI-compatible server, such as http://127.0.0.1:11434/v1 [default: Anthropic's for claude-*, else OpenAI's]
    #[arg(long, value_name = "URL", requires = "model")]
    model_url: Option<String>,
    /// openai or anthropic
    #[arg(long, value_name = "API", requires = "model", value_parser = named::<Api>)]
    model_api: Option<Api>,
    /// The variable that holds its key [default: ANTHROPIC_API_KEY or OPENAI_API_KEY for those servers, else none]
    #[arg(long, value_name = "NAME", requires = "model")]
    model_key_env: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Budgets")]
struct BudgetArgs {
    /// Tool calls and replies, of all attempts together
    #[arg(long, value_name = "N", default_value_t = Budgets::default().steps)]
    steps: u64,
    #[arg(long, value_name = "N", default_value_t = Budgets::default().tokens)]
    tokens: u64,
    /// For the search
    #[arg(long, value_name = "N", default_value_t = Budgets::default().seconds)]
    seconds: u64,
    /// For each run of the check or the set-up
    #[arg(long, value_name = "N", default_value_t = Budgets::default().check_seconds)]
    check_seconds: u64,
    /// For each prompt [default: the model's]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
}

fn named<T: DeserializeOwned>(name: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(StrDeserializer::new(name))
}

impl Args {
    fn spec(&self) -> Spec {
        let BudgetArgs { steps, tokens, seconds, check_seconds, prompt_tokens } = self.budgets;
        let job = &self.job;
        let mut spec = Spec {
            task: job.task.clone().unwrap_or_default(),
            template: job.template.clone(),
            check: job.check.clone(),
            setup: job.setup.clone(),
            protect: job.protect.clone(),
            edit_tests: job.edit_tests,
            role: job.role.clone(),
            strategy: job.strategy,
            width: job.width,
            network: job.network.clone(),
            secrets: job.secret.clone(),
            budgets: Budgets { steps, tokens, seconds, check_seconds, prompt_tokens },
            ..Spec::default()
        };
        spec.project.git.clone_from(&job.git);
        spec
    }

    fn flags(&self) -> Result<Flags> {
        Ok(Flags {
            apply_to: self.job.dir.as_ref().filter(|_| self.job.apply).map(path::absolute).transpose()?,
            out: self.job.out.as_ref().map(path::absolute).transpose()?,
            model: self.model.clone(),
            prompt_tokens: self.budgets.prompt_tokens,
        })
    }
}

impl Flags {
    fn open_agent(&self, client: &Client, home: &Home, mut settings: Settings, folder: &Path) -> Result<Arc<Agent>> {
        self.choose_model(&mut settings);
        let models = Models::new(&settings, home.root())?;
        Ok(Agent::open(client.clone(), &settings, models, folder.into(), self.out.is_some())?.into())
    }

    /// The flags go on top of the configured model of that name, if there is one at that address.
    fn choose_model(&self, settings: &mut Settings) {
        let Model { model: Some(name), model_url: url, model_api, model_key_env } = &self.model else { return };
        let known = settings.models.iter().find(|model| model.name == *name && (url.is_none() || model.url == *url));
        let mut model =
            known.cloned().unwrap_or(ModelSettings { name: name.clone(), url: url.clone(), ..Default::default() });
        (model.api, model.prompt_tokens) = (model_api.or(model.api), self.prompt_tokens.or(model.prompt_tokens));
        if model_key_env.is_some() {
            (model.key_env, model.key_file) = (model_key_env.clone(), None);
        }
        settings.models = vec![ModelSettings { roles: Vec::new(), ..model }];
    }
}

/// Attempts that run side by side are told apart by their numbers.
fn line(event: Event) -> Option<String> {
    Some(match event {
        Event::Note { text } => text,
        Event::Attempt { attempt, from_step, role } => {
            let from = if from_step == 0 { "the start".into() } else { format!("step {from_step}") };
            format!(
                "#{attempt} ┌ {} from {from}",
                role.map_or("an attempt".into(), |role| format!("a subtask for the {role},"))
            )
        }
        Event::Step { attempt, parent, tool: Some(tool), failed: false, .. } if tool == "rollback" => {
            format!("#{attempt} │ ↩ back to step {parent}")
        }
        Event::Step { attempt, step, summary, output, failed, .. } => {
            let failure = output.lines().last().filter(|_| failed).map(|last| format!(" → {}", print::cut(last, 80)));
            format!("#{attempt} │ {step}. {summary}{}", failure.unwrap_or_default())
        }
        Event::Check { attempt: None, summary, .. } => format!("At the start, the check {summary}."),
        Event::Check { attempt: Some(attempt), summary, is_final, .. } => {
            format!("#{attempt} └ the {}check {summary}", if is_final { "final " } else { "" })
        }
        Event::End { .. } => return None,
    })
}

/// Shows the events after the first `seen`. Returns the signal that stopped the job, if one did.
async fn watch(agent: &Arc<Agent>, job: &str, seen: i64) -> Result<Option<i32>> {
    let (mut stops, mut stopped_by, mut events) =
        (StopSignals::catch()?, None, pin!(agent.clone().follow(job.into(), seen)));
    tokio::spawn(agent.clone().run(|error| print::note(format_args!("{error:#}"))));
    loop {
        tokio::select! {
            event = events.try_next() => match event? {
                Some((_, event)) => line(event).iter().for_each(|line| print::note(escape(line))),
                None => return Ok(stopped_by),
            },
            signal = stops.next() => {
                if stopped_by.replace(signal).is_some() {
                    return Ok(stopped_by);
                }
                print::note("Saving the work so far. Press Ctrl-C again to leave at once.");
                agent.cancel(job).await?;
            }
        }
    }
}

/// Whether the job did what was asked, as far as anything can tell.
fn print_summary(outcome: &Outcome, spent: Spent) -> bool {
    let Some(best) = outcome.candidates.first() else { return false };
    if !best.summary.is_empty() {
        print::note(&best.summary);
    }
    if best.changed.is_empty() {
        print::note("No file was changed.");
    }
    if !best.withheld.is_empty() {
        print::note(format_args!("Changes to these were left out: {}", best.withheld.join(", ")));
    }
    if best.needs_edit_tests {
        print::note("If the task is to change or remove tests, give --edit-tests.");
    }
    let verdict = best.verdict();
    let cost = spent.cost_usd.map(|cost| format!(" (${cost:.2})")).unwrap_or_default();
    print::note(format_args!(
        "{verdict}, after {} and {}{cost}.",
        count(spent.steps, "step"),
        count(spent.tokens(), "token")
    ));
    outcome.error.is_none() && (best.passed || best.check.is_none())
}

/// Saves, prints and perhaps applies the result of a job that has ended. Returns whether the job did what was asked.
async fn deliver(flags: &Flags, results: &Path, outcome: &Outcome, spent: Spent, may_apply: bool) -> Result<bool> {
    for (out, name) in flags.out.iter().flat_map(|out| outcome.files.iter().map(move |name| (out, name))) {
        fs::create_dir_all(out)
            .and_then(|()| fs::copy(results.join(name), out.join(name)))
            .with_context(|| format!("can't save {name} in {}", out.display()))?;
    }
    let has_patch = outcome.files.iter().any(|name| name == PATCH);
    let patch = if has_patch { fs::read(results.join(PATCH))? } else { Vec::new() };
    print::guest_text(Box::pin(futures::stream::iter([Ok(patch.clone().into())]))).await?;
    let is_done = print_summary(outcome, spent);
    match flags.apply_to.as_ref().filter(|_| !patch.is_empty()) {
        Some(dir) if is_done && may_apply => folder::apply(dir, &results.join(PATCH))?,
        Some(_) => print::note("The patch was not applied."),
        None => {}
    }
    Ok(is_done)
}

/// The job stays in the home until it has run to its end and its result has been delivered.
async fn run_to_end(agent: &Arc<Agent>, job: &SavedJob, flags: &Flags, seen: i64) -> Result<ExitCode> {
    let ended = follow(agent, job, flags, seen).await;
    if job.folder.exists() {
        let (id, results) = (&job.id, agent.folder_of(&job.id));
        print::note(format_args!("The job is kept, with its patches in {}.", results.display()));
        print::note(format_args!("To go on: sandtree agent --resume {id}"));
    }
    ended
}

async fn follow(agent: &Arc<Agent>, job: &SavedJob, flags: &Flags, seen: i64) -> Result<ExitCode> {
    let stopped_by = watch(agent, &job.id, seen).await?;
    let (outcome, spent) = match (agent.outcome(&job.id).await, stopped_by) {
        // A second signal came before the job had saved its result.
        (Err(_), Some(signal)) => return Ok(signals::exit_code(signal)),
        (ended, _) => ended?,
    };
    let is_done = deliver(flags, &agent.folder_of(&job.id), &outcome, spent, stopped_by.is_none()).await?;
    if !outcome.is_interrupted && (stopped_by.is_none() || outcome.candidates.is_empty()) {
        job.remove()?;
    }
    match (stopped_by, outcome.error) {
        (Some(signal), _) => Ok(signals::exit_code(signal)),
        (None, Some(error)) => bail!(error),
        (None, None) => Ok(if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

async fn start(client: &Client, home: &Home, settings: Settings, args: &Args) -> Result<ExitCode> {
    let (id, flags) = (new_job_id(), args.flags()?);
    let draft = saved_job::draft(home, &id)?;
    let agent = flags.open_agent(client, home, settings, draft.path())?;
    let archive = args.job.dir.as_deref().map(|dir| folder::pack(dir, home.root(), agent.draft()?)).transpose()?;
    agent.schedule(&id, Owner::Agent, &args.spec(), archive).await.map_err(|failure| anyhow!(failure.message))?;
    // These would otherwise fail only after a long wait, or at the job's end.
    client.caller().await?;
    args.job.apply.then(folder::require_git).transpose()?;
    if let Some(out) = &flags.out {
        fs::create_dir(out).with_context(|| format!("can't make the folder {}", out.display()))?;
    }
    let job = SavedJob::new(id, draft, &flags)?;
    print::note(format_args!("Started {}.", job.id));
    run_to_end(&agent, &job, &flags, 0).await
}

pub async fn run(client: &Client, args: Args) -> Result<ExitCode> {
    let home = Home::at(sandtree_client::home()?)?;
    let settings = Configuration::load(&home.config_file())?.agent;
    saved_job::remove_old(&home, settings.keep_days.get());
    if let Some(id) = &args.discard {
        let job = SavedJob::find(&home, id)?;
        // It needs no model, and so no key.
        let models = Models::new(&Settings::default(), home.root())?;
        Agent::open(client.clone(), &settings, models, job.folder.clone(), false)?.discard(id).await?;
        return job.remove().map(|()| ExitCode::SUCCESS);
    }
    let Some(id) = &args.resume else { return start(client, &home, settings, &args).await };
    let job = SavedJob::find(&home, id)?;
    let mut flags = job.flags()?;
    if args.model.model.is_some() {
        flags.model = args.model;
    }
    let agent = flags.open_agent(client, &home, settings, &job.folder)?;
    let seen = agent.resume(id).await?;
    job.save(&flags)?;
    run_to_end(&agent, &job, &flags, seen).await
}
