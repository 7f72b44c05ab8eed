//! Builds a Dockerfile. Only the stages that the target needs are built, each once.

mod caches;
mod parse;
mod words;

use std::{cell::Cell, collections::BTreeMap, io::Write};

use anyhow::{Context as _, Result, bail, ensure};
use caches::Cache;
use parse::{Instruction, first_word, json};
use sandtree_client::{CommandOptions, Network, Sandbox, WriteOptions, guard_downloads};
use words::{Expander, Variables, split};

use crate::{
    error,
    image::{BuiltImage, ImageConfig, is_supported_platform},
    job::Job,
    limits, oci,
    step::{
        command::{self, LeftoverProcesses},
        context::BuildContext,
        copy::{self, Destination, make_folder},
        payload::{Item, Kind},
        runner::StepRunner,
    },
};

const PLATFORM: [(&str, &str); 4] = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// In memory, so that it leaves no trace on the disk.
const SCRIPT: &str = "/dev/shm/.sandtree-step";
/// Stages that wait for each other take the thread's stack.
const STAGES: usize = 100;

struct Build<'a> {
    job: &'a Job,
    escape: char,
    /// The ARGs before the first FROM.
    globals: Variables,
    /// Each starts with its FROM.
    stages: Vec<&'a [Instruction]>,
    /// Each with its ARGs.
    built: BTreeMap<usize, (BuiltImage, Variables)>,
    /// What the words have come to so far.
    expanded_bytes: Cell<usize>,
    context: Option<BuildContext<'a>>,
}

/// A stage that is under way.
struct Stage<'a> {
    number: usize,
    runner: StepRunner<'a>,
    config: ImageConfig,
    args: Variables,
    has_cmd: bool,
}

pub fn build(job: &Job, text: &[u8]) -> Result<BuiltImage> {
    let parse::Dockerfile { escape, instructions } = parse::parse(text)?;
    let (first, rest) = instructions.split_at(instructions.iter().take_while(|it| it.name == "ARG").count());
    let stages: Vec<_> = rest.chunk_by(|_, next| next.name != "FROM").collect();
    if stages.len() > STAGES {
        bail!(error::invalid(format!("a Dockerfile has at most {STAGES} stages")));
    }
    let platform = |prefix| PLATFORM.map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()));
    let globals = ["BUILD", "TARGET"].into_iter().flat_map(platform).collect();
    let mut build =
        Build { job, escape, globals, stages, built: BTreeMap::new(), expanded_bytes: 0.into(), context: None };
    for instruction in first {
        let declared = build.declare(instruction, &build.globals).with_context(|| location(instruction))?;
        build.globals.extend(declared);
    }
    let (count, target) = (build.stages.len(), &job.spec.target);
    let last = if target.is_empty() { Some(count - 1) } else { build.stage_named(target, count) };
    let mut built =
        build.stage(last.ok_or_else(|| error::invalid(format!("the Dockerfile has no stage {target:?}")))?)?;
    if build.built.keys().flat_map(|&number| build.stages[number]).any(|it| !it.mounts.is_empty()) {
        let mut runner = StepRunner::new(job, built.files);
        runner.step("Removing the caches".into(), &copy::CACHES_FOLDER, |sandbox| caches::remove_all(job, sandbox))?;
        built.files = runner.files.clone();
    }
    Ok(BuiltImage { description: format!("a Dockerfile, from {}", built.description), ..built })
}

fn location(instruction: &Instruction) -> String {
    format!("line {} of the Dockerfile, {}", instruction.line, instruction.name)
}

fn title(instruction: &Instruction) -> String {
    let text = instruction.text.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("Line {}: {} {}", instruction.line, instruction.name, &text[..text.floor_char_boundary(100)])
}

fn to_argv(instruction_text: &str, shell: &[String]) -> Vec<String> {
    json(instruction_text).unwrap_or_else(|| [shell, &[instruction_text.into()]].concat())
}

fn is_shell(program: &str) -> bool {
    ["sh", "ash", "bash", "dash"].contains(&program.rsplit('/').next().unwrap_or_default())
}

