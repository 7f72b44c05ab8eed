//! What the daemon writes to its log.

use tracing::{Dispatch, level_filters::LevelFilter};
use tracing_subscriber::fmt::{MakeWriter, format::FmtSpan};

use crate::config::LogFormat;

/// From the level debug on, each span is logged as it closes, with the time that it took.
pub fn subscriber<W>(level: LevelFilter, format: LogFormat, writer: W) -> Dispatch
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let spans = if level >= LevelFilter::DEBUG { FmtSpan::CLOSE } else { FmtSpan::NONE };
    let log = tracing_subscriber::fmt().with_max_level(level).with_writer(writer).log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_span_events(spans).into(),
        LogFormat::Json => log.json().with_span_events(spans).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_logged_with_their_times_at_debug_and_not_at_info() {
        for format in [LogFormat::Text, LogFormat::Json] {
            let lines_at = |level| {
                let file = tempfile::NamedTempFile::new().unwrap();
                tracing::dispatcher::with_default(&subscriber(level, format, file.reopen().unwrap()), || {
                    drop((tracing::debug_span!("freeze"), tracing::info_span!("request")));
                    tracing::info!("ready");
                });
                Vec::from_iter(std::fs::read_to_string(file).unwrap().lines().map(String::from))
            };
            let (debug, info) = (lines_at(LevelFilter::DEBUG), lines_at(LevelFilter::INFO));
            assert!(debug.len() == 3 && debug[0].contains("freeze") && debug[0].contains("time.idle"), "{debug:?}");
            assert!(info.len() == 1 && info[0].contains("ready"), "{info:?}");
        }
    }
}
