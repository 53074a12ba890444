//! The work of a request and of an edit, with no sockets: `cargo bench --bench paths`.

use divan::Bencher;
use toolgate::harness::bench;

#[global_allocator]
static ALLOCATOR: divan::AllocProfiler<mimalloc::MiMalloc> =
    divan::AllocProfiler::new(mimalloc::MiMalloc);

fn main() {
    divan::main();
}

#[divan::bench]
fn parse_a_call(bencher: Bencher) {
    bencher.bench_local(bench::call(false));
}

#[divan::bench]
fn parse_validate_and_build_a_call(bencher: Bencher) {
    bencher.bench_local(bench::call(true));
}

#[divan::bench(threads = [1, 2, 8], sample_count = 80, sample_size = 5_000)]
#[expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]
fn queue_a_usage_row(bencher: Bencher) {
    let folder = tempfile::tempdir().unwrap();
    bencher.bench(bench::queue_row(folder.path()));
}

#[divan::bench(args = [10, 100])]
fn match_a_path_among_patterns(bencher: Bencher, patterns: usize) {
    bencher.bench_local(bench::poll(patterns));
}

#[divan::bench(args = [100, 100_000])]
fn edit_one_site_among(bencher: Bencher, sites: usize) {
    bencher.bench_local(bench::edit_site(sites));
}

#[divan::bench(args = [100, 10_000])]
fn compile_an_agent_over_operations(bencher: Bencher, operations: usize) {
    bencher.bench_local(bench::edit_agent(operations));
}

#[divan::bench]
fn megabyte_parse(bencher: Bencher) {
    bencher.bench_local(bench::parse_megabyte());
}

#[divan::bench(args = [
    r#"{"fields": ["**.email"]}"#,
    r#"{"patterns": ["card"]}"#,
    r#"{"patterns": ["email"]}"#,
    r#"{"patterns": ["key"]}"#,
    r#"{"patterns": ["ACC-[0-9]{8}"]}"#,
    r#"{"fields": ["**.email"], "patterns": ["card", "email", "key"]}"#,
])]
fn megabyte_mask(bencher: Bencher, redact: &str) {
    bencher.bench_local(bench::mask_megabyte(redact));
}

#[divan::bench]
fn megabyte_preview(bencher: Bencher) {
    bencher.bench_local(bench::preview_megabyte());
}
