//! Reading the audit log and the events to their ends, whatever comes between.
#![allow(clippy::unwrap_used)]

mod scripted;

use futures::{StreamExt, TryStreamExt, stream};
use sandtree_client::{AuditFilter, Client, Config, Error, EventFilter, StatsFilter, proto::*};
use scripted::{Script, Server};

fn client(server: &Server) -> Client {
    Client::new(Config::new(server.url(), "token")).unwrap()
}

#[tokio::test]
async fn the_audit_log_is_read_past_empty_pages_and_no_further_than_the_limit() {
    let server = Script::default()
        .unary("ListAuditEntries", |request: ListAuditEntriesRequest| {
            let (actions, next): (&[_], _) = match (request.page_token.as_str(), request.subject.as_str()) {
                (_, "stuck") => (&[], "again"),
                ("", _) => (&["a", "b"], "1"),
                ("1", _) => (&[], "2"),
                _ => (&["c", "d"], ""),
            };
            let entries = actions.iter().map(|&action| AuditEntry { action: action.into(), ..Default::default() });
            let entries = entries.take(request.page_size as usize).collect();
            Ok(ListAuditEntriesResponse { entries, next_page_token: next.into(), ..Default::default() })
        })
        .serve();
    let (client, all) = (client(&server), AuditFilter::default);
    for (filter, expected) in [(all(), "abcd"), (all().limit(3), "abc"), (all().limit(2), "ab"), (all().limit(0), "")] {
        let entries = client.audit(filter).await.unwrap();
        assert_eq!(entries.into_iter().map(|entry| entry.action).collect::<String>(), expected);
    }
    assert!(matches!(client.audit(all().subject("stuck")).await, Err(Error::Protocol(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn events_go_on_from_their_cursor_across_a_restart() {
    let mut server = Script::default()
        .stream("WatchEvents", |request: WatchEventsRequest| {
            let events = vec![Event { sandbox_id: request.sandbox_id, ..Default::default() }];
            let batch = |step| WatchEventsResponse {
                events: events.clone(),
                cursor: format!("{}{step}", request.cursor),
                missed: !request.cursor.is_empty(),
            };
            stream::iter([Ok(batch("a")), Ok(batch("b"))]).chain(stream::pending())
        })
        .serve();
    let mut batches = client(&server).events(EventFilter::default().sandbox("sb-1")).await.unwrap();
    let mut next = async || {
        let mut batch = batches.try_next().await.unwrap().unwrap();
        assert_eq!(batch.events.remove(0).sandbox_id, "sb-1");
        (batch.cursor, batch.missed)
    };
    assert_eq!([next().await, next().await], [("a".into(), false), ("b".into(), false)]);
    server.stop();
    server.start();
    assert_eq!(next().await, ("ba".into(), true));
}

#[tokio::test]
async fn statistics_have_every_page_and_the_first_ones_time() {
    let server = Script::default()
        .unary("ListSandboxStats", |request: ListSandboxStatsRequest| {
            let page = request.page_token.len();
            Ok(ListSandboxStatsResponse {
                stats: vec![SandboxStats { sandbox_id: page.to_string(), ..Default::default() }],
                next_page_token: if page < 2 { request.page_token + "x" } else { String::new() },
                time: Some(prost_types::Timestamp { seconds: 7 + i64::try_from(page).unwrap(), nanos: 0 }),
            })
        })
        .serve();
    let all = client(&server).stats(StatsFilter::default()).await.unwrap();
    let ids: String = all.stats.into_iter().map(|stats| stats.sandbox_id).collect();
    assert_eq!((ids.as_str(), all.time.unwrap().seconds), ("012", 7));
}
