//! CodeService.

use sandtree_common::{Result, bail, limits};
use sandtree_guest_client::{
    code::{self, Cell, Verb},
    commands::Follow,
};
use sandtree_node::RequestContext;
use sandtree_proto::{v1, v1::run_code_response::Event};

use super::{Call, commands, handler::Replies, wire};

/// How much of a cell's code its command's arguments show, for the history and the audit log.
const SHOWN_BYTES: usize = 200;

/// `given` has the name, language and folder that the verb needs.
async fn ask(context: &RequestContext, sandbox: &str, verb: Verb, given: v1::Context) -> Result<Vec<v1::Context>> {
    let sandbox = context.using(sandbox)?;
    context.audit.target(&given.name);
    if matches!(verb, Verb::Restart | Verb::Delete) && given.name.is_empty() {
        bail!(InvalidArgument, "the request names no context");
    }
    let cwd = sandbox.defaults().resolve(&given.cwd)?;
    let input = code::Request { cwd, ..code::Request::new(verb, given.language, given.name, context.time_scale())? }
        .input("", &[])?;
    let done = sandbox.exec_internal(&[code::PROGRAM, "ask"], input, code::OVERHEAD, code::events::LINE_BYTES).await;
    let done = done.map_err(code::explain)?;
    code::events::contexts(&done.stdout).unwrap_or_else(|| Err(code::failed(done.exit_code, &done.stderr)))
}

fn only(mut found: Vec<v1::Context>) -> Result<Option<v1::Context>> {
    found.pop().map(Some).ok_or_else(|| code::failed(0, "it named no context"))
}

fn named(name: String) -> v1::Context {
    v1::Context { name, ..Default::default() }
}

pub async fn run_code(call: Call, request: v1::RunCodeRequest) -> Result<Replies<v1::RunCodeResponse>> {
    let v1::RunCodeRequest { request_id, sandbox_id, code, language, context: name, timeout, env, stdin, offset } =
        request;
    let (sandbox, time_scale) = (call.context.using(&sandbox_id)?, call.context.time_scale());
    limits::check_text("the code", &code, limits::CELL_BYTES)?;
    limits::check_size("the code, with its input,", code.len() + stdin.len(), limits::CELL_BYTES)?;
    let defaults = sandbox.defaults();
    let timeout = timeout.map_or(Ok(defaults.timeout), |timeout| wire::duration("the time-out", timeout))?;
    let argv = [
        code::PROGRAM,
        "run",
        if name.is_empty() { &language } else { &name },
        &code[..code.floor_char_boundary(SHOWN_BYTES)],
    ];
    let argv = argv.into_iter().filter(|word| !word.is_empty()).map(String::from).collect();
    let mut asked = code::Request::new(Verb::Run, language, name, time_scale)?;
    (asked.cwd, asked.timeout, asked.code_bytes) =
        (defaults.cwd, timeout.map(|timeout| timeout.as_secs_f64()), code.len());
    // The guest counts the time-out, so that it can keep the context. This one is for a guest that doesn't.
    let backstop = timeout.map(|timeout| (timeout + time_scale.scale(code::OVERHEAD)).min(limits::DURATION));
    let spec =
        v1::CommandSpec { argv, env, timeout: wire::from_duration(backstop.unwrap_or_default()), ..Default::default() };
    let input = asked.input(&code, &stdin)?.into();
    let started = commands::start(&call.context, (&request_id, sandbox), Some(spec), input, Follow::No).await;
    let (handle, _) = started.map_err(code::explain)?;
    let started = v1::RunCodeResponse { event: Some(Event::Started(commands::reference(&handle))), offset };
    let rest =
        Replies::unfold((Cell::new(handle.command, offset)?, handle.sandbox), |(mut cell, sandbox)| async move {
            Ok(cell.next().await?.map(|response| (response, (cell, sandbox))))
        });
    Ok(rest.starting_with(started))
}

pub async fn create_context(call: Call, request: v1::CreateContextRequest) -> Result<v1::CreateContextResponse> {
    let given = v1::Context { language: request.language, cwd: request.cwd, ..named(request.name) };
    Ok(v1::CreateContextResponse {
        context: only(ask(&call.context, &request.sandbox_id, Verb::Create, given).await?)?,
    })
}

pub async fn list_contexts(call: Call, request: v1::ListContextsRequest) -> Result<v1::ListContextsResponse> {
    Ok(v1::ListContextsResponse {
        contexts: ask(&call.context, &request.sandbox_id, Verb::List, Default::default()).await?,
    })
}

pub async fn restart_context(call: Call, request: v1::RestartContextRequest) -> Result<v1::RestartContextResponse> {
    let found = ask(&call.context, &request.sandbox_id, Verb::Restart, named(request.name)).await?;
    Ok(v1::RestartContextResponse { context: only(found)? })
}

pub async fn delete_context(call: Call, request: v1::DeleteContextRequest) -> Result<v1::DeleteContextResponse> {
    ask(&call.context, &request.sandbox_id, Verb::Delete, named(request.name)).await?;
    Ok(v1::DeleteContextResponse {})
}
