//! Makes a request for any method of the protocol, by the names of its fields.

use std::collections::HashMap;

use bytes::Bytes;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, MethodDescriptor, Value, prost::Message,
};

/// Text that names nothing of a tenant's, and may stay empty.
const NAMELESS: &[&str] = &[
    "BuildSpec.image",
    "BuildSpec.local_image",
    "BuildSpec.target",
    "CommandSpec.service",
    "CreateSnapshotRequest.name",
    "ImportSnapshotHeader.name",
    "NetworkPolicy.allow",
    "NetworkPolicy.secrets",
    "Quota.network",
    "SourceReply.error",
    "Start.ready_argv",
    "code",
    "connection_id",
    "context",
    "cursor",
    "cwd",
    "description",
    "expected_sha256",
    "git_commit",
    "keep_name",
    "language",
    "owner",
    "page_token",
    "request_id",
    "subject",
    "user",
    "warm_script",
];

/// The builder reaches what these name only by other calls, with a token of the caller's tenant.
const LEFT_OUT: &[&str] = &["sandtree.v1.BuildSpec.compose", "sandtree.v1.BuildSpec.steps"];

/// Values by `Method.field`, `Message.field`, `field.inner_field` or just `field`, the first that there is.
#[derive(Debug, Clone, Default)]
pub struct Fields(HashMap<&'static str, Value>);

impl Fields {
    pub fn with(mut self, key: &'static str, value: Value) -> Self {
        self.0.insert(key, value);
        self
    }

    /// Gives one text to several keys, which spaces separate.
    pub fn text(self, keys: &'static str, text: &str) -> Self {
        keys.split(' ').fold(self, |fields, key| fields.with(key, Value::String(text.into())))
    }

    /// An upload's content.
    pub fn data(self, data: Vec<u8>) -> Self {
        self.with("total_bytes", Value::U64(data.len() as u64)).with("data", Value::Bytes(data.into()))
    }

    /// One message, or for an upload one for each kind of its parts.
    pub fn messages(&self, method: &MethodDescriptor) -> Vec<Bytes> {
        let input = method.input();
        let fill = |fields: Vec<FieldDescriptor>| self.fill(method.name(), "", &input, fields).encode_to_vec().into();
        match method.is_client_streaming() {
            true => input.fields().map(|part| fill(vec![part])).collect(),
            false => vec![fill(input.fields().collect())],
        }
    }

    fn fill(
        &self,
        method: &str,
        outer: &str,
        kind: &MessageDescriptor,
        fields: Vec<FieldDescriptor>,
    ) -> DynamicMessage {
        let mut message = DynamicMessage::new(kind.clone());
        for field in fields.into_iter().filter(|field| !field.is_map() && !LEFT_OUT.contains(&field.full_name())) {
            let name = field.name();
            let keys =
                [format!("{method}.{name}"), format!("{}.{name}", kind.name()), format!("{outer}.{name}"), name.into()];
            let is_nameless = |key: &String| NAMELESS.contains(&key.as_str());
            let key = keys.iter().find(|key| self.0.contains_key(key.as_str()) || is_nameless(key));
            let value = match (field.kind(), key.and_then(|key| self.0.get(key.as_str()))) {
                (Kind::Message(inner), _) if inner.package_name() == "sandtree.v1" && !field.is_list() => {
                    Value::Message(self.fill(method, name, &inner, inner.fields().collect()))
                }
                (Kind::Message(_), _) => continue,
                (_, Some(value)) if value.as_str() == Some("") => continue,
                (_, Some(value)) if field.is_list() => Value::List(vec![value.clone()]),
                (_, Some(value)) => value.clone(),
                (Kind::String, None) if key.is_none() => {
                    panic!("{} is new: give it one of the victim's ids, or list it as nameless", field.full_name())
                }
                _ => continue,
            };
            message.set_field(&field, value);
        }
        message
    }
}
