use std::{collections::VecDeque, convert::Infallible};

use axum::{Router, http::HeaderMap, response::Response};
use serde_json::json;
use tokio::net::TcpListener;

use super::*;
use crate::tree::Step;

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
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Requests::default());
    let (url, seen) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    let answers = Arc::new(Mutex::new(VecDeque::from(answers)));
    let router = Router::new().fallback(move |headers: HeaderMap, body: String| {
        seen.lock().push((Instant::now(), headers, serde_json::from_str(&body).unwrap()));
        std::future::ready(Ok::<_, Infallible>(answers.lock().pop_front().unwrap()))
    });
    tokio::spawn(sandtree_service::server::serve(listener, None, router));
    (ModelSettings { name: name.into(), url: Some(url), ..ModelSettings::default() }, requests)
}

async fn ask(settings: &[ModelSettings], role: &str) -> Result<Reply> {
    let call = Call { id: "a".into(), name: "shell".into(), arguments: "{broken".into() };
    let steps =
        (1..100).map(|number| (number, Step { call: Some(call.clone()), output: "1".repeat(1000), ..Step::default() }));
    let (system, task, advice) = ("Be brief.".into(), "Count.".into(), String::new());
    let conversation = Conversation { system, tools: Vec::new(), task, steps: steps.collect(), advice, picture: None };
    Models::new(settings, Path::new("/"), &["coder", "tester"])?.ask(role, &conversation, None, &drop).await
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
        (reply.is_cut, reply.spent.input_tokens, reply.spent.tokens(), reply.spent.cost_usd),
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

#[test]
fn a_url_gains_its_route_and_bad_settings_are_named() {
    let new = |more: &str| Model::new(&toml::from_str(&format!("name = 'm'\n{more}")).unwrap(), Path::new("/"));
    for (url, whole) in [
        ("http://a.test:1", "http://a.test:1/v1/chat/completions"),
        ("http://a.test/v2/id/openai/v1/", "http://a.test/v2/id/openai/v1/chat/completions"),
        ("http://a.test/v1/chat/completions?v=1", "http://a.test/v1/chat/completions?v=1"),
    ] {
        assert_eq!(new(&format!("url = '{url}'")).unwrap().server.url, whole);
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
