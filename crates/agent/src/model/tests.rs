use std::{collections::VecDeque, convert::Infallible, fs, sync::Arc};

use axum::{
    Router,
    http::HeaderMap,
    response::Response,
    routing::{get, post},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::*;
use crate::settings::{Api, Price};

type Requests = Arc<Mutex<Vec<(Instant, HeaderMap, Value)>>>;

fn answer(status: u16, header: (&str, &str), body: String) -> Response {
    Response::builder().status(status).header(header.0, header.1).body(body.into()).unwrap()
}

fn events(events: &[Value]) -> Response {
    let body = events.iter().map(|event| format!(": keep-alive\r\nevent: any\r\ndata: {event}\r\n\r\n")).collect();
    answer(200, ("content-type", "text/event-stream"), body)
}

fn says(text: &str) -> Response {
    events(&[json!({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]})])
}

fn refuses(status: u16, wait: &str, message: &str) -> Response {
    answer(status, ("retry-after", wait), json!({"error": {"message": message}}).to_string())
}

/// A model whose server gives these answers in turn.
async fn model(name: &str, answers: Vec<Response>) -> (ModelSettings, Requests) {
    server(name, "Welcome", "/v1/{*route}", answers).await
}

async fn server(
    name: &str,
    front_page: &'static str,
    route: &str,
    answers: Vec<Response>,
) -> (ModelSettings, Requests) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Requests::default());
    let (url, seen) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    let answers = Arc::new(Mutex::new(VecDeque::from(answers)));
    let answer = post(move |headers: HeaderMap, body: String| {
        seen.lock().push((Instant::now(), headers, serde_json::from_str(&body).unwrap()));
        std::future::ready(Ok::<_, Infallible>(answers.lock().pop_front().unwrap()))
    });
    let router = Router::new().route("/", get(move || std::future::ready(front_page))).route(route, answer);
    tokio::spawn(sandtree_service::server::serve(listener, None, router));
    (ModelSettings { name: name.into(), url: Some(url), ..ModelSettings::default() }, requests)
}

async fn ask(settings: &[ModelSettings], role: &str) -> Result<Reply> {
    ask_and_count(settings, role, &mut Spent::default()).await
}

async fn ask_and_count(settings: &[ModelSettings], role: &str, spent: &mut Spent) -> Result<Reply> {
    let call = ToolCall { id: "a".into(), name: "shell".into(), arguments: "{broken".into() };
    let steps = (1..100)
        .map(|number| (number, Exchange { call: Some(call.clone()), output: "1".repeat(1000), ..Exchange::default() }));
    let (system, task, advice) = ("Be brief.".into(), "Count.".into(), String::new());
    let conversation = Conversation { system, tools: Vec::new(), task, steps: steps.collect(), advice, picture: None };
    Models::new(&Settings { models: settings.into(), ..Settings::default() }, Path::new("/"))?
        .ask(role, &conversation, None, &drop, spent)
        .await
}

fn calls(reply: &Reply) -> Vec<[&str; 3]> {
    reply.calls.iter().map(|call| [&call.id[..], &call.name, &call.arguments]).collect()
}

#[tokio::test]
async fn openai_calls_are_put_together_from_pieces_and_cached_tokens_cost_less() {
    let piece = |piece: Value| json!({"choices": [{"delta": {"tool_calls": [piece]}, "finish_reason": null}]});
    let stream = events(&[
        piece(json!({"index": 0, "id": "a", "function": {"name": "shell", "arguments": "{\"comm"}})),
        piece(json!({"index": 1, "id": "b", "function": {"name": "read"}})),
        piece(json!({"index": 0, "function": {"arguments": "and\": 1}"}})),
        piece(json!({"index": 0, "id": "c", "function": {"name": "recall", "arguments": {"step": 1}}})),
        json!({"choices": [{"delta": {}, "finish_reason": "length"}]}),
        json!({"choices": [], "usage": {"prompt_tokens": 300, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 200}}}),
    ]);
    let (mut settings, _) = model("m", vec![stream]).await;
    settings.price = Some(Price { input: 10_000.0, output: 20_000.0, cache_read: Some(5000.0), cache_write: None });
    let reply = ask(&[settings], "coder").await.unwrap();
    assert_eq!(calls(&reply), [["a", "shell", "{\"command\": 1}"], ["b", "read", ""], ["c", "recall", "{\"step\":1}"]]);
    assert_eq!(
        (reply.is_truncated, reply.spent.input_tokens, reply.spent.tokens(), reply.spent.cost_usd),
        (true, 100, 350, Some(3.0))
    );
}

