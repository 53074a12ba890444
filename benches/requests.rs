//! Whole requests in process, with their allocations, on one thread and on two: `cargo bench --bench requests`.
//!
//! Every thread asks the same site or agent. A time that is the same on two threads as on one is twice the rate.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use divan::Bencher;
use toolgate::harness::rig::{InProcessGateway, LISTS, PreparedRequest, TestWorker, WORKERS};

#[global_allocator]
static ALLOCATOR: divan::AllocProfiler<mimalloc::MiMalloc> =
    divan::AllocProfiler::new(mimalloc::MiMalloc);
/// Weak, so that the rig and its PostgreSQL stop when `main` ends.
static RIG: OnceLock<Weak<InProcessGateway>> = OnceLock::new();

fn main() -> std::io::Result<()> {
    let folder = tempfile::tempdir()?;
    let rig = Arc::new(InProcessGateway::start(&folder.path().join("data"), None));
    RIG.get_or_init(|| Arc::downgrade(&rig));
    divan::Divan::default()
        .sample_size(2_000)
        .sample_count(100)
        .config_with_args()
        .main();
    Ok(())
}

#[expect(clippy::unwrap_used, reason = "`main` holds it while benchmarks run")]
fn rig() -> Arc<InProcessGateway> {
    RIG.get().and_then(Weak::upgrade).unwrap()
}

fn measure(bencher: Bencher, ask: impl Fn() -> PreparedRequest + Sync) {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SEAT: TestWorker = rig().seat(THREADS.fetch_add(1, Relaxed)));
    bencher
        .with_inputs(ask)
        .bench_refs(|asked| drop(SEAT.with(|seat| seat.answer(asked))));
}

#[divan::bench(threads = [1, WORKERS])]
fn poll_304(bencher: Bencher) {
    measure(bencher, rig().poll(true));
}

#[divan::bench(threads = [1, WORKERS])]
fn poll_200(bencher: Bencher) {
    measure(bencher, rig().poll(false));
}

#[divan::bench(args = LISTS, threads = [1, WORKERS])]
fn list_tools(bencher: Bencher, tools: usize) {
    let rig = rig();
    measure(bencher, || rig.list(tools));
}

#[divan::bench(threads = [1, WORKERS])]
fn call_without_its_upstream(bencher: Bencher) {
    let rig = rig();
    measure(bencher, || rig.call(false));
}

#[divan::bench(sample_count = 10)]
fn call_through_loopback(bencher: Bencher) {
    let rig = rig();
    measure(bencher, || rig.call(true));
}
