//! Jobs, with their whole history, in SQLite.

use std::{
    path::Path,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::watch, task::spawn_blocking};

use crate::{
    events::Event,
    model::{Picture, Spent},
    outcome::Outcome,
    search::{Attempt, Step},
    spec::Spec,
    workspace::Workspace,
};

/// The changes that lead from each format to the next. One that has been released must stay as it is.
const MIGRATIONS: [&str; 3] = [JOBS, SPENDING, SCRUBBED];
const JOBS: &str = "
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, created INTEGER NOT NULL,
        ended INTEGER, cancelled INTEGER NOT NULL DEFAULT 0, token TEXT, spec TEXT NOT NULL, spent TEXT, ground TEXT, outcome TEXT
    );
    CREATE INDEX jobs_of_tenant ON jobs (tenant, number);
    CREATE TABLE attempts (job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE, number INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (job, number));
    CREATE TABLE events (job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE, number INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (job, number));
    CREATE TABLE steps (
        id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE, number INTEGER NOT NULL,
        body TEXT NOT NULL, whole TEXT NOT NULL, picture TEXT, UNIQUE (job, number)
    );
    CREATE VIRTUAL TABLE history USING fts5(whole, content = steps, content_rowid = id);
    CREATE TRIGGER step_added AFTER INSERT ON steps BEGIN INSERT INTO history (rowid, whole) VALUES (new.id, new.whole); END;
    CREATE TRIGGER step_removed AFTER DELETE ON steps BEGIN
        INSERT INTO history (history, rowid, whole) VALUES ('delete', old.id, old.whole);
    END;";
/// Apart from the jobs, so that removing one gives nothing back.
const SPENDING: &str = "CREATE TABLE spending (day INTEGER NOT NULL, tenant TEXT NOT NULL, tokens INTEGER NOT NULL, PRIMARY KEY (day, tenant))";
/// From this format on, free space in the file holds no old text.
const SCRUBBED: &str = "";
const MAX_RECALLED: usize = 8;

#[derive(Clone)]
pub struct Store {
    connection: Arc<Mutex<Connection>>,
    /// Changes with each write.
    pub changes: watch::Sender<()>,
}

/// The job's own token, which was made with its caller's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub secret: String,
}

pub struct Record {
    pub number: i64,
    pub id: String,
    /// Its [key](sandtree_service::tenants::key), or empty for a job of the command line.
    pub tenant: String,
    pub created: i64,
    pub ended: Option<i64>,
    pub cancelled: bool,
    pub token: Option<Token>,
    pub spec: Spec,
    pub spent: Spent,
    /// Unset until the project has been set up.
    pub workspace: Option<Workspace>,
    /// It is stored before the job's sandboxes are removed, and `ended` after.
    pub outcome: Option<Outcome>,
}

/// The columns of a job that change as it runs.
pub enum Field<'a> {
    Spent(Spent),
    Workspace(&'a Workspace),
    Outcome(&'a Outcome),
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed())
}

fn json_column<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(serde_json::from_str(row.get::<_, Option<String>>(column)?.as_deref().unwrap_or("null"))?)
}

fn record(row: &Row) -> Result<Record> {
    Ok(Record {
        number: row.get("number")?,
        id: row.get("id")?,
        tenant: row.get("tenant")?,
        created: row.get("created")?,
        ended: row.get("ended")?,
        cancelled: row.get("cancelled")?,
        token: json_column(row, "token")?,
        spec: json_column(row, "spec")?,
        spent: json_column::<Option<_>>(row, "spent")?.unwrap_or_default(),
        workspace: json_column(row, "ground")?,
        outcome: json_column(row, "outcome")?,
    })
}

fn query_bodies<T: DeserializeOwned>(db: &Connection, query: &str, values: impl rusqlite::Params) -> Result<Vec<T>> {
    db.prepare(query)?.query_and_then(values, |row| json_column(row, "body"))?.collect()
}

fn insert_event(db: &Connection, job: i64, event: &Event) -> Result<()> {
    let query = "INSERT INTO events SELECT ?1, coalesce(max(number), 0) + 1, ?2 FROM events WHERE job = ?1";
    Ok(db.execute(query, params![job, serde_json::to_string(event)?]).map(drop)?)
}

