//! One model: its settings, checked, and one request to it through whichever API its server has.

use std::{
    env, fs,
    path::Path,
    sync::{Arc, OnceLock, atomic::AtomicUsize},
};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use ureq::http::Uri;

use super::{
    Spent, anthropic,
    conversation::estimate_tokens,
    endpoint::{Endpoint, Protocol, RequestError},
    message::{Prompt, Reply},
    ollama, openai,
};
use crate::{
    limits::MIN_PROMPT_TOKENS,
    settings::{Api, ModelSettings, Price},
    text::one_line,
};

const HIDDEN_OLLAMA: &str = "it is Ollama, which silently cuts long prompts, behind a proxy that hides its own API; let `/` \
    and `/api/chat` through, or set the model's `prompt_tokens` to what fits the context that Ollama gives it";

pub struct Model {
    pub name: String,
    api: Api,
    pub endpoint: Arc<Endpoint>,
    /// Unset where the URL can't be Ollama's.
    ollama: Option<OllamaProbe>,
    pub roles: Vec<String>,
    /// It shrinks to what the server turns out to take.
    pub prompt_tokens: AtomicUsize,
    /// Whether the operator chose `prompt_tokens`.
    has_explicit_size: bool,
    reply_tokens: u32,
    /// For a prompt and its reply. It stays the same, since Ollama loads the model again when it changes.
    context_tokens: usize,
    price: Option<Price>,
    /// No job asks it before then.
    pub retry_at: Mutex<Instant>,
}

struct OllamaProbe {
    front_page: Uri,
    endpoint: Arc<Endpoint>,
    is_ollama: OnceLock<bool>,
}

impl Model {
    pub fn new(settings: &ModelSettings, folder: &Path) -> Result<Self> {
        let ModelSettings { name, url, price, .. } = settings.clone();
        ensure!(!name.trim().is_empty(), "its `name` is empty");
        let is_anthropic = url.as_ref().map_or(name.starts_with("claude"), |url| url.starts_with(anthropic::URL));
        let api = settings.api.unwrap_or(if is_anthropic { Api::Anthropic } else { Api::Openai });
        let (vendor_url, route, default_key_env) = match api {
            Api::Anthropic => (anthropic::URL, "/messages", "ANTHROPIC_API_KEY"),
            Api::Openai => (openai::URL, "/chat/completions", "OPENAI_API_KEY"),
        };
        let base: Uri = url.as_deref().unwrap_or(vendor_url).parse().context("its `url`")?;
        let (Some(scheme @ ("http" | "https")), Some(host)) = (base.scheme_str(), base.authority()) else {
            bail!("its `url` must start with http:// or https://");
        };
        let path = Some(base.path().trim_end_matches('/').trim_end_matches(route)).filter(|path| !path.is_empty());
        let query = base.query().map(|query| format!("?{query}")).unwrap_or_default();
        let base = format!("{scheme}://{host}{}", path.unwrap_or("/v1"));
        let url = format!("{base}{route}{query}");

        // A vendor's key goes to no other server unless the operator says so.
        let is_vendor = url.starts_with(&format!("{vendor_url}/"));
        let key = match (&settings.key_file, settings.key_env.as_deref()) {
            (Some(_), Some(_)) => bail!("it has both `key_file` and `key_env`"),
            (Some(file), None) => Some(read_key(&folder.join(file))?),
            (None, variable) => (variable.or(is_vendor.then_some(default_key_env)))
                .map(|variable| {
                    env::var(variable)
                        .ok()
                        .with_context(|| format!("its key should be in {variable}, which is not set"))
                })
                .transpose()?,
        };
        let key = key.map(|key| key.trim().to_owned());
        let is_valid =
            key.as_ref().is_none_or(|key| (1..=4096).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_graphic()));
        ensure!(is_valid, "its key must be one word of at most 4,096 bytes");

