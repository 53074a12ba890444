//! Prometheus metrics, summed over the workers when they are scraped. No label comes from a caller.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::config::Digest;
use crate::gateway::{RouteLabel, SOURCE_LATENCY_BOUNDS_MS, SourceCounts, Stats};
use crate::mcp::FailureCode;
use crate::snapshot::SnapshotHandle;
use crate::usage::{LATENCY_BOUNDS_MS, Spool, WriterHandle};

pub struct Metrics {
    registry: Registry,
    /// Of the token that opens `/metrics` and nothing else.
    token: Option<Digest>,
}

impl Metrics {
    pub fn new(
        workers: Vec<Arc<Stats>>,
        snapshots: Arc<SnapshotHandle>,
        spool: Arc<Spool>,
        writer: WriterHandle,
        token: Option<Digest>,
    ) -> Self {
        let mut registry = Registry::with_prefix("toolgate");
        registry.register_collector(Box::new(Exporter {
            workers,
            snapshots,
            spool,
            writer,
        }));
        Self { registry, token }
    }

    pub fn accepts(&self, token: &[u8]) -> bool {
        self.token == Some(Digest::of(token))
    }

    pub fn render(&self) -> String {
        let mut out = String::new();
        let _ = text::encode(&mut out, &self.registry);
        out
    }
}

type Counter = fn(&SourceCounts) -> u64;

struct Exporter {
    workers: Vec<Arc<Stats>>,
    snapshots: Arc<SnapshotHandle>,
    spool: Arc<Spool>,
    writer: WriterHandle,
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter").finish_non_exhaustive()
    }
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        self.encode_requests(&mut encoder)?;
        self.encode_calls(&mut encoder)?;
        self.encode_sources(&mut encoder)?;
        self.encode_state(&mut encoder)
    }
}

impl Exporter {
    fn sum(&self, counter: impl Fn(&Stats) -> &AtomicU64) -> u64 {
        self.workers
            .iter()
            .map(|stats| counter(stats).load(Relaxed))
            .sum()
    }

    fn encode_sources(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut totals = BTreeMap::new();
        let snapshot = self.snapshots.load();
        for stats in &self.workers {
            stats
                .sources
                .retain(|workspace, slug| snapshot.has_source(workspace, slug));
            stats.sources.add_to(&mut totals);
        }
        let series = totals.into_iter().map(|(key, counts)| {
            let (workspace, kind, source) = key
                .map(|(workspace, kind, source)| {
                    (
                        workspace.0.to_string(),
                        kind.name().to_owned(),
                        source.into_string(),
                    )
                })
                .unwrap_or_default();
            (
                [
                    ("workspace_id", workspace),
                    ("kind", kind),
                    ("source", source),
                ],
                counts,
            )
        });
        let series: Vec<_> = series.collect();

        let counters: [(_, _, Counter); 2] = [
            ("source_calls", "Tool calls by source.", SourceCounts::calls),
            ("source_errors", "Failed tool calls by source.", |counts| {
                counts.errors
            }),
        ];
        for (name, help, value) in counters {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (labels, counts) in &series {
                family
                    .encode_family(labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&value(counts), None)?;
            }
        }

        let help = "Time from a call's arrival to its usage row, by source.";
        let mut family = encoder.encode_descriptor(
            "source_call_duration_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        for (labels, counts) in &series {
            let bounds = SOURCE_LATENCY_BOUNDS_MS
                .iter()
                .map(|bound| *bound as f64 / 1e3)
                .chain([f64::MAX]);
            let buckets: Vec<_> = bounds.zip(counts.latency).collect();
            let seconds = counts.latency_micros as f64 / 1e6;
            family
                .encode_family(labels)?
                .encode_histogram::<NoLabelSet>(seconds, counts.calls(), &buckets, None)?;
        }
        Ok(())
    }

    fn encode_requests(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut requests = encoder.encode_descriptor(
            "http_requests",
            "Responses by route and status.",
            None,
            MetricType::Counter,
        )?;
        for (route, name) in RouteLabel::NAMES.into_iter().enumerate() {
            let counts =
                (100..600).map(|status| (status, self.sum(|stats| &stats.requests[route][status])));
            for (status, count) in counts.filter(|(_, count)| *count > 0) {
                let labels = [("route", name.to_owned()), ("status", status.to_string())];
                requests
                    .encode_family(&labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
            }
        }
        Ok(())
    }

    fn encode_calls(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut calls = encoder.encode_descriptor(
            "tool_calls",
            "Tool calls by outcome.",
            None,
            MetricType::Counter,
        )?;
        let failures = FailureCode::ALL.map(|code| {
            (
                code.as_str(),
                self.sum(|stats| &stats.failures[code as usize]),
            )
        });
        for (outcome, count) in [("success", self.sum(|stats| &stats.successes))]
            .into_iter()
            .chain(failures)
        {
            calls
                .encode_family(&[("outcome", outcome)])?
                .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }

        let bounds = LATENCY_BOUNDS_MS
            .iter()
            .map(|bound| f64::from(*bound) / 1e3)
            .chain([f64::MAX]);
        let buckets: Vec<_> = bounds
            .enumerate()
            .map(|(at, bound)| (bound, self.sum(|stats| &stats.latency[at])))
            .collect();
        let seconds = self.sum(|stats| &stats.latency_micros) as f64 / 1e6;
        let count = buckets.iter().map(|(_, count)| count).sum();
        encoder
            .encode_descriptor(
                "tool_call_duration_seconds",
                "Time from a call's arrival to its usage row.",
                None,
                MetricType::Histogram,
            )?
            .encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)
    }

    fn encode_state(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let health = &self.writer.health;
        encoder
            .encode_descriptor(
                "usage_rows_stored",
                "Usage rows that this process put in PostgreSQL.",
                None,
                MetricType::Counter,
            )?
            .encode_counter::<NoLabelSet, _, u64>(&health.rows_stored.load(Relaxed), None)?;
        let snapshot = self.snapshots.load();
        for (name, help, value) in [
            (
                "tool_calls_in_flight",
                "Calls that have started and not ended.",
                self.sum(|stats| &stats.calls_in_flight),
            ),
            (
                "spool_backlog_bytes",
                "Usage that is in the spool and not yet in PostgreSQL.",
                self.spool.backlog(),
            ),
            (
                "database_up",
                "Whether the usage writer's last round reached PostgreSQL.",
                (!health.is_failing.load(Relaxed)).into(),
            ),
            (
                "config_revision",
                "The revision of the config that is served.",
                snapshot.served_revision().cast_unsigned(),
            ),
            (
                "agents",
                "Agents in the snapshot.",
                snapshot.agents.len() as u64,
            ),
            (
                "sites",
                "Sites in the snapshot.",
                snapshot.sites.len() as u64,
            ),
        ] {
            encoder
                .encode_descriptor(name, help, None, MetricType::Gauge)?
                .encode_gauge(&value.cast_signed())?;
        }
        Ok(())
    }
}