#[tokio::test]
async fn anthropic_is_asked_again_after_an_error_in_its_stream_and_its_key_is_never_repeated() {
    let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20, "output_tokens": 1});
    let start = json!({"type": "message_start", "message": {"usage": usage}});
    let overloaded =
        events(&[start.clone(), json!({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}})]);
    let whole = events(&[
        start.clone(),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}}),
        json!({"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "So."}}),
        json!({"type": "content_block_start", "index": 2, "content_block": {"type": "tool_use", "id": "t", "name": "read", "input": {}}}),
        json!({"type": "content_block_delta", "index": 2, "delta": {"type": "input_json_delta", "partial_json": "{\"path\": 1}"}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}}),
    ]);
    let (mut settings, requests) =
        model("m", vec![overloaded, events(&[start]), whole, refuses(401, "", "sk-1 is wrong")]).await;
    let key = tempfile::NamedTempFile::new().unwrap();
    fs::write(&key, "sk-1\n").unwrap();
    (settings.api, settings.key_file) = (Some(Api::Anthropic), Some(key.path().into()));
    let settings = [settings];

    let reply = ask(&settings, "coder").await.unwrap();
    assert_eq!(
        (&reply.text[..], calls(&reply), reply.spent.tokens()),
        ("So.", vec![["t", "read", "{\"path\": 1}"]], 104)
    );
    assert_eq!(requests.lock()[2].1["x-api-key"], "sk-1");
    assert_eq!(
        ask(&settings, "coder").await.unwrap_err().to_string(),
        "no model answered: m: HTTP 401: [the key] is wrong"
    );
}

#[tokio::test]
async fn a_server_is_left_alone_for_as_long_as_it_asks_and_given_up_after_six_tries() {
    let answers = [refuses(429, "0.3", ""), says("late"), refuses(429, "601", "tomorrow")];
    let (settings, requests) =
        model("m", answers.into_iter().chain([(); 6].map(|()| refuses(503, "", "down"))).collect()).await;
    let settings = [settings];
    let reply = ask(&settings, "coder").await.unwrap();
    assert!(reply.text == "late" && reply.spent.input_tokens > 0 && reply.spent.cost_usd.is_none());
    let times: Vec<_> = requests.lock().iter().map(|request| request.0).collect();
    assert!(times[1] - times[0] >= Duration::from_millis(300));
    for (words, count) in [("tomorrow", 3), ("down", 9)] {
        assert!(ask(&settings, "coder").await.unwrap_err().to_string().ends_with(words));
        assert_eq!(requests.lock().len(), count);
    }
}

#[tokio::test]
async fn a_role_asks_its_own_model_first_and_fails_over_to_the_next() {
    let (general, _) = model("general", vec![says("general"), says("general")]).await;
    let (mut own, _) = model("own", vec![says("own"), refuses(429, "500", "")]).await;
    own.roles = vec!["tester".into()];
    let settings = [general, own];
    for (role, text) in [("tester", "own"), ("coder", "general"), ("tester", "general")] {
        assert_eq!(ask(&settings, role).await.unwrap().text, text);
    }
    assert!(ask(&settings[1..], "coder").await.unwrap_err().to_string().contains("no model is set for the role coder"));
    assert!(ask(&[], "coder").await.unwrap_err().to_string().contains("[[agent.models]]"));
}

#[tokio::test]
async fn a_prompt_that_is_too_long_is_sent_shorter_and_a_reply_that_is_too_long_is_dropped() {
    let endless = says(&"a".repeat(32 << 20));
    let (settings, requests) =
        model("m", vec![refuses(400, "", "exceeds the available context size"), endless, says("fits")]).await;
    assert_eq!(ask(&[settings], "coder").await.unwrap().text, "fits");
    let lengths: Vec<_> = requests.lock().iter().map(|request| request.2.to_string().len()).collect();
    assert!(lengths[1] < lengths[0] && lengths[1] == lengths[2], "{lengths:?}");
}

