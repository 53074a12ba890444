//! One worker's calls, errors and latency for each source.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::config::WorkspaceId;
use crate::usage::ProviderKind;

/// Each source is a dozen series for a scraper to keep, so the calls of any further ones are counted together.
const MAX_SOURCES: usize = 500;
const MAX_PER_WORKSPACE: usize = 100;
/// Fewer buckets than the gateway's own histogram has, for the same reason. One more holds the rest.
pub const SOURCE_LATENCY_BOUNDS_MS: [u64; 8] = [10, 50, 100, 250, 500, 1_000, 5_000, 30_000];

/// A workspace, and a source's kind and slug. `None` stands for all those past the limit.
pub type SourceKey = Option<(WorkspaceId, ProviderKind, Box<str>)>;

#[derive(Default, Clone)]
pub struct SourceCounts {
    pub errors: u64,
    pub latency: [u64; SOURCE_LATENCY_BOUNDS_MS.len() + 1],
    pub latency_micros: u64,
}

impl SourceCounts {
    pub fn calls(&self) -> u64 {
        self.latency.iter().sum()
    }

    fn count(&mut self, is_error: bool, latency: Duration) {
        let micros = latency.as_micros() as u64;
        self.errors += u64::from(is_error);
        self.latency[SOURCE_LATENCY_BOUNDS_MS.partition_point(|bound| bound * 1_000 < micros)] += 1;
        self.latency_micros += micros;
    }

    fn add(&mut self, other: &Self) {
        self.errors += other.errors;
        self.latency_micros += other.latency_micros;
        for (sum, count) in self.latency.iter_mut().zip(other.latency) {
            *sum += count;
        }
    }
}

/// Only a scrape ever contends for its lock.
#[derive(Default)]
pub struct SourceStats(Mutex<Table>);

#[derive(Default)]
struct Table {
    collections: HashMap<(WorkspaceId, ProviderKind), HashMap<Box<str>, SourceCounts>>,
    sources: usize,
    others: SourceCounts,
}

impl SourceStats {
    pub fn count(
        &self,
        workspace: WorkspaceId,
        kind: ProviderKind,
        source: &str,
        is_error: bool,
        latency: Duration,
    ) {
        let mut table = self.0.lock();
        if let Some(counts) = table
            .collections
            .get_mut(&(workspace, kind))
            .and_then(|sources| sources.get_mut(source))
        {
            return counts.count(is_error, latency);
        }
        let own_sources: usize = ProviderKind::ALL
            .iter()
            .filter_map(|kind| table.collections.get(&(workspace, *kind)))
            .map(HashMap::len)
            .sum();
        if table.sources == MAX_SOURCES || own_sources == MAX_PER_WORKSPACE {
            return table.others.count(is_error, latency);
        }
        table.sources += 1;
        table
            .collections
            .entry((workspace, kind))
            .or_default()
            .entry(source.into())
            .or_default()
            .count(is_error, latency);
    }

    /// Frees the series of the sources that have been deleted.
    pub fn retain(&self, exists: impl Fn(WorkspaceId, &str) -> bool) {
        let mut table = self.0.lock();
        table.collections.retain(|(workspace, _), sources| {
            sources.retain(|source, _| exists(*workspace, source));
            !sources.is_empty()
        });
        table.sources = table.collections.values().map(HashMap::len).sum();
    }

    pub fn add_to(&self, totals: &mut BTreeMap<SourceKey, SourceCounts>) {
        let table = self.0.lock();
        for ((workspace, kind), sources) in &table.collections {
            for (source, counts) in sources {
                totals
                    .entry(Some((*workspace, *kind, source.clone())))
                    .or_default()
                    .add(counts);
            }
        }
        if table.others.calls() > 0 {
            totals.entry(None).or_default().add(&table.others);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_past_a_limit_are_counted_together_until_others_are_deleted() {
        let stats = SourceStats::default();
        let call_101_sources = |workspace| {
            for source in 0..=MAX_PER_WORKSPACE {
                let workspace = WorkspaceId(uuid::Uuid::from_u128(workspace));
                stats.count(
                    workspace,
                    ProviderKind::Connection,
                    &source.to_string(),
                    false,
                    Duration::ZERO,
                );
            }
            let mut totals = BTreeMap::new();
            stats.add_to(&mut totals);
            (totals.len() - 1, totals[&None].calls())
        };
        let counts = [1, 2, 3, 4, 5, 6].map(call_101_sources);
        assert_eq!(
            counts,
            [(100, 1), (200, 2), (300, 3), (400, 4), (500, 5), (500, 106)]
        );
        stats.retain(|workspace, _| workspace.0.as_u128() > 2);
        assert_eq!(call_101_sources(6), (400, 107));
    }
}