/// If the command is a shell with a script, guards that script's downloads.
fn guarded(mut argv: Vec<String>) -> Vec<String> {
    if let [program, .., flag, script] = &mut argv[..]
        && is_shell(program)
        && flag.starts_with('-')
        && flag.contains('c')
    {
        *script = guard_downloads(script);
    }
    argv
}

fn guarded_script(script: &str) -> String {
    let is_for_shell = script.lines().next().unwrap_or_default().split_whitespace().any(is_shell);
    if is_for_shell { guard_downloads(script) } else { script.into() }
}

impl<'a> Build<'a> {
    fn expand(&self, text: &str, variables: &Variables) -> Result<String> {
        self.count_expanded(Expander { variables, escape: self.escape }.word(text))
    }

    fn count_expanded(&self, expanded: Result<String>) -> Result<String> {
        let text = expanded.map_err(|error| error::invalid(error.to_string()))?;
        self.expanded_bytes.update(|bytes| bytes + text.len());
        if self.expanded_bytes.get() > limits::WORDS_BYTES {
            bail!(error::invalid(format!("the words come to over {} MiB", limits::WORDS_BYTES >> 20)));
        }
        Ok(text)
    }

    /// The stage with this name, among those before `limit`.
    fn stage_named(&self, name: &str, limit: usize) -> Option<usize> {
        let is_named = |stage: &&[Instruction]| {
            split(&stage[0].text, self.escape).get(2).is_some_and(|it| it.eq_ignore_ascii_case(name))
        };
        self.stages[..limit].iter().rposition(is_named)
    }

    /// An earlier stage, or else an image.
    fn base(&mut self, name: &str, limit: usize) -> Result<BuiltImage> {
        match self.stage_named(name, limit) {
            Some(number) => self.stage(number),
            None if name == "scratch" => oci::scratch(self.job),
            None => oci::pull(self.job, name),
        }
    }

    fn stage(&mut self, number: usize) -> Result<BuiltImage> {
        if let Some((built, _)) = self.built.get(&number) {
            return Ok(built.clone());
        }
        let (from, instructions) = (&self.stages[number][0], &self.stages[number][1..]);
        let (BuiltImage { files, config, description }, args) =
            self.start(from, number).with_context(|| location(from))?;
        let mut stage = Stage { number, runner: StepRunner::new(self.job, files), config, args, has_cmd: false };
        for instruction in instructions {
            self.apply(&mut stage, instruction).with_context(|| location(instruction))?;
        }
        let built = BuiltImage { files: stage.runner.files.clone(), config: stage.config, description };
        Ok(self.built.entry(number).or_insert((built, stage.args)).0.clone())
    }

    /// A stage's base, and the ARGs that it inherits.
    fn start(&mut self, from: &Instruction, number: usize) -> Result<(BuiltImage, Variables)> {
        if let Some(platform) = from.flags.get("platform").map(|text| self.expand(text, &self.globals)).transpose()?
            && !is_supported_platform(&platform)
        {
            bail!(error::invalid(format!("only linux/amd64 runs here, and not {platform:?}")));
        }
        let name = self.expand(&split(&from.text, self.escape)[0], &self.globals)?;
        let base = self.base(&name, number)?;
        if base.config.has_triggers {
            bail!(error::invalid("the image has ONBUILD instructions, which are not supported"));
        }
        let parent = self.stage_named(&name, number).and_then(|parent| self.built.get(&parent));
        Ok((base, parent.map(|(_, args)| args.clone()).unwrap_or_default()))
    }

    /// The variables that an ARG gives values.
    fn declare(&self, instruction: &Instruction, variables: &Variables) -> Result<Variables> {
        let mut declared = Variables::new();
        for word in split(&instruction.text, self.escape) {
            let (name, default) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            let default = default.map(|text| self.expand(text, variables)).transpose()?;
            let value = self.job.spec.args.get(name).cloned().or(default).or_else(|| self.globals.get(name).cloned());
            declared.extend(value.map(|value| (name.into(), value)));
        }
        Ok(declared)
    }

