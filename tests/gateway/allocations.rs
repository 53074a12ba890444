//! What our own code allocates for a request.

use toolgate::harness::in_process_gateway::{InProcessGateway, LISTS, PreparedRequest, TestWorker};

use crate::support::*;

/// Enough requests for a reused buffer to wrap around.
const REQUESTS: usize = 1_000;

/// Checks the response to one request, and then counts the allocations of [`REQUESTS`] more.
fn count_allocations(
    worker: &TestWorker,
    prepare: impl Fn() -> PreparedRequest,
    expected_status: u16,
    expected_text: &str,
) -> u64 {
    let (status, body) = worker.read(prepare());
    assert_eq!(status, expected_status, "{body}");
    assert!(body.contains(expected_text), "{body}");

    let mut requests: Vec<_> = (0..REQUESTS).map(|_| prepare()).collect();
    let allocations = allocation_counter::measure(|| {
        for request in &mut requests {
            drop(worker.handle(request));
        }
    });
    allocations.count_total
}

#[test]
fn a_304_allocates_nothing_and_a_list_no_more_for_more_tools() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let database = runtime.block_on(Database::fresh());
    drop(runtime);
    let folder = tempfile::tempdir().unwrap();
    let gateway = InProcessGateway::start(folder.path(), Some(database.url));
    let worker = gateway.worker(0);

    assert_eq!(count_allocations(&worker, gateway.poll(true), 304, ""), 0);
    let polls = count_allocations(&worker, gateway.poll(false), 200, "getItem0");
    assert!((1_000..=2_000).contains(&polls));

    let lists = LISTS.map(|tools| {
        let last_tool = format!("data_x_op{}", tools * 2 - 2);
        count_allocations(&worker, || gateway.list(tools), 200, &last_tool)
    });
    assert_eq!(lists, [lists[0]; 3]);
    assert!(lists[0] <= 12_000, "{lists:?}");

    let (_, body) = worker.read(gateway.call(false));
    assert!(body.contains("INSUFFICIENT_CREDITS"));
    let calls = count_allocations(&worker, || gateway.call(true), 200, r#""isError":false"#);
    assert!(calls <= 30_000, "{calls}");
}