impl Store {
    /// It opens no other file afterwards, so the process may then give up its right to the path.
    pub fn open(file: &Path) -> Result<Self> {
        let mut db = Connection::open(file)?;
        let set_up = db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON");
        let is_busy = set_up.as_ref().is_err_and(|error| error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy));
        ensure!(!is_busy, "another process is running these jobs");
        set_up?;
        if matches!(db.pragma_query_value(None, "user_version", |row| row.get(0))?, 1 | 2) {
            // It needs room for a copy. On a disk with none, the jobs must open all the same.
            let _ = db.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
        }
        db.pragma_update(None, "temp_store", "MEMORY")?;
        let change = db.transaction_with_behavior(rusqlite::TransactionBehavior::Exclusive)?;
        let version: u32 = change.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version as usize <= MIGRATIONS.len(), "a later Sandtree wrote these jobs, in format {version}");
        for (format, statements) in (1..).zip(MIGRATIONS).skip(version as usize) {
            change.execute_batch(statements)?;
            change.pragma_update(None, "user_version", format)?;
        }
        change.commit()?;
        Ok(Self { connection: Arc::new(Mutex::new(db)), changes: watch::Sender::new(()) })
    }

    /// It commits even if the caller stops waiting.
    async fn transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { connection, changes } = self.clone();
        let transact = move || {
            let mut db = connection.lock();
            let (before, change) = (db.total_changes(), db.transaction()?);
            let result = work(&change)?;
            change.commit()?;
            if db.total_changes() != before {
                changes.send_replace(());
            }
            anyhow::Ok(result)
        };
        spawn_blocking(transact).await?.context("can't use the jobs' database")
    }

    async fn records(&self, condition: &'static str, values: Vec<rusqlite::types::Value>) -> Result<Vec<Record>> {
        let query = format!("SELECT * FROM jobs WHERE {condition}");
        self.transaction(move |db| {
            db.prepare(&query)?.query_and_then(rusqlite::params_from_iter(values), record)?.collect()
        })
        .await
    }

    /// False if the tenant has `max` jobs that have not ended.
    pub async fn add(&self, id: &str, tenant: &str, token: Option<&Token>, spec: &Spec, max: usize) -> Result<bool> {
        let (token, max) = (token.map(serde_json::to_string).transpose()?, i64::try_from(max)?);
        let values = (id.to_owned(), tenant.to_owned(), now(), token, serde_json::to_string(spec)?, max);
        let query = "INSERT INTO jobs (id, tenant, created, token, spec) SELECT ?1, ?2, ?3, ?4, ?5
            WHERE (SELECT count(*) FROM jobs WHERE tenant = ?2 AND ended IS NULL) < ?6";
        self.transaction(move |db| Ok(db.execute(query, values)? == 1)).await
    }

    pub async fn job(&self, id: &str) -> Result<Option<Record>> {
        Ok(self.records("id = ?", vec![id.to_owned().into()]).await?.pop())
    }

    /// The oldest first.
    pub async fn open_jobs(&self) -> Result<Vec<Record>> {
        self.records("ended IS NULL ORDER BY number", Vec::new()).await
    }

    /// The newest first.
    pub async fn list(&self, tenant: &str, before: i64, count: usize) -> Result<Vec<Record>> {
        let values = vec![tenant.to_owned().into(), before.into(), i64::try_from(count)?.into()];
        self.records("tenant = ? AND number < ? ORDER BY number DESC LIMIT ?", values).await
    }

    pub async fn ended_before(&self, time: i64) -> Result<Vec<Record>> {
        self.records("ended < ? LIMIT 1000", vec![time.into()]).await
    }

    async fn execute(&self, query: &'static str, values: impl rusqlite::Params + Send + 'static) -> Result<()> {
        self.transaction(move |db| Ok(db.execute(query, values).map(drop)?)).await
    }

    pub async fn set(&self, job: i64, field: Field<'_>) -> Result<()> {
        let (query, value) = match field {
            Field::Spent(it) => ("UPDATE jobs SET spent = ? WHERE number = ?", serde_json::to_string(&it)),
            Field::Workspace(it) => ("UPDATE jobs SET ground = ? WHERE number = ?", serde_json::to_string(it)),
            Field::Outcome(it) => ("UPDATE jobs SET outcome = ? WHERE number = ?", serde_json::to_string(it)),
        };
        self.execute(query, (value?, job)).await
    }

    pub async fn cancel(&self, job: i64) -> Result<()> {
        self.execute("UPDATE jobs SET cancelled = 1 WHERE number = ?", [job]).await
    }

    /// Undoes a job's end and its cancelling. Returns how many events it has had.
    pub async fn reopen(&self, job: i64) -> Result<i64> {
        self.transaction(move |db| {
            db.execute("UPDATE jobs SET ended = NULL, cancelled = 0, outcome = NULL WHERE number = ?", [job])?;
            Ok(db.query_row("SELECT count(*) FROM events WHERE job = ?", [job], |row| row.get(0))?)
        })
        .await
    }

    /// Adds to a tenant's tokens of a day, unless it has spent `max` already. Returns whether it did.
    pub async fn spend(&self, tenant: &str, day: i64, tokens: i64, max: i64) -> Result<bool> {
        let tenant = tenant.to_owned();
        self.transaction(move |db| {
            db.execute("DELETE FROM spending WHERE day < ? - 1", [day])?;
            db.execute("INSERT OR IGNORE INTO spending VALUES (?, ?, 0)", params![day, tenant])?;
            let query = "UPDATE spending SET tokens = tokens + ? WHERE day = ? AND tenant = ? AND tokens < ?";
            Ok(db.execute(query, params![tokens, day, tenant, max])? == 1)
        })
        .await
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM jobs WHERE id = ?", [id.to_owned()]).await
    }

    /// All that have a job or have spent tokens.
    pub async fn tenants(&self) -> Result<Vec<String>> {
        self.texts("SELECT DISTINCT tenant FROM jobs UNION SELECT tenant FROM spending", []).await
    }

    pub async fn job_ids(&self, tenant: &str) -> Result<Vec<String>> {
        self.texts("SELECT id FROM jobs WHERE tenant = ?", [tenant.to_owned()]).await
    }

    async fn texts(&self, query: &'static str, values: impl rusqlite::Params + Send + 'static) -> Result<Vec<String>> {
        self.transaction(move |db| {
            Ok(db.prepare(query)?.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?)
        })
        .await
    }

    pub async fn remove_spending(&self, tenant: &str) -> Result<()> {
        self.execute("DELETE FROM spending WHERE tenant = ?", [tenant.to_owned()]).await
    }

    /// Erases the text of removed jobs from what outlasts their rows: the index of words, moved pages and the log.
    pub async fn scrub(&self) -> Result<()> {
        self.execute("INSERT INTO history (history) VALUES ('optimize')", ()).await?;
        let db = self.connection.clone();
        Ok(spawn_blocking(move || db.lock().execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")).await??)
    }

    pub async fn end(&self, job: i64, status: &str) -> Result<()> {
        let event = Event::End { status: status.into() };
        self.transaction(move |db| {
            db.execute("UPDATE jobs SET ended = ?, token = NULL WHERE number = ?", [now(), job])?;
            insert_event(db, job, &event)
        })
        .await
    }

    pub async fn add_event(&self, job: i64, event: Event) -> Result<()> {
        self.transaction(move |db| insert_event(db, job, &event)).await
    }

    /// Up to a hundred of those after the first `seen`.
    pub async fn events(&self, job: i64, seen: i64) -> Result<Vec<Event>> {
        self.transaction(move |db| {
            query_bodies(
                db,
                "SELECT body FROM events WHERE job = ? AND number > ? ORDER BY number LIMIT 100",
                [job, seen],
            )
        })
        .await
    }

    pub async fn put_attempt(&self, job: i64, number: usize, attempt: &Attempt) -> Result<()> {
        self.execute(
            "REPLACE INTO attempts VALUES (?, ?, ?)",
            (job, i64::try_from(number)?, serde_json::to_string(attempt)?),
        )
        .await
    }

    /// `full_text` is what `recall` finds of it.
    pub async fn add_step(
        &self,
        job: i64,
        number: usize,
        step: &Step,
        full_text: String,
        picture: Option<&Picture>,
    ) -> Result<()> {
        let picture = picture.map(serde_json::to_string).transpose()?;
        let values = (job, i64::try_from(number)?, serde_json::to_string(step)?, full_text, picture);
        self.execute("INSERT INTO steps (job, number, body, whole, picture) VALUES (?, ?, ?, ?, ?)", values).await
    }

    pub async fn tree(&self, job: i64) -> Result<(Vec<Attempt>, Vec<Step>)> {
        self.transaction(move |db| {
            let attempts = query_bodies(db, "SELECT body FROM attempts WHERE job = ? ORDER BY number", [job])?;
            Ok((attempts, query_bodies(db, "SELECT body FROM steps WHERE job = ? ORDER BY number", [job])?))
        })
        .await
    }

    pub async fn picture(&self, job: i64, step: usize) -> Result<Option<Picture>> {
        let query = "SELECT picture AS body FROM steps WHERE job = ? AND number = ?";
        self.transaction(move |db| Ok(query_bodies(db, query, [job, step.try_into()?])?.pop().flatten())).await
    }

    pub async fn full_text(&self, job: i64, step: u32) -> Result<Option<String>> {
        let query = "SELECT whole FROM steps WHERE job = ? AND number = ?";
        self.transaction(move |db| Ok(db.query_row(query, [job, step.into()], |row| row.get(0)).optional()?)).await
    }

    /// The steps that best match any of the words, each with the passage. No word is taken for FTS5's syntax.
    pub async fn recall(&self, job: i64, words: &str) -> Result<Vec<String>> {
        let words =
            words.split(|it: char| it.is_whitespace() || it.is_control()).filter(|word| !word.is_empty()).take(32);
        let quoted: Vec<_> =
            words.map(|word| format!("\"{}\"", word.replace('"', "\"\""))).chain(["\"\"".into()]).collect();
        let query = "SELECT 'step ' || number || ': ' || snippet(history, 0, '', '', '...', 48) FROM history
            JOIN steps ON steps.id = history.rowid WHERE history MATCH ? AND job = ? ORDER BY rank LIMIT ?";
        let values = (quoted.join(" OR "), job, i64::try_from(MAX_RECALLED)?);
        self.transaction(move |db| {
            Ok(db.prepare(query)?.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test]
    async fn recall_takes_any_text_as_words_and_finds_only_the_jobs_own_steps() {
        let store = Store::open(Path::new(":memory:")).unwrap();
        for (job, id) in [(1, "a"), (2, "b")] {
            store.add(id, "t", None, &Spec::default(), 9).await.unwrap();
            store.add_step(job, 7, &Step::default(), format!("the port of {id} is 8443"), None).await.unwrap();
        }
        for words in ["port", "absent 8443", "\"port NEAR( whole: * \0"] {
            assert_eq!(store.recall(1, words).await.unwrap(), ["step 7: the port of a is 8443"]);
        }
        store.remove("a").await.unwrap();
        assert_eq!([store.recall(1, "port").await.unwrap(), store.recall(2, "").await.unwrap()], [[""; 0]; 2]);
    }

    #[tokio::test]
    async fn each_tenant_has_a_bounded_number_of_open_jobs() {
        let (store, spec) = (Store::open(Path::new(":memory:")).unwrap(), Spec::default());
        for (id, tenant, is_added) in [("a", "t", true), ("b", "t", false), ("c", "u", true)] {
            assert_eq!(store.add(id, tenant, None, &spec, 1).await.unwrap(), is_added);
        }
        store.end(1, "complete").await.unwrap();
        assert!(store.add("b", "t", None, &spec, 1).await.unwrap());
    }

    #[tokio::test]
    async fn the_first_format_opens_with_its_jobs() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("jobs.db");
        let rows = r#"PRAGMA user_version = 1;
            INSERT INTO jobs (id, tenant, created, spec, ground, outcome) VALUES ('a', 't', 1, '{"task": "Fix it."}',
                '{"first": "s", "root": "s", "generated": [], "has_interpreter": true, "has_desktop": false,
                "listing": "", "check": null, "baseline": null}',
                '{"error": null, "files": [], "candidates": [{"attempt": 0, "passed": true, "score": 1.0, "check": "passed",
                "is_final": true, "summary": "", "patch": "attempt-0.patch", "changed": ["b"], "withheld": []}]}');
            INSERT INTO attempts VALUES (1, 0, '{"start": 0, "head": 0, "advice": "", "subtask": null, "owner": null, "end": {
                "stuck": false, "is_final": true, "patch": {"bytes": 9, "digest": "", "files": ["b"], "withheld": []},
                "score": {"exit_code": 0, "tests_passed": 3, "tests_failed": 0, "output": ""}}}');"#;
        Connection::open(&file).unwrap().execute_batch(&format!("{JOBS}{rows}")).unwrap();
        for has_room in [true, false] {
            let store = Store::open(&file).unwrap();
            let job = store.job("a").await.unwrap().unwrap();
            assert!(job.spec.task == "Fix it." && job.outcome.unwrap().passed());
            assert_eq!(job.workspace.unwrap().original_snapshot, "s");
            assert!(store.tree(1).await.unwrap().0[0].is_accepted());
            assert_eq!(store.spend("t", 0, 5, 5).await.unwrap(), has_room);
        }
    }

    #[tokio::test]
    async fn no_text_of_a_removed_job_is_left_in_the_files_even_if_an_earlier_format_removed_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("jobs.db");
        let holds = |word: &str| {
            let mut files =
                folder.path().read_dir().unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
            files.any(|bytes| String::from_utf8_lossy(&bytes).contains(word))
        };
        let rows = format!(
            "PRAGMA user_version = 2; PRAGMA foreign_keys = ON;
            INSERT INTO jobs (id, tenant, created, spec) VALUES ('old', 't', 1, '{{}}');
            INSERT INTO steps (job, number, body, whole) VALUES (1, 0, '', '{}'); DELETE FROM jobs",
            "xenon ".repeat(100_000)
        );
        Connection::open(&file).unwrap().execute_batch(&format!("{JOBS}{SPENDING};{rows}")).unwrap();
        assert!(holds("xenon"));

        let store = Store::open(&file).unwrap();
        for (job, word) in [(2, "yttrium"), (3, "zinc")] {
            store.add(word, word, None, &Spec { task: word.into(), ..Spec::default() }, 1).await.unwrap();
            store.add_step(job, 0, &Step::default(), word.into(), None).await.unwrap();
            store.spend(word, 0, 1, 1).await.unwrap();
        }
        store.remove("yttrium").await.unwrap();
        assert_eq!(store.tenants().await.unwrap(), ["yttrium", "zinc"]);
        store.remove_spending("yttrium").await.unwrap();
        store.scrub().await.unwrap();
        assert_eq!(["xenon", "yttrium", "zinc"].map(holds), [false, false, true]);
        assert_eq!(store.recall(3, "zinc").await.unwrap(), ["step 0: zinc"]);
    }

    #[test]
    fn stored_json_keeps_its_names() {
        fn round_trip<T: Serialize + DeserializeOwned>(stored: &Value) {
            assert_eq!(json!(serde_json::from_value::<T>(stored.clone()).unwrap()), *stored);
        }
        let score = json!({"exit_code": 1, "tests_passed": 2, "tests_failed": 3, "tests_run": 5,
            "reports_failure": true, "objection": "a", "output": "b"});
        round_trip::<Workspace>(&json!({"first": "a", "root": "b", "generated": ["c"], "has_interpreter": true,
            "has_desktop": true, "listing": "d", "check": "e", "baseline": score}));
        round_trip::<Step>(&json!({"parent": 1, "attempt": 2, "snapshot": "a", "advice": "b", "said": "c",
            "call": {"id": "d", "name": "e", "arguments": "f"}, "output": "g", "failed": true}));
        let patch = json!({"bytes": 1, "digest": "a", "files": ["b"], "unnamed_files": 2, "withheld": ["c"],
            "test_bytes": 3, "removed_test_lines": 4});
        let end = json!({"stuck": true, "is_cut_short": true, "score": score, "is_final": true, "patch": patch});
        round_trip::<Attempt>(&json!({"start": 1, "head": 2, "advice": "a", "subtask": {"role": "b", "task": "c"},
            "owner": 3, "end": end}));
    }

    #[test]
    fn a_later_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("jobs.db");
        Connection::open(&file).unwrap().pragma_update(None, "user_version", 4).unwrap();
        assert!(Store::open(&file).err().unwrap().to_string().contains("a later Sandtree"));
    }
}
