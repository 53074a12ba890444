//! Whole requests in process, with their allocations, on one thread and on two: `cargo bench --bench requests`.
//!
//! Every thread sends its requests to the same site or agent. The same time on two threads as on one means twice the rate.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use divan::Bencher;
use toolgate::harness::in_process_gateway::{
    InProcessGateway, LISTS, PreparedRequest, TestWorker, WORKERS,
};

#[global_allocator]
static ALLOCATOR: divan::AllocProfiler<mimalloc::MiMalloc> =
    divan::AllocProfiler::new(mimalloc::MiMalloc);
/// Weak, so that the gateway and its PostgreSQL stop when `main` ends.
static GATEWAY: OnceLock<Weak<InProcessGateway>> = OnceLock::new();

fn main() -> std::io::Result<()> {
    let folder = tempfile::tempdir()?;
    let gateway = Arc::new(InProcessGateway::start(&folder.path().join("data"), None));
    GATEWAY.get_or_init(|| Arc::downgrade(&gateway));
    divan::Divan::default()
        .sample_size(2_000)
        .sample_count(100)
        .config_with_args()
        .main();
    Ok(())
}

#[expect(
    clippy::unwrap_used,
    reason = "`main` keeps the gateway alive while benchmarks run"
)]
fn gateway() -> Arc<InProcessGateway> {
    GATEWAY.get().and_then(Weak::upgrade).unwrap()
}

/// Gives each benchmark thread its own worker.
fn next_worker() -> TestWorker {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    let index = THREADS.fetch_add(1, Relaxed);
    gateway().worker(index)
}

fn measure(bencher: Bencher, prepare: impl Fn() -> PreparedRequest + Sync) {
    thread_local!(static WORKER: TestWorker = next_worker());
    bencher.with_inputs(prepare).bench_refs(|request| {
        let response = WORKER.with(|worker| worker.handle(request));
        // Dropped here, so that freeing the response is measured too.
        drop(response);
    });
}

#[divan::bench(threads = [1, WORKERS])]
fn poll_304(bencher: Bencher) {
    measure(bencher, gateway().poll(true));
}

#[divan::bench(threads = [1, WORKERS])]
fn poll_200(bencher: Bencher) {
    measure(bencher, gateway().poll(false));
}

#[divan::bench(args = LISTS, threads = [1, WORKERS])]
fn list_tools(bencher: Bencher, tools: usize) {
    let gateway = gateway();
    measure(bencher, || gateway.list(tools));
}

#[divan::bench(threads = [1, WORKERS])]
fn call_without_its_upstream(bencher: Bencher) {
    let gateway = gateway();
    measure(bencher, || gateway.call(false));
}

#[divan::bench(sample_count = 10)]
fn call_through_loopback(bencher: Bencher) {
    let gateway = gateway();
    measure(bencher, || gateway.call(true));
}
