//! Jobs, with their whole history, in SQLite. A job's files are in a folder of its own beside that.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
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
    ground::Ground,
    model::{Picture, Spent},
    report::Outcome,
    spec::Spec,
    tree::{Attempt, Step},
};

/// The changes that lead from each format to the next. One that has been released must stay as it is.
const FORMATS: [&str; 2] = [JOBS, SPENDING];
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
const RECALLED: usize = 8;

#[derive(Clone)]
pub struct Store {
    connection: Arc<Mutex<Connection>>,
    /// Changes with each write.
    pub news: watch::Sender<()>,
}

/// The job's own, which its caller's made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub secret: String,
}

pub struct Record {
    pub number: i64,
    pub id: String,
    pub tenant: String,
    pub created: i64,
    pub ended: Option<i64>,
    pub cancelled: bool,
    pub token: Option<Token>,
    pub spec: Spec,
    pub spent: Spent,
    pub ground: Option<Ground>,
    /// It is stored before the job's sandboxes are removed, and `ended` after.
    pub outcome: Option<Outcome>,
}

/// The columns of a job that change as it runs.
pub enum Field<'a> {
    Spent(Spent),
    Ground(&'a Ground),
    Outcome(&'a Outcome),
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed())
}

/// It lands whole and durably, or not at all.
pub async fn write_file(file: PathBuf, contents: Vec<u8>) -> Result<()> {
    spawn_blocking(move || land(&file, |draft| Ok(draft.write_all(&contents)?))).await?
}

pub fn land(file: &Path, fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
    let folder = file.parent().context("a file has no folder")?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(fs::File::open(folder)?.sync_all()?)
}

fn parsed<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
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
        token: parsed(row, "token")?,
        spec: parsed(row, "spec")?,
        spent: parsed::<Option<_>>(row, "spent")?.unwrap_or_default(),
        ground: parsed(row, "ground")?,
        outcome: parsed(row, "outcome")?,
    })
}

fn bodies<T: DeserializeOwned>(db: &Connection, query: &str, values: impl rusqlite::Params) -> Result<Vec<T>> {
    db.prepare(query)?.query_and_then(values, |row| parsed(row, "body"))?.collect()
}

fn add_event(db: &Connection, job: i64, event: &Event) -> Result<()> {
    let query = "INSERT INTO events SELECT ?1, coalesce(max(number), 0) + 1, ?2 FROM events WHERE job = ?1";
    Ok(db.execute(query, params![job, serde_json::to_string(event)?]).map(drop)?)
}

