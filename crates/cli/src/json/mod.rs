//! What `--json` prints for a message of the public protocol, from its descriptor. Keys are only ever added.
//!
//! Keys are the fields' names, and all are present. An enum is a word, a time is as in RFC 3339, a duration is a number
//! named `*_seconds`, bytes are base64, and what is unset is null. `exceptions` has the messages that differ.

mod exceptions;
#[cfg(test)]
mod tests;

use std::{fmt::Debug, sync::LazyLock};

use base64::prelude::*;
pub use exceptions::{command_state, network_mode, process_change_kind};
use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MapKey, ReflectMessage};
use sandtree_client::proto;
use serde_json::{Map, Value, json};

const DURATION: &str = "google.protobuf.Duration";
const TIMESTAMP: &str = "google.protobuf.Timestamp";

static PROTOCOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(proto::DESCRIPTOR).expect("the build made this descriptor"));

pub fn message<M: Name>(message: &M) -> Value {
    let descriptor = PROTOCOL.get_message_by_name(&M::full_name()).expect("only public messages are printed");
    convert_message(&DynamicMessage::decode(descriptor, &*message.encode_to_vec()).expect("it was just encoded"))
}

/// An enum's value as JSON has it: `rolled_back` for `RolledBack`.
pub fn word(value: impl Debug) -> String {
    let mut word = String::new();
    for letter in format!("{value:?}").chars() {
        if letter.is_ascii_uppercase() && !word.is_empty() {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}

fn typed<M: Message + Default>(message: &DynamicMessage) -> M {
    message.transcode_to().unwrap_or_default()
}

fn convert_message(message: &DynamicMessage) -> Value {
    match message.descriptor().full_name() {
        TIMESTAMP => typed::<prost_types::Timestamp>(message).to_string().into(),
        DURATION => {
            let prost_types::Duration { seconds, nanos } = typed(message);
            (seconds as f64 + f64::from(nanos) / 1e9).into()
        }
        _ => {
            let entry = |field| (key(&field), convert_field(message, &field));
            exceptions::apply(message, message.descriptor().fields().map(entry).collect::<Map<_, _>>().into())
        }
    }
}

fn key(field: &FieldDescriptor) -> String {
    match field.name() {
        "cpu_time" => "cpu_seconds".into(),
        name if field.kind().as_message().is_some_and(|kind| kind.full_name() == DURATION) => format!("{name}_seconds"),
        name => name.into(),
    }
}

fn convert_field(message: &DynamicMessage, field: &FieldDescriptor) -> Value {
    let kind = field.kind();
    let can_be_null = match kind.as_message() {
        Some(inner) => field.supports_presence() && !exceptions::NEVER_NULL.contains(&inner.name()),
        None => field.field_descriptor_proto().proto3_optional(),
    };
    if can_be_null && !message.has_field(field) { Value::Null } else { convert_value(&message.get_field(field), &kind) }
}

fn convert_value(value: &prost_reflect::Value, kind: &Kind) -> Value {
    use prost_reflect::Value::*;
    match value {
        Bool(value) => json!(value),
        I32(value) => json!(value),
        I64(value) => json!(value),
        U32(value) => json!(value),
        U64(value) => json!(value),
        F32(value) => json!(value),
        F64(value) => json!(value),
        String(value) => json!(value),
        Bytes(value) => json!(BASE64_STANDARD.encode(value)),
        EnumNumber(number) => json!(kind.as_enum().map(|kind| {
            // The first value of each enum is PREFIX_UNSPECIFIED, which also stands for those of a later release.
            let first = kind.default_value();
            let value = kind.get_value(*number).unwrap_or_else(|| first.clone());
            let prefix = first.name().trim_end_matches("UNSPECIFIED");
            value.name().strip_prefix(prefix).unwrap_or(value.name()).to_lowercase()
        })),
        Message(message) => convert_message(message),
        List(items) => items.iter().map(|item| convert_value(item, kind)).collect(),
        Map(entries) => {
            let kind = kind.as_message().map_or(kind.clone(), |entry| entry.map_entry_value_field().kind());
            entries.iter().map(|(key, value)| (map_key(key), convert_value(value, &kind))).collect()
        }
    }
}

fn map_key(key: &MapKey) -> String {
    key.as_str().map_or_else(|| convert_value(&key.clone().into(), &Kind::String).to_string(), Into::into)
}
