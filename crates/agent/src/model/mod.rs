//! Asks language models. A role has a list of them, of which the first that can answers. Nothing here knows of jobs or
//! sandboxes.

mod anthropic;
mod client;
mod conversation;
mod endpoint;
mod message;
mod ollama;
mod openai;
mod spent;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep_until};

use self::{client::Model, endpoint::RequestError};
pub use self::{
    conversation::{Conversation, Exchange},
    message::{Picture, Reply, Tool, ToolCall},
    spent::Spent,
};
use crate::{
    limits::{MIN_PROMPT_TOKENS, MODEL_TRIES, RETRY_AFTER},
    roles::Roles,
    settings::{ModelSettings, Settings},
};

const NO_MODEL: &str = "no model is set: add an [[agent.models]] table with a `name` to config.toml and restart Sandtree, \
    or give `sandtree agent` the flags --model NAME and --model-url URL";
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_jitter().without_max_times();

/// The operator's models with their keys, and the roles that they serve.
pub struct Models {
    all: Vec<Model>,
    pub(crate) roles: Roles,
}

/// One model's tries at one conversation.
struct Tries<'a> {
    model: &'a Model,
    count: u32,
    backoff: ExponentialBackoff,
    /// The prompt's size, once the server has found one too long.
    shortened: Option<usize>,
}

impl Models {
    /// Key files are found from `folder`.
    pub fn new(settings: &Settings, folder: &Path) -> Result<Self> {
        let roles = Roles::new(&settings.roles)?;
        let model = |settings: &ModelSettings| {
            let unknown = settings.roles.iter().find(|role| roles.get(role).is_err());
            let model =
                unknown.map_or_else(|| Model::new(settings, folder), |role| Err(anyhow!("there is no role {role:?}")));
            model.with_context(|| format!("can't use the model {:?}", settings.name))
        };
        let all = settings.models.iter().map(model).collect::<Result<_>>()?;
        Ok(Self { all, roles })
    }

    /// Those that name the role, and then those that name none.
    fn for_role(&self, role: &str) -> Result<Vec<&Model>> {
        ensure!(!self.all.is_empty(), NO_MODEL);
        let own = self.all.iter().filter(|model| model.roles.iter().any(|name| name == role));
        let models: Vec<_> = own.chain(self.all.iter().filter(|model| model.roles.is_empty())).collect();
        ensure!(
            !models.is_empty(),
            "no model is set for the role {role}; see `roles` under [[agent.models]] in config.toml"
        );
        Ok(models)
    }

    pub(crate) fn require_model_for(&self, role: &str) -> Result<()> {
        self.for_role(role).map(drop)
    }

    /// The estimated size of the prompt that [`Self::ask`] sends first.
    pub(crate) fn prompt_tokens(
        &self,
        role: &str,
        conversation: &Conversation,
        max_tokens: Option<usize>,
    ) -> Result<usize> {
        let size = |model: &&Model| {
            let budget = max_tokens.unwrap_or(usize::MAX).min(model.prompt_tokens.load(Relaxed));
            conversation.fit(budget, true).ok().map(|prompt| prompt.tokens)
        };
        Ok(self.for_role(role)?.iter().find_map(size).unwrap_or_default())
    }

    /// `notes` gets a line for each try that failed. Every reply adds to `spent`, also one that is of no use.
    pub(crate) async fn ask(
        &self,
        role: &str,
        conversation: &Conversation,
        max_tokens: Option<usize>,
        notes: &(dyn Fn(String) + Sync),
        spent: &mut Spent,
    ) -> Result<Reply> {
        let untried = |model| Tries { model, count: 0, backoff: BACKOFF.build(), shortened: None };
        let mut remaining: Vec<_> = self.for_role(role)?.into_iter().map(untried).collect();
        let (mut failures, mut with_picture) = (Vec::new(), conversation.picture.is_some());
        loop {
            let now = Instant::now();
            let ready = remaining.iter().enumerate().map(|(at, tries)| (now.max(*tries.model.retry_at.lock()), at));
            let Some((when, at)) = ready.min() else { bail!("no model answered: {}", failures.join("; ")) };
            if when > now {
                sleep_until(when).await;
                continue;
            }
            let Tries { model, count, backoff, shortened } = &mut remaining[at];
            let budget = shortened.or(max_tokens).unwrap_or(usize::MAX).min(model.prompt_tokens.load(Relaxed));
            let (error, size) = match conversation.fit(budget, with_picture) {
                Ok(prompt) => match model.ask(&prompt, spent).await {
                    Ok(reply) => {
                        model.prompt_tokens.fetch_min(shortened.unwrap_or(usize::MAX).max(MIN_PROMPT_TOKENS), Relaxed);
                        return Ok(reply);
                    }
                    Err(error) => (error, prompt.tokens),
                },
                Err(error) => (RequestError::Permanent(error.to_string()), 0),
            };
            *count += 1;
            let failure = format!("{}: {error}", model.name);
            notes(failure.clone());
            let may_retry = match error {
                RequestError::Transient(_, wait) => {
                    let pause = wait.or_else(|| backoff.next()).unwrap_or(RETRY_AFTER);
                    let mut until = model.retry_at.lock();
                    *until = until.max(Instant::now() + pause.min(RETRY_AFTER));
                    // llama.cpp answers 500 to a picture for a model that sees none.
                    with_picture &= wait.is_some() || *count < 3;
                    pause <= RETRY_AFTER
                }
                _ if with_picture => {
                    with_picture = false;
                    true
                }
                RequestError::PromptTooLong(_) => {
                    *shortened = Some(size / 3 * 2);
                    true
                }
                RequestError::Permanent(_) => false,
            };
            if !may_retry || *count >= MODEL_TRIES {
                failures.push(failure);
                remaining.remove(at);
            }
        }
    }
}