    fn apply(&mut self, stage: &mut Stage<'a>, instruction: &Instruction) -> Result<()> {
        let variables: Variables = stage.args.clone().into_iter().chain(stage.config.env.clone()).collect();
        let (config, text) = (&mut stage.config, &instruction.text);
        match &*instruction.name {
            "ARG" => stage.args.extend(self.declare(instruction, &variables)?),
            "ENV" if !first_word(text).0.contains('=') => {
                let (name, value) = first_word(text);
                config.env.insert(self.expand(name, &variables)?, self.expand(value, &variables)?);
            }
            "ENV" => {
                for word in split(text, self.escape) {
                    let (name, value) =
                        word.split_once('=').ok_or_else(|| error::invalid(format!("{word:?} has no =")))?;
                    config.env.insert(self.expand(name, &variables)?, self.expand(value, &variables)?);
                }
            }
            "USER" => config.user = self.expand(text, &variables)?,
            "SHELL" => config.shell = json(text).unwrap_or_default(),
            "CMD" => (config.cmd, stage.has_cmd) = (to_argv(text, &config.shell), true),
            "ENTRYPOINT" => {
                config.entrypoint = to_argv(text, &config.shell);
                // The base image's CMD was meant for another program.
                config.cmd.retain(|_| stage.has_cmd);
            }
            "HEALTHCHECK" => {
                config.health_check = match first_word(text) {
                    (kind, "") if kind.eq_ignore_ascii_case("none") => Vec::new(),
                    (kind, check) if kind.eq_ignore_ascii_case("cmd") => to_argv(check, &config.shell),
                    _ => bail!(error::invalid("it takes NONE, or CMD and a command")),
                }
            }
            "WORKDIR" => {
                config.cwd = config.resolve(&self.expand(text, &variables)?);
                let (job, ImageConfig { cwd, user, .. }) = (self.job, &*config);
                stage.runner.step(title(instruction), &("WORKDIR", cwd, user), |sandbox| {
                    make_folder(job, sandbox, cwd, user).map(drop)
                })?;
            }
            "VOLUME" => {
                let words = json(text).unwrap_or_else(|| split(text, self.escape));
                let folders = words.iter().map(|word| Ok(config.resolve(&self.expand(word, &variables)?)));
                let (job, folders) = (self.job, folders.collect::<Result<Vec<_>>>()?);
                stage.runner.step(title(instruction), &("VOLUME", &folders), |sandbox| {
                    folders.iter().try_for_each(|folder| make_folder(job, sandbox, folder, "0").map(drop))
                })?;
            }
            "RUN" => self.run(stage, instruction, variables)?,
            "COPY" | "ADD" => self.copy(stage, instruction, &variables)?,
            // These describe a container to those who run it, and change nothing in it.
            _ => {}
        }
        let bytes: usize =
            stage.config.env.iter().chain(&stage.args).map(|(name, value)| name.len() + value.len()).sum();
        ensure!(bytes <= 1 << 20, error::invalid("the variables have over 1 MiB"));
        Ok(())
    }

    fn run(&self, stage: &mut Stage<'a>, instruction: &Instruction, env: Variables) -> Result<()> {
        let (job, ImageConfig { cwd, user, shell, .. }, text) = (self.job, &stage.config, &instruction.text);
        let is_alone = text.starts_with("<<") && split(text.trim_start_matches(['<', '-']), self.escape).len() == 1;
        let (argv, script) = match &instruction.documents[..] {
            [] => (to_argv(text, shell), None),
            [only] if is_alone && only.body.starts_with("#!") => {
                (vec![SCRIPT.into()], Some(guarded_script(&only.body)))
            }
            [only] if is_alone => ([&shell[..], std::slice::from_ref(&only.body)].concat(), None),
            all => {
                let whole =
                    all.iter().fold(format!("{text}\n"), |whole, it| format!("{whole}{}{}\n", it.body, it.name));
                ([&shell[..], &[whole]].concat(), None)
            }
        };
        let argv = guarded(argv);
        let cache = |mount: &String| {
            Cache::parse(&self.expand(mount, &env)?, &stage.config).map_err(|error| error::invalid(error.to_string()))
        };
        let caches = instruction.mounts.iter().map(cache).collect::<Result<Vec<_>>>()?;
        let offline = instruction.flags.get("network").is_some_and(|network| network == "none");
        let network = if offline { Some(Network::none().into()) } else { job.spec.network.clone() };
        let inputs = ("RUN", &argv, &script, &env, cwd, user, &network, &caches);
        let work = |sandbox: &Sandbox| {
            make_folder(job, sandbox, cwd, "0")?;
            let files = sandbox.files().user("0");
            if let Some(script) = script.clone() {
                job.call(files.write_with(SCRIPT, script, WriteOptions::default().mode(0o755)))?;
            }
            let options =
                env.iter().fold(CommandOptions::new(&argv), |options, (name, value)| options.env(name, value));
            command::run(job, sandbox, options.cwd(cwd).user(user), &network, LeftoverProcesses::Kill)?;
            script.iter().try_for_each(|_| job.find_file(files.remove(SCRIPT)).map(drop))
        };
        stage
            .runner
            .step(title(instruction), &inputs, |sandbox| caches::with_mounted(job, sandbox, &caches, &|| work(sandbox)))
    }

