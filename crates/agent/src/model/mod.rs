//! Asks language models. A role has a list of them, of which the first that can answers.

mod anthropic;
mod ollama;
mod openai;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    env, fs,
    ops::AddAssign,
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep_until};
use ureq::http::Uri;

use self::wire::{Dialect, Server, Trouble};
use crate::{
    context::{Conversation, tokens},
    limits::{LEAST_PROMPT_TOKENS, MODEL_TRIES, RETRY_AFTER},
    settings::{Api, ModelSettings, Price},
    tree::one_line,
};

const NO_MODEL: &str = "no model is set: add an [[agent.models]] table with a `name` to config.toml and restart Sandtree, \
    or give `sandtree agent` the flags --model NAME and --model-url URL";
const HIDDEN_OLLAMA: &str = "it is Ollama, which silently cuts long prompts, behind a proxy that hides its own API; let `/` \
    and `/api/chat` through, or set the model's `prompt_tokens` to what fits the context that Ollama gives it";
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });

#[derive(Debug, Clone)]
pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    pub schema: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    pub media_type: String,
    pub base64: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Message {
    User(String),
    Assistant(String, Option<Call>),
    Output { id: String, text: String, failed: bool, picture: Option<Picture> },
}

#[derive(Debug)]
pub struct Prompt {
    pub system: String,
    pub tools: Vec<Tool>,
    pub messages: Vec<Message>,
    /// An estimate.
    pub tokens: usize,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub text: String,
    pub calls: Vec<Call>,
    /// It reached its limit of tokens.
    pub is_cut: bool,
    /// The API marked it as one.
    pub is_refusal: bool,
    /// It came from a server that cuts long prompts and doesn't say so.
    pub may_have_lost_prompt: bool,
    pub spent: Spent,
}

/// No token is in two of the counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spent {
    pub steps: u64,
    pub seconds: u64,
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
    /// Of the models that have a price.
    pub cost_usd: Option<f64>,
}

struct Model {
    name: String,
    api: Api,
    server: Arc<Server>,
    /// Unset where the URL can't be Ollama's.
    ollama: Option<MaybeOllama>,
    roles: Vec<String>,
    /// It shrinks to what the server turns out to take.
    prompt_tokens: AtomicUsize,
    /// Whether the operator chose `prompt_tokens`.
    is_sized: bool,
    reply_tokens: u32,
    /// For a prompt and its reply. It stays the same, since Ollama loads the model again when it changes.
    context_tokens: usize,
    price: Option<Price>,
    /// All jobs leave it alone until then.
    rests_until: Mutex<Instant>,
}

struct MaybeOllama {
    front_page: Uri,
    server: Arc<Server>,
    is_ollama: OnceLock<bool>,
}

pub struct Models(Vec<Model>);

/// How one model has fared with one question.
struct Turn<'a> {
    model: &'a Model,
    /// Once the server has found a prompt too long.
    shortened: Option<usize>,
    tries: u32,
}

impl Call {
    pub fn object(&self) -> serde_json::Result<Map<String, Value>> {
        if self.arguments.trim().is_empty() { Ok(Map::new()) } else { serde_json::from_str(&self.arguments) }
    }
}

impl Spent {
    pub fn tokens(&self) -> u64 {
        [self.cache_read_tokens, self.cache_write_tokens, self.output_tokens]
            .into_iter()
            .fold(self.input_tokens, u64::saturating_add)
    }

    fn cost(&self, price: Price) -> f64 {
        let (read, write) = (price.cache_read.unwrap_or(price.input), price.cache_write.unwrap_or(price.input));
        let parts = [
            (self.input_tokens, price.input),
            (self.cache_read_tokens, read),
            (self.cache_write_tokens, write),
            (self.output_tokens, price.output),
        ];
        parts.iter().map(|&(tokens, price)| tokens as f64 * price / 1e6).sum()
    }
}