        let prompt_tokens = settings.prompt_tokens.unwrap_or(if is_vendor { 100_000 } else { 24_000 });
        ensure!(prompt_tokens >= MIN_PROMPT_TOKENS, "its `prompt_tokens` must be at least {MIN_PROMPT_TOKENS}");
        let mut prices =
            price.iter().flat_map(|it| [Some(it.input), Some(it.output), it.cache_read, it.cache_write]).flatten();
        ensure!(prices.all(|price| (0.0..1e6).contains(&price)), "its `price` must be in dollars for a million tokens");
        let ollama = match base.strip_suffix("/v1").filter(|_| !is_vendor) {
            Some(root) => Some(OllamaProbe {
                front_page: format!("{root}/{query}").parse()?,
                endpoint: Arc::new(Endpoint::new(format!("{root}{}{query}", ollama::ROUTE).parse()?, key.clone())),
                is_ollama: OnceLock::new(),
            }),
            None => None,
        };
        let reply_tokens = settings.reply_tokens.map_or(if is_vendor { 16_000 } else { 4000 }, Into::into);
        Ok(Self {
            name,
            api,
            ollama,
            endpoint: Arc::new(Endpoint::new(url.parse()?, key)),
            roles: settings.roles.clone(),
            prompt_tokens: prompt_tokens.into(),
            has_explicit_size: settings.prompt_tokens.is_some(),
            reply_tokens,
            context_tokens: prompt_tokens.saturating_add(reply_tokens as usize),
            price,
            retry_at: Mutex::new(Instant::now()),
        })
    }

    /// Ollama's own API, if the server is Ollama.
    async fn ollama(&self) -> Option<&Arc<Endpoint>> {
        let OllamaProbe { front_page, endpoint, is_ollama } = self.ollama.as_ref()?;
        if is_ollama.get().is_none() {
            let matches = endpoint.clone().page_equals::<ollama::Parser>(front_page.clone(), ollama::GREETING).await?;
            is_ollama.get_or_init(|| matches);
        }
        is_ollama.get()?.then_some(endpoint)
    }

    pub async fn ask(&self, prompt: &Prompt, spent: &mut Spent) -> Result<Reply, RequestError> {
        let Self { name, reply_tokens, context_tokens, .. } = self;
        let reply = match (self.ollama().await, self.api) {
            (Some(endpoint), _) => {
                self.post::<ollama::Parser>(endpoint, ollama::request(name, *context_tokens, *reply_tokens, prompt))
                    .await
            }
            (None, Api::Anthropic) => {
                self.post::<anthropic::Parser>(&self.endpoint, anthropic::request(name, *reply_tokens, prompt)).await
            }
            (None, Api::Openai) => {
                self.post::<openai::Parser>(
                    &self.endpoint,
                    openai::request(&self.endpoint.url, name, *reply_tokens, prompt),
                )
                .await
            }
        }?;
        *spent += reply.spent;
        if reply.is_refusal {
            return Err(RequestError::Permanent(one_line(&format!("it refused. {}", reply.text), 400)));
        }
        if reply.may_have_lost_prompt && !self.has_explicit_size {
            // It may have been down when its front page was asked for.
            let is_unknown = self.ollama.as_ref().is_some_and(|it| it.is_ollama.get() != Some(&false));
            let why = HIDDEN_OLLAMA.into();
            return Err(if is_unknown { RequestError::Transient(why, None) } else { RequestError::Permanent(why) });
        }
        Ok(reply)
    }

    async fn post<D: Protocol>(&self, endpoint: &Arc<Endpoint>, body: Value) -> Result<Reply, RequestError> {
        let text = body.to_string();
        let (sent, mut reply) = (estimate_tokens(&text), endpoint.clone().post::<D>(text).await?);
        // Some servers count nothing, and the job's budget must hold with them too.
        if reply.spent.tokens() == 0 {
            let written = reply.calls.iter().map(|call| estimate_tokens(&call.arguments)).sum::<usize>()
                + estimate_tokens(&reply.text);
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