impl Store {
    /// It opens no other file afterwards, so the process may then give up its right to the path.
    pub fn open(file: &Path) -> Result<Self> {
        let mut db = Connection::open(file)?;
        let set_up = db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
        let is_busy = set_up.as_ref().is_err_and(|error| error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy));
        ensure!(!is_busy, "another process is running these jobs");
        set_up?;
        db.pragma_update(None, "temp_store", "MEMORY")?;
        let change = db.transaction_with_behavior(rusqlite::TransactionBehavior::Exclusive)?;
        let version: u32 = change.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version as usize <= FORMATS.len(), "a later Sandtree wrote these jobs, in format {version}");
        for (format, statements) in (1..).zip(FORMATS).skip(version as usize) {
            change.execute_batch(statements)?;
            change.pragma_update(None, "user_version", format)?;
        }
        change.commit()?;
        Ok(Self { connection: Arc::new(Mutex::new(db)), news: watch::Sender::new(()) })
    }

    /// As one transaction, which happens even if the caller stops waiting.
    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&Connection) -> Result<T> + Send + 'static) -> Result<T> {
        let Self { connection, news } = self.clone();
        let transact = move || {
            let mut db = connection.lock();
            let (before, change) = (db.total_changes(), db.transaction()?);
            let result = work(&change)?;
            change.commit()?;
            if db.total_changes() != before {
                news.send_replace(());
            }
            anyhow::Ok(result)
        };
        spawn_blocking(transact).await?.context("can't use the jobs' database")
    }

    async fn records(&self, condition: &'static str, values: Vec<rusqlite::types::Value>) -> Result<Vec<Record>> {
        let query = format!("SELECT * FROM jobs WHERE {condition}");
        self.with(move |db| db.prepare(&query)?.query_and_then(rusqlite::params_from_iter(values), record)?.collect())
            .await
    }

    /// False if the tenant has `most` jobs that have not ended.
    pub async fn add(&self, id: &str, tenant: &str, token: Option<&Token>, spec: &Spec, most: usize) -> Result<bool> {
        let (token, most) = (token.map(serde_json::to_string).transpose()?, i64::try_from(most)?);
        let values = (id.to_owned(), tenant.to_owned(), now(), token, serde_json::to_string(spec)?, most);
        let query = "INSERT INTO jobs (id, tenant, created, token, spec) SELECT ?1, ?2, ?3, ?4, ?5
            WHERE (SELECT count(*) FROM jobs WHERE tenant = ?2 AND ended IS NULL) < ?6";
        self.with(move |db| Ok(db.execute(query, values)? == 1)).await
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
        self.with(move |db| Ok(db.execute(query, values).map(drop)?)).await
    }

    pub async fn set(&self, job: i64, field: Field<'_>) -> Result<()> {
        let (query, value) = match field {
            Field::Spent(it) => ("UPDATE jobs SET spent = ? WHERE number = ?", serde_json::to_string(&it)),
            Field::Ground(it) => ("UPDATE jobs SET ground = ? WHERE number = ?", serde_json::to_string(it)),
            Field::Outcome(it) => ("UPDATE jobs SET outcome = ? WHERE number = ?", serde_json::to_string(it)),
        };
        self.execute(query, (value?, job)).await
    }

    pub async fn cancel(&self, job: i64) -> Result<()> {
        self.execute("UPDATE jobs SET cancelled = 1 WHERE number = ?", [job]).await
    }

    /// Undoes a job's end and its cancelling. Returns how many events it has had.
    pub async fn reopen(&self, job: i64) -> Result<i64> {
        self.with(move |db| {
            db.execute("UPDATE jobs SET ended = NULL, cancelled = 0, outcome = NULL WHERE number = ?", [job])?;
            Ok(db.query_row("SELECT count(*) FROM events WHERE job = ?", [job], |row| row.get(0))?)
        })
        .await
    }

    /// Adds to a tenant's tokens of a day, unless it has spent `most` already. Returns whether it did.
    pub async fn spend(&self, tenant: &str, day: i64, tokens: i64, most: i64) -> Result<bool> {
        let tenant = tenant.to_owned();
        self.with(move |db| {
            db.execute("DELETE FROM spending WHERE day < ? - 1", [day])?;
            db.execute("INSERT OR IGNORE INTO spending VALUES (?, ?, 0)", params![day, tenant])?;
            let query = "UPDATE spending SET tokens = tokens + ? WHERE day = ? AND tenant = ? AND tokens < ?";
            Ok(db.execute(query, params![tokens, day, tenant, most])? == 1)
        })
        .await
    }

    pub async fn remove(&self, job: i64) -> Result<()> {
        self.execute("DELETE FROM jobs WHERE number = ?", [job]).await
    }

    pub async fn end(&self, job: i64, status: &str) -> Result<()> {
        let event = Event::End { status: status.into() };
        self.with(move |db| {
            db.execute("UPDATE jobs SET ended = ?, token = NULL WHERE number = ?", [now(), job])?;
            add_event(db, job, &event)
        })
        .await
    }

    pub async fn tell(&self, job: i64, event: Event) -> Result<()> {
        self.with(move |db| add_event(db, job, &event)).await
    }

    /// Up to a hundred of those after the first `seen`.
    pub async fn events(&self, job: i64, seen: i64) -> Result<Vec<Event>> {
        self.with(move |db| {
            bodies(db, "SELECT body FROM events WHERE job = ? AND number > ? ORDER BY number LIMIT 100", [job, seen])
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

    /// `whole` is what `recall` finds of it.
    pub async fn add_step(
        &self,
        job: i64,
        number: usize,
        step: &Step,
        whole: String,
        picture: Option<&Picture>,
    ) -> Result<()> {
        let picture = picture.map(serde_json::to_string).transpose()?;
        let values = (job, i64::try_from(number)?, serde_json::to_string(step)?, whole, picture);
        self.execute("INSERT INTO steps (job, number, body, whole, picture) VALUES (?, ?, ?, ?, ?)", values).await
    }

    pub async fn tree(&self, job: i64) -> Result<(Vec<Attempt>, Vec<Step>)> {
        self.with(move |db| {
            let attempts = bodies(db, "SELECT body FROM attempts WHERE job = ? ORDER BY number", [job])?;
            Ok((attempts, bodies(db, "SELECT body FROM steps WHERE job = ? ORDER BY number", [job])?))
        })
        .await
    }

    pub async fn picture(&self, job: i64, step: usize) -> Result<Option<Picture>> {
        let query = "SELECT picture AS body FROM steps WHERE job = ? AND number = ?";
        self.with(move |db| Ok(bodies(db, query, [job, step.try_into()?])?.pop().flatten())).await
    }

    pub async fn whole_step(&self, job: i64, step: u32) -> Result<Option<String>> {
        let query = "SELECT whole FROM steps WHERE job = ? AND number = ?";
        self.with(move |db| Ok(db.query_row(query, [job, step.into()], |row| row.get(0)).optional()?)).await
    }

    /// The steps that best match any of the words, each with the passage. No word is taken for FTS5's syntax.
    pub async fn recall(&self, job: i64, words: &str) -> Result<Vec<String>> {
        let words =
            words.split(|it: char| it.is_whitespace() || it.is_control()).filter(|word| !word.is_empty()).take(32);
        let quoted: Vec<_> =
            words.map(|word| format!("\"{}\"", word.replace('"', "\"\""))).chain(["\"\"".into()]).collect();
        let query = "SELECT 'step ' || number || ': ' || snippet(history, 0, '', '', '...', 48) FROM history
            JOIN steps ON steps.id = history.rowid WHERE history MATCH ? AND job = ? ORDER BY rank LIMIT ?";
        let values = (quoted.join(" OR "), job, i64::try_from(RECALLED)?);
        self.with(move |db| Ok(db.prepare(query)?.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?))
            .await
    }
}

#[cfg(test)]
mod tests {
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
        store.remove(1).await.unwrap();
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
            INSERT INTO jobs (id, tenant, created, spec, outcome) VALUES ('a', 't', 1, '{"task": "Fix it."}',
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
            assert!(store.tree(1).await.unwrap().0[0].is_accepted());
            assert_eq!(store.spend("t", 0, 5, 5).await.unwrap(), has_room);
        }
    }

    #[test]
    fn a_later_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("jobs.db");
        Connection::open(&file).unwrap().pragma_update(None, "user_version", 3).unwrap();
        assert!(Store::open(&file).err().unwrap().to_string().contains("a later Sandtree"));
    }
}