/// Adds the tokens and their cost.
impl AddAssign for Spent {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(more.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(more.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cost_usd = self.cost_usd.into_iter().chain(more.cost_usd).reduce(|one, other| one + other);
    }
}

impl Model {
    fn new(settings: &ModelSettings, folder: &Path) -> Result<Self> {
        let ModelSettings { name, url, price, .. } = settings.clone();
        ensure!(!name.trim().is_empty(), "its `name` is empty");
        let is_anthropic = url.as_ref().map_or(name.starts_with("claude"), |url| url.starts_with(anthropic::URL));
        let api = settings.api.unwrap_or(if is_anthropic { Api::Anthropic } else { Api::Openai });
        let (makers, route, usual_key) = match api {
            Api::Anthropic => (anthropic::URL, "/messages", "ANTHROPIC_API_KEY"),
            Api::Openai => (openai::URL, "/chat/completions", "OPENAI_API_KEY"),
        };
        let base: Uri = url.as_deref().unwrap_or(makers).parse().context("its `url`")?;
        let (Some(scheme @ ("http" | "https")), Some(host)) = (base.scheme_str(), base.authority()) else {
            bail!("its `url` must start with http:// or https://");
        };
        let path = Some(base.path().trim_end_matches('/').trim_end_matches(route)).filter(|path| !path.is_empty());
        let query = base.query().map(|query| format!("?{query}")).unwrap_or_default();
        let base = format!("{scheme}://{host}{}", path.unwrap_or("/v1"));
        let url = format!("{base}{route}{query}");

        // A maker's key goes to no other server unless the operator says so.
        let is_makers = url.starts_with(&format!("{makers}/"));
        let key = match (&settings.key_file, settings.key_env.as_deref()) {
            (Some(_), Some(_)) => bail!("it has both `key_file` and `key_env`"),
            (Some(file), None) => Some(read_key(&folder.join(file))?),
            (None, variable) => (variable.or(is_makers.then_some(usual_key)))
                .map(|variable| {
                    env::var(variable)
                        .ok()
                        .with_context(|| format!("its key should be in {variable}, which is not set"))
                })
                .transpose()?,
        };
        let key = key.map(|key| key.trim().to_owned());
        let is_sound =
            key.as_ref().is_none_or(|key| (1..=4096).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_graphic()));
        ensure!(is_sound, "its key must be one word of at most 4,096 bytes");

        let prompt_tokens = settings.prompt_tokens.unwrap_or(if is_makers { 100_000 } else { 24_000 });
        ensure!(prompt_tokens >= LEAST_PROMPT_TOKENS, "its `prompt_tokens` must be at least {LEAST_PROMPT_TOKENS}");
        let mut prices =
            price.iter().flat_map(|it| [Some(it.input), Some(it.output), it.cache_read, it.cache_write]).flatten();
        ensure!(prices.all(|price| (0.0..1e6).contains(&price)), "its `price` must be in dollars for a million tokens");
        let ollama = match base.strip_suffix("/v1").filter(|_| !is_makers) {
            Some(root) => Some(MaybeOllama {
                front_page: format!("{root}/{query}").parse()?,
                server: Arc::new(Server::new(format!("{root}{}{query}", ollama::ROUTE).parse()?, key.clone())),
                is_ollama: OnceLock::new(),
            }),
            None => None,
        };
        let reply_tokens = settings.reply_tokens.map_or(if is_makers { 16_000 } else { 4000 }, Into::into);
        Ok(Self {
            name,
            api,
            ollama,
            server: Arc::new(Server::new(url.parse()?, key)),
            roles: settings.roles.clone(),
            prompt_tokens: prompt_tokens.into(),
            is_sized: settings.prompt_tokens.is_some(),
            reply_tokens,
            context_tokens: prompt_tokens.saturating_add(reply_tokens as usize),
            price,
            rests_until: Mutex::new(Instant::now()),
        })
    }

    /// Ollama's own API, if the server is Ollama.
    async fn ollama(&self) -> Option<&Arc<Server>> {
        let MaybeOllama { front_page, server, is_ollama } = self.ollama.as_ref()?;
        if is_ollama.get().is_none() {
            let greets = server.clone().shows::<ollama::Reader>(front_page.clone(), ollama::GREETING).await?;
            is_ollama.get_or_init(|| greets);
        }
        is_ollama.get()?.then_some(server)
    }

    async fn ask(&self, prompt: &Prompt, spent: &mut Spent) -> Result<Reply, Trouble> {
        let reply = match (self.ollama().await, self.api) {
            (Some(server), _) => self.post::<ollama::Reader>(server, ollama::request(self, prompt)).await,
            (None, Api::Anthropic) => {
                self.post::<anthropic::Reader>(&self.server, anthropic::request(self, prompt)).await
            }
            (None, Api::Openai) => self.post::<openai::Reader>(&self.server, openai::request(self, prompt)).await,
        }?;
        *spent += reply.spent;
        if reply.is_refusal {
            return Err(Trouble::Lasting(one_line(&format!("it refused. {}", reply.text), 400)));
        }
        if reply.may_have_lost_prompt && !self.is_sized {
            // It may have been down when its front page was asked for.
            let is_unknown = self.ollama.as_ref().is_some_and(|it| it.is_ollama.get() != Some(&false));
            let why = HIDDEN_OLLAMA.into();
            return Err(if is_unknown { Trouble::Passing(why, None) } else { Trouble::Lasting(why) });
        }
        Ok(reply)
    }

    async fn post<D: Dialect>(&self, server: &Arc<Server>, body: Value) -> Result<Reply, Trouble> {
        let text = body.to_string();
        let (sent, mut reply) = (tokens(&text), server.clone().post::<D>(text).await?);
        // Some servers count nothing, and the job's budget must hold with them too.
        if reply.spent.tokens() == 0 {
            let written = reply.calls.iter().map(|call| tokens(&call.arguments)).sum::<usize>() + tokens(&reply.text);
            (reply.spent.input_tokens, reply.spent.output_tokens) = (sent as u64, written as u64);
        }
        reply.spent.cost_usd = self.price.map(|price| reply.spent.cost(price));
        Ok(reply)
    }
}