#[tokio::test]
async fn ollama_is_asked_through_its_own_api_for_a_context_that_holds_the_prompt() {
    let lines = [
        json!({"message": {"content": "So", "thinking": "Hm."}, "done": false}),
        json!({"message": {"content": ".", "tool_calls": [{"function": {"name": "read", "arguments": {"path": "a"}}}]}}),
        json!({"message": {}, "done": true, "done_reason": "length", "prompt_eval_count": 9000, "eval_count": 7}),
    ];
    let stream = |lines: &[Value]| {
        answer(200, ("content-type", "application/x-ndjson"), lines.iter().map(|line| format!("{line}\n")).collect())
    };
    let too_long = json!({"error": "the input length exceeds the context length"}).to_string();
    let answers =
        vec![answer(400, ("content-type", "application/json"), too_long), stream(&lines[..2]), stream(&lines)];
    let (mut settings, requests) = server("m", "Ollama is running", "/api/chat", answers).await;
    (settings.url, settings.api) = (settings.url.map(|url| url + "/v1"), Some(Api::Openai));

    let reply = ask(&[settings], "coder").await.unwrap();
    assert_eq!((&reply.text[..], calls(&reply)), ("So.", vec![["", "read", r#"{"path":"a"}"#]]));
    assert_eq!((reply.is_truncated, reply.spent.tokens()), (true, 9007));
    let bodies: Vec<_> = requests.lock().iter().map(|request| request.2.clone()).collect();
    assert!(bodies[2].to_string().len() < bodies[0].to_string().len());
    for body in bodies {
        assert_eq!(body["options"], json!({"num_ctx": 28_000, "num_predict": 4000}));
        assert_eq!([&body["truncate"], &body["shift"]], [&json!(false); 2]);
        assert_eq!(body["messages"][2]["tool_calls"][0]["function"], json!({"name": "shell", "arguments": {}}));
        assert_eq!(body["messages"][3]["tool_name"], "shell");
    }
}

#[tokio::test]
async fn ollama_whose_own_api_is_hidden_is_used_only_with_a_chosen_prompt_size() {
    let reply = || events(&[json!({"system_fingerprint": "fp_ollama", "choices": [{"finish_reason": "stop"}]})]);
    let mut settings = [model("m", vec![reply(), reply()]).await.0];
    assert!(ask(&settings, "coder").await.unwrap_err().to_string().contains("set the model's `prompt_tokens`"));
    settings[0].prompt_tokens = Some(3000);
    ask(&settings, "coder").await.unwrap();
}

#[tokio::test]
async fn a_refusal_is_not_taken_for_the_end_of_the_work() {
    for (api, event) in [
        (Api::Openai, json!({"choices": [{"delta": {"refusal": "No."}, "finish_reason": "stop"}]})),
        (Api::Openai, json!({"choices": [{"delta": {}, "finish_reason": "content_filter"}]})),
        (Api::Anthropic, json!({"type": "message_delta", "delta": {"stop_reason": "refusal"}})),
    ] {
        let settings = ModelSettings { api: Some(api), ..model("m", vec![events(&[event])]).await.0 };
        assert!(ask(&[settings], "coder").await.unwrap_err().to_string().contains("m: it refused"));
    }
}

#[tokio::test]
async fn a_refusal_is_counted_with_the_next_models_reply() {
    let reply = |end, tokens: u64| {
        vec![events(&[json!({"choices": [{"finish_reason": end}], "usage": {"prompt_tokens": tokens}})])]
    };
    let settings = [model("a", reply("content_filter", 100)).await.0, model("b", reply("stop", 20)).await.0];
    let mut spent = Spent::default();
    ask_and_count(&settings, "coder", &mut spent).await.unwrap();
    assert_eq!(spent.tokens(), 120);
}

#[test]
fn a_url_gains_its_route_and_bad_settings_are_named() {
    let new = |more: &str| Model::new(&toml::from_str(&format!("name = 'm'\n{more}")).unwrap(), Path::new("/"));
    for (url, whole) in [
        ("http://a.test:1", "http://a.test:1/v1/chat/completions"),
        ("http://a.test/v2/id/openai/v1/", "http://a.test/v2/id/openai/v1/chat/completions"),
        ("http://a.test/v1/chat/completions?v=1", "http://a.test/v1/chat/completions?v=1"),
    ] {
        assert_eq!(new(&format!("url = '{url}'")).unwrap().endpoint.url, whole);
    }
    for (more, words) in [
        ("url = 'a.test:80'", "http://"),
        ("key_env = 'SANDTREE_UNSET'", "SANDTREE_UNSET, which is not set"),
        ("key_file = 'absent'", "/absent"),
        ("key_file = '/dev/zero'", "one word"),
        ("url = 'http://a.test'\nprompt_tokens = 2999", "at least 3000"),
        ("url = 'http://a.test'\nprice = { input = nan, output = 1 }", "`price`"),
    ] {
        let error = format!("{:#}", new(more).err().unwrap());
        assert!(error.contains(words), "{error}");
    }
}
