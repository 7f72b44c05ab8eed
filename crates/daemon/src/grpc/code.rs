//! CodeService.

use futures::StreamExt;
use sandtree_proto::v1::{self, code_service_server::CodeService, run_code_response::Event};
use tonic::{Request, Response};

use super::{Api, Call, Replies, Reply, commands, replies, wire};
use crate::{
    code::{self, Cell, Verb},
    commands::Follow,
    error::{Error, Result},
    limits,
};

/// How much of a cell's code its command's arguments show, for the history and the audit log.
const SHOWN_BYTES: usize = 200;

impl Call {
    /// `context` has the name, language and folder that the verb needs.
    async fn ask_interpreter(&self, sandbox_id: &str, verb: Verb, context: v1::Context) -> Result<Vec<v1::Context>> {
        let sandbox = self.using(sandbox_id)?;
        self.note.target(&context.name);
        if matches!(verb, Verb::Restart | Verb::Delete) && context.name.is_empty() {
            return Err(Error::invalid("the request names no context"));
        }
        let cwd = sandbox.view().meta.profile.defaults.resolve(&context.cwd)?;
        let request =
            code::Request { cwd, ..code::Request::new(verb, context.language, context.name, self.engine.pace)? };
        let done = sandbox
            .errand(&[code::PROGRAM, "ask"], request.input("", &[])?, code::OVERHEAD, code::events::LINE_BYTES)
            .await;
        let done = done.map_err(code::explain)?;
        code::events::contexts(&done.stdout).unwrap_or_else(|| Err(code::failed(done.exit_code, &done.stderr)))
    }

    async fn ask_for_context(&self, sandbox_id: &str, verb: Verb, context: v1::Context) -> Result<Option<v1::Context>> {
        let found = self.ask_interpreter(sandbox_id, verb, context).await?.pop();
        found.map(Some).ok_or_else(|| code::failed(0, "it named no context"))
    }
}

fn named(name: String) -> v1::Context {
    v1::Context { name, ..Default::default() }
}

#[tonic::async_trait]
impl CodeService for Api {
    type RunCodeStream = Replies<v1::RunCodeResponse>;

    async fn run_code(&self, request: Request<v1::RunCodeRequest>) -> Reply<Self::RunCodeStream> {
        let (api, request) = self.call(request)?;
        let v1::RunCodeRequest { request_id, sandbox_id, code, language, context, timeout, env, stdin, offset } =
            request;
        let sandbox = api.using(&sandbox_id)?;
        limits::check_text("the code", &code, limits::CELL_BYTES)?;
        limits::check_size("the code, with its input,", code.len() + stdin.len(), limits::CELL_BYTES)?;
        let defaults = sandbox.view().meta.profile.defaults.clone();
        let timeout = timeout.map_or(Ok(defaults.timeout), |timeout| wire::duration("the time-out", timeout))?;
        let which = if context.is_empty() { &language } else { &context };
        let argv = [code::PROGRAM, "run", which, &code[..code.floor_char_boundary(SHOWN_BYTES)]];
        let argv = argv.into_iter().filter(|word| !word.is_empty()).map(String::from).collect();
        let asked = code::Request {
            cwd: defaults.cwd,
            timeout: timeout.map(|timeout| timeout.as_secs_f64()),
            code_bytes: code.len(),
            ..code::Request::new(Verb::Run, language, context, self.engine.pace)?
        };
        // The guest counts the time-out, so that it can keep the context. This one is for a guest that doesn't.
        let backstop = timeout.map(|timeout| (timeout + self.engine.pace.scale(code::OVERHEAD)).min(limits::DURATION));
        let spec = v1::CommandSpec {
            argv,
            env,
            timeout: wire::from_duration(backstop.unwrap_or_default()),
            ..Default::default()
        };
        let started =
            api.start(&sandbox, &request_id, Some(spec), asked.input(&code, &stdin)?.into(), Follow::No).await;
        let command = started.map_err(code::explain)?.command.clone();

        let started =
            v1::RunCodeResponse { event: Some(Event::Started(commands::reference(&sandbox.id, &command))), offset };
        let rest = replies((sandbox, Cell::new(command, offset)?), |(sandbox, mut cell)| async move {
            Ok(cell.next().await?.map(|response| (response, (sandbox, cell))))
        });
        Ok(Response::new(futures::stream::iter([Ok(started)]).chain(rest).boxed()))
    }

    async fn create_context(&self, request: Request<v1::CreateContextRequest>) -> Reply<v1::CreateContextResponse> {
        let (api, v1::CreateContextRequest { sandbox_id, name, language, cwd }) = self.call(request)?;
        let context =
            api.ask_for_context(&sandbox_id, Verb::Create, v1::Context { language, cwd, ..named(name) }).await?;
        Ok(Response::new(v1::CreateContextResponse { context }))
    }

    async fn list_contexts(&self, request: Request<v1::ListContextsRequest>) -> Reply<v1::ListContextsResponse> {
        let (api, request) = self.call(request)?;
        let contexts = api.ask_interpreter(&request.sandbox_id, Verb::List, Default::default()).await?;
        Ok(Response::new(v1::ListContextsResponse { contexts }))
    }

    async fn restart_context(&self, request: Request<v1::RestartContextRequest>) -> Reply<v1::RestartContextResponse> {
        let (api, request) = self.call(request)?;
        let context = api.ask_for_context(&request.sandbox_id, Verb::Restart, named(request.name)).await?;
        Ok(Response::new(v1::RestartContextResponse { context }))
    }

    async fn delete_context(&self, request: Request<v1::DeleteContextRequest>) -> Reply<v1::DeleteContextResponse> {
        let (api, request) = self.call(request)?;
        api.ask_interpreter(&request.sandbox_id, Verb::Delete, named(request.name)).await?;
        Ok(Response::new(v1::DeleteContextResponse {}))
    }
}