fn read_key(file: &Path) -> Result<String> {
    let read = || std::io::read_to_string(std::io::Read::take(fs::File::open(file)?, 8192));
    read().with_context(|| format!("can't read its `key_file`, {}", file.display()))
}

impl Models {
    /// Key files are found from `folder`.
    pub fn new(settings: &[ModelSettings], folder: &Path, roles: &[&str]) -> Result<Self> {
        let model = |settings: &ModelSettings| {
            let unknown = settings.roles.iter().find(|role| !roles.contains(&role.as_str()));
            let model =
                unknown.map_or_else(|| Model::new(settings, folder), |role| Err(anyhow!("there is no role {role:?}")));
            model.with_context(|| format!("can't use the model {:?}", settings.name))
        };
        settings.iter().map(model).collect::<Result<_>>().map(Self)
    }

    /// Those that name the role, and then those that name none.
    fn route(&self, role: &str) -> Result<Vec<&Model>> {
        ensure!(!self.0.is_empty(), NO_MODEL);
        let own = self.0.iter().filter(|model| model.roles.iter().any(|name| name == role));
        let route: Vec<_> = own.chain(self.0.iter().filter(|model| model.roles.is_empty())).collect();
        ensure!(
            !route.is_empty(),
            "no model is set for the role {role}; see `roles` under [[agent.models]] in config.toml"
        );
        Ok(route)
    }

    pub fn serve(&self, role: &str) -> Result<()> {
        self.route(role).map(drop)
    }

    /// The estimated size of the prompt that [`Self::ask`] sends first.
    pub fn prompt_tokens(&self, role: &str, conversation: &Conversation, most_tokens: Option<usize>) -> Result<usize> {
        let size = |model: &&Model| {
            let budget = most_tokens.unwrap_or(usize::MAX).min(model.prompt_tokens.load(Relaxed));
            conversation.fit(budget, true).ok().map(|prompt| prompt.tokens)
        };
        Ok(self.route(role)?.iter().find_map(size).unwrap_or_default())
    }

    /// `notes` gets a line for each try that failed. Every reply adds to `spent`, also one that is of no use.
    pub async fn ask(
        &self,
        role: &str,
        conversation: &Conversation,
        most_tokens: Option<usize>,
        notes: &(dyn Fn(String) + Sync),
        spent: &mut Spent,
    ) -> Result<Reply> {
        let turn = |model| Turn { model, shortened: None, tries: 0 };
        let mut turns: Vec<_> = self.route(role)?.into_iter().map(turn).collect();
        let (mut failures, mut with_picture) = (Vec::new(), conversation.picture.is_some());
        loop {
            let now = Instant::now();
            let ready = turns.iter().enumerate().map(|(at, turn)| (now.max(*turn.model.rests_until.lock()), at));
            let Some((when, at)) = ready.min() else { bail!("no model answered: {}", failures.join("; ")) };
            if when > now {
                sleep_until(when).await;
                continue;
            }
            let Turn { model, shortened, tries } = &mut turns[at];
            let budget = shortened.or(most_tokens).unwrap_or(usize::MAX).min(model.prompt_tokens.load(Relaxed));
            let (trouble, size) = match conversation.fit(budget, with_picture) {
                Ok(prompt) => match model.ask(&prompt, spent).await {
                    Ok(reply) => {
                        model
                            .prompt_tokens
                            .fetch_min(shortened.unwrap_or(usize::MAX).max(LEAST_PROMPT_TOKENS), Relaxed);
                        return Ok(reply);
                    }
                    Err(trouble) => (trouble, prompt.tokens),
                },
                Err(error) => (Trouble::Lasting(error.to_string()), 0),
            };
            *tries += 1;
            let failure = format!("{}: {trouble}", model.name);
            notes(failure.clone());
            let goes_on = match trouble {
                Trouble::Passing(_, wait) => {
                    let pause = wait
                        .unwrap_or(FIRST_PAUSE.mul_f64(2f64.powf(f64::from(*tries - 1) + rand::random::<f64>() / 2.0)));
                    let mut until = model.rests_until.lock();
                    *until = until.max(Instant::now() + pause.min(RETRY_AFTER));
                    // llama.cpp answers 500 to a picture for a model that sees none.
                    with_picture &= wait.is_some() || *tries < 3;
                    pause <= RETRY_AFTER
                }
                _ if with_picture => {
                    with_picture = false;
                    true
                }
                Trouble::TooLong(_) => {
                    *shortened = Some(size / 3 * 2);
                    true
                }
                Trouble::Lasting(_) => false,
            };
            if !goes_on || *tries >= MODEL_TRIES {
                failures.push(failure);
                turns.remove(at);
            }
        }
    }
}