    fn copy(&mut self, stage: &mut Stage<'a>, instruction: &Instruction, variables: &Variables) -> Result<()> {
        let (job, text) = (self.job, &instruction.text);
        let flag = |name: &str| instruction.flags.get(name).map(|value| self.expand(value, variables)).transpose();
        let (from, owner, mode) = (flag("from")?, flag("chown")?, flag("chmod")?);
        let octal = |mode: String| u32::from_str_radix(&mode, 8).ok().filter(|mode| *mode <= 0o7777);
        let mode =
            mode.map(|mode| octal(mode).ok_or_else(|| error::invalid("--chmod takes an octal mode"))).transpose()?;
        let words = json(text).unwrap_or_else(|| split(&text.replace("<< ", "<<"), self.escape));
        let words = words.iter().filter(|word| instruction.documents.is_empty() || !word.starts_with("<<"));
        let mut sources = words.map(|word| self.expand(word, variables)).collect::<Result<Vec<_>>>()?;
        let path = sources.pop().ok_or_else(|| error::invalid("it has no destination"))?;
        let to = Destination::new(&stage.config, &path, owner, mode);

        let mut payload = copy::new_payload(job)?;
        for document in &instruction.documents {
            let expander = Expander { variables, escape: '\\' };
            let body = if document.expands {
                self.count_expanded(expander.document(&document.body))?
            } else {
                document.body.clone()
            };
            let (path, kind) = (crate::source::normalize(&document.name), Kind::File(body.len() as u64));
            payload.push(Item { path, kind, mode: 0o644, modified: copy::now(), ..Item::default() })?;
            payload.write_all(body.as_bytes())?;
        }
        let Some(from) = from else {
            for source in &sources {
                let context = match &mut self.context {
                    Some(context) => context,
                    none => none.insert(BuildContext::open(job, job.spec.ignore_rules.as_deref())?),
                };
                copy::from_context(job, context, source, instruction.name == "ADD", &mut payload)?;
            }
            let inputs = ("COPY", payload.digest(), payload.needs_folder, &to);
            return stage.runner.step(title(instruction), &inputs, |sandbox| copy::put(job, sandbox, payload, &to));
        };
        // Builds that each held a sandbox while they waited for another could fill the host.
        let known = from.parse().ok().or_else(|| self.stage_named(&from, stage.number));
        if !known.is_some_and(|number| self.built.contains_key(&number)) {
            stage.runner.stop();
        }
        let other = match from.parse() {
            Ok(number) if number < stage.number => self.stage(number)?,
            Ok(_) => bail!(error::invalid(format!("stage {from} does not come before this one"))),
            Err(_) => self.base(&from, stage.number)?,
        };
        stage.runner.step(title(instruction), &("COPY", payload.digest(), &other.files, &sources, &to), |sandbox| {
            let mut runner = StepRunner::new(job, other.files.clone());
            let files = job.client.snapshot_files(&runner.snapshot()?).user("0");
            sources.iter().try_for_each(|source| copy::from_snapshot(job, &files, source, &mut payload))?;
            copy::put(job, sandbox, payload, &to)
        })
    }
}
