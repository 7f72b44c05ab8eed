//! The lines that the interpreter prints. They are hostile input, and old snapshots hold old interpreters: so any key
//! may be missing, and an unknown one is passed over.

use std::{collections::BTreeMap, time::Duration};

use base64::prelude::*;
use sandtree_common::{Error, Reason, Result};
use sandtree_proto::v1::{self, CellStatus, run_code_response::Event, table_value::Kind};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// The interpreter keeps below it, and so every response fits a gRPC client's default limit.
pub const LINE_BYTES: usize = 3 << 20;
const TABLE_ROWS: usize = 1000;
const TABLE_COLUMNS: usize = 200;
const CONTEXTS: usize = 64;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Stdout(String),
    Stderr(String),
    Result(DisplayData),
    End(End),
    Contexts(Vec<Context>),
    Refused(Refusal),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DisplayData {
    main: bool,
    text: String,
    table: Option<Table>,
    formats: BTreeMap<String, String>,
    binary: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Table {
    columns: Vec<String>,
    /// Unparsed, since a nest of objects takes a hundred times its text.
    rows: Vec<Vec<Box<RawValue>>>,
    total_rows: u64,
    total_columns: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct End {
    status: String,
    error: Option<Failure>,
    exit_code: i32,
    language: String,
    context: String,
    execution_count: u32,
    context_lost: bool,
    context_restarted: bool,
    truncated: bool,
    /// An older interpreter does not say what it cut.
    stdout_truncated: Option<bool>,
    seconds: f64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    name: String,
    message: String,
    line: u32,
    traceback: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    name: String,
    language: String,
    cwd: String,
    busy: bool,
    execution_count: u32,
    pid: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Refusal {
    reason: String,
    message: String,
}

/// `None` for a line that is no cell's event.
pub fn event(line: &[u8]) -> Result<Option<Event>> {
    Ok(match serde_json::from_slice(line) {
        Ok(Line::Stdout(text)) => Some(Event::Stdout(text)),
        Ok(Line::Stderr(text)) => Some(Event::Stderr(text)),
        Ok(Line::Result(shown)) => Some(Event::Result(shown.into())),
        Ok(Line::End(end)) => Some(Event::Ended(end.into())),
        Ok(Line::Refused(refusal)) => return Err(refusal.into()),
        Ok(Line::Contexts(_)) | Err(_) => None,
    })
}

/// The answer to any request but a cell.
pub fn contexts(line: &[u8]) -> Option<Result<Vec<v1::Context>>> {
    let convert = |Context { name, language, cwd, busy, execution_count, pid }| v1::Context {
        name,
        language,
        cwd,
        busy,
        execution_count,
        pid,
    };
    match serde_json::from_slice(line).ok()? {
        Line::Contexts(contexts) => Some(Ok(contexts.into_iter().take(CONTEXTS).map(convert).collect())),
        Line::Refused(refusal) => Some(Err(refusal.into())),
        _ => None,
    }
}

impl From<Refusal> for Error {
    /// A guest may not pass for the daemon by saying, for one, that an epoch has ended.
    fn from(Refusal { reason, message }: Refusal) -> Self {
        let reason = match reason.as_str() {
            "INVALID_ARGUMENT" => Reason::InvalidArgument,
            "LANGUAGE_MISSING" => Reason::LanguageMissing,
            "CONTEXT_NOT_FOUND" => Reason::ContextNotFound,
            "NAME_TAKEN" => Reason::NameTaken,
            "LIMIT_REACHED" => Reason::LimitReached,
            "BAD_WORKING_FOLDER" => Reason::BadWorkingFolder,
            _ => Reason::InterpreterFailed,
        };
        Self::new(reason, message)
    }
}

impl From<DisplayData> for v1::CodeResult {
    fn from(DisplayData { main, text, table, formats, binary }: DisplayData) -> Self {
        let decode = |(kind, text): (String, String)| {
            let packed: Vec<_> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
            Some((kind, BASE64_STANDARD.decode(packed).ok()?.into()))
        };
        let formats = formats.into_iter().map(|(kind, text)| (kind, text.into()));
        let formats = formats.chain(binary.into_iter().filter_map(decode)).collect();
        Self { main, text, table: table.map(Into::into), formats }
    }
}

impl From<Table> for v1::Table {
    fn from(Table { mut columns, rows, total_rows, total_columns }: Table) -> Self {
        let (total_rows, total_columns) = (total_rows.max(rows.len() as u64), total_columns.max(columns.len() as u64));
        columns.truncate(TABLE_COLUMNS);
        let row = |values: Vec<Box<RawValue>>| v1::TableRow {
            values: values.iter().take(columns.len()).map(|value| v1::TableValue { kind: kind(value.get()) }).collect(),
        };
        // Padding a short row would let a few bytes stand for megabytes.
        let whole = rows.into_iter().filter(|values| values.len() >= columns.len());
        Self { rows: whole.take(TABLE_ROWS).map(row).collect(), columns, total_rows, total_columns }
    }
}

fn kind(json: &str) -> Option<Kind> {
    if json.starts_with(['[', '{']) {
        return Some(Kind::Text(json.into()));
    }
    Some(match serde_json::from_str(json).ok()? {
        Value::Null => return None,
        Value::Bool(boolean) => Kind::Boolean(boolean),
        Value::String(text) => Kind::Text(text),
        Value::Number(number) if number.is_f64() => Kind::Number(number.as_f64()?),
        other => other.as_i64().map_or_else(|| Kind::Text(other.to_string()), Kind::Integer),
    })
}

impl From<End> for v1::CellEnd {
    fn from(end: End) -> Self {
        let status = CellStatus::from_str_name(&format!("CELL_STATUS_{}", end.status));
        let status = status.filter(|&status| status != CellStatus::Unspecified).unwrap_or(CellStatus::Failed);
        let Failure { name, message, line, traceback } = end.error.unwrap_or_default();
        Self {
            status: status.into(),
            error: (status != CellStatus::Ok).then_some(v1::CodeError { name, message, line, traceback }),
            exit_code: end.exit_code,
            language: end.language,
            context: end.context,
            execution_count: end.execution_count,
            context_lost: end.context_lost,
            context_restarted: end.context_restarted,
            truncated: end.truncated,
            stdout_truncated: end.stdout_truncated.unwrap_or(end.truncated),
            duration: Duration::try_from_secs_f64(end.seconds).ok().and_then(|duration| duration.try_into().ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn result(shown: Value) -> v1::CodeResult {
        match event(json!({ "result": shown }).to_string().as_bytes()) {
            Ok(Some(Event::Result(result))) => result,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_tables_values_keep_their_kinds_and_every_digit() {
        let row = json!([null, true, "a", i64::MIN, 0.1, 2.0, u64::MAX, [1], null]);
        let table = result(json!({"table": {"columns": vec!["c"; 9], "rows": [row]}})).table.unwrap();
        let kinds: Vec<_> = table.rows[0].values.iter().map(|value| value.kind.clone()).collect();
        let text = |text: &str| Some(Kind::Text(text.into()));
        let numbers = [Kind::Integer(i64::MIN), Kind::Number(0.1), Kind::Number(2.0)].map(Some);
        let others = [text("18446744073709551615"), text("[1]"), None];
        assert_eq!(kinds, [[None, Some(Kind::Boolean(true)), text("a")], numbers, others].concat());
    }

    #[test]
    fn a_table_is_cut_to_its_limits_and_says_so() {
        let rows = [vec![Vec::new()], vec![vec![1; 201]; 1001]].concat();
        let table = result(json!({"table": {"columns": vec!["c"; 201], "rows": rows}})).table.unwrap();
        assert_eq!((table.rows.len(), table.columns.len(), table.rows[0].values.len()), (1000, 200, 200));
        assert_eq!((table.total_rows, table.total_columns), (1002, 201));
    }

    #[test]
    fn binary_formats_are_decoded_and_a_broken_one_is_left_out() {
        let shown =
            json!({"formats": {"text/html": "<b>"}, "binary": {"image/png": "AQ\nID\n", "image/gif": "!"}, "new": 1});
        assert_eq!(
            result(shown).formats,
            [("image/png".into(), vec![1, 2, 3].into()), ("text/html".into(), "<b>".into())].into()
        );
    }

    #[test]
    fn output_counts_as_cut_if_an_older_interpreter_cut_anything() {
        let is_cut = |end: Value| match event(json!({ "end": end }).to_string().as_bytes()) {
            Ok(Some(Event::Ended(end))) => end.stdout_truncated,
            other => panic!("{other:?}"),
        };
        assert!(is_cut(json!({"truncated": true})));
        assert!(!is_cut(json!({"truncated": true, "stdout_truncated": false})));
    }

    #[test]
    fn a_guest_can_neither_speak_for_the_daemon_nor_panic_it() {
        let refused = event(br#"{"refused": {"reason": "EPOCH_ENDED"}}"#).unwrap_err();
        assert_eq!(refused.reason, Reason::InterpreterFailed);
        let Ok(Some(Event::Ended(end))) = event(br#"{"end": {"status": "?", "seconds": -1e300}}"#) else { panic!() };
        assert_eq!((end.status(), end.duration, end.error.is_some()), (CellStatus::Failed, None, true));
        for line in ["", "{", "{\"later\": 1}", &"[".repeat(100_000)] {
            assert_eq!(event(line.as_bytes()), Ok(None));
        }
    }
}
