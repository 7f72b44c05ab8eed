//! Takes a client's calls, checks their arguments' names, and hands them to the tools.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    handler::server::{
        router::tool::ToolRouter,
        tool::{IntoCallToolResult, ToolCallContext},
    },
    model::{CallToolRequestParams, CallToolResponse, ContentBlock, Implementation, ServerCapabilities, ServerConfig},
    service::RequestContext,
    tool_handler,
};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{
    Delivery, Workspace,
    tools::{Refusal, Tools},
};

const INSTRUCTIONS: &str = "You have a Linux virtual machine, which may hold work from earlier conversations. Take a \
    checkpoint before a risky step, and roll back instead of repairing a mistake: files, variables and running \
    processes all return. Fork to try several ways at once.";

static ROUTER: LazyLock<ToolRouter<Tools>> = LazyLock::new(|| {
    let mut router = Tools::tool_router();
    for route in router.map.values_mut() {
        Arc::make_mut(&mut route.attr.input_schema).insert("additionalProperties".into(), false.into());
    }
    router
});

type Open = dyn Fn(&str) -> io::Result<Workspace> + Send + Sync;

pub struct Server {
    open: Box<Open>,
    delivery: Delivery,
    tools: OnceCell<Tools>,
}

impl Server {
    /// `open` is called at the first tool call, with the client program's name.
    pub fn new(delivery: Delivery, open: impl Fn(&str) -> io::Result<Workspace> + Send + Sync + 'static) -> Self {
        Self { open: Box::new(open), delivery, tools: OnceCell::new() }
    }

    async fn tools_for(&self, request: &CallToolRequestParams, program: &str) -> Result<&Tools, Refusal> {
        check_argument_names(request)?;
        let open =
            || async { (self.open)(program).map(|workspace| Tools { workspace, delivery: self.delivery.clone() }) };
        self.tools.get_or_try_init(open).await.map_err(|error| Refusal(error.to_string()))
    }
}

/// An ignored argument could send a call to the wrong sandbox. Serde can't refuse one beside a flattened field.
fn check_argument_names(request: &CallToolRequestParams) -> Result<(), Refusal> {
    let Some(tool) = ROUTER.get(&request.name) else { return Ok(()) };
    let known = tool.input_schema.get("properties").and_then(Value::as_object);
    let known: Vec<_> = known.into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    match request.arguments.iter().flatten().find(|(name, _)| !known.contains(&name.as_str())) {
        Some((name, _)) => {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            Err(Refusal(format!("nothing was done: {} has no argument {name:?}; it takes {known}", tool.name)))
        }
        None => Ok(()),
    }
}

#[tool_handler(router = ROUTER)]
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let config = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        config
            .with_server_info(Implementation::new("sandtree", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let program = context.client_info().map(|program| program.name).unwrap_or_default();
        let tools = match self.tools_for(&request, &program).await {
            Ok(tools) => tools,
            Err(refusal) => return refusal.into_call_tool_result(),
        };
        let mut response = ROUTER.call(ToolCallContext::new(tools, request, context)).await?;
        if let CallToolResponse::Complete(result) = &mut response
            && result.is_error == Some(true)
            && let Ok(reports) = tools.workspace.recover().await
        {
            result.content.extend(reports.into_iter().map(ContentBlock::text));
        }
        Ok(response)
    }
}
