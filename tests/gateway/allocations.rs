//! What our own code allocates for a request.

use toolgate::harness::rig::{InProcessGateway, LISTS, PreparedRequest};

use crate::support::*;

#[test]
fn a_304_allocates_nothing_and_a_list_no_more_for_more_tools() {
    let database = tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(Database::fresh());
    let folder = tempfile::tempdir().unwrap();
    let rig = InProcessGateway::start(folder.path(), Some(database.url));
    let seat = rig.seat(0);
    // Over enough requests for a buffer that is reused to wrap around.
    let count = |ask: &dyn Fn() -> PreparedRequest, status: u16, says: &str| {
        let (got, body) = seat.read(ask());
        assert!(got == status && body.contains(says), "{got}: {body}");
        let mut requests: Vec<_> = (0..1_000).map(|_| ask()).collect();
        allocation_counter::measure(|| {
            requests
                .iter_mut()
                .for_each(|asked| drop(seat.answer(asked)))
        })
        .count_total
    };
    assert_eq!(count(&rig.poll(true), 304, ""), 0);
    assert!((1_000..=2_000).contains(&count(&rig.poll(false), 200, "getItem0")));
    let lists = LISTS.map(|tools| {
        count(
            &|| rig.list(tools),
            200,
            &format!("data_x_op{}", tools * 2 - 2),
        )
    });
    assert_eq!(lists, [lists[0]; 3]);
    assert!(lists[0] <= 12_000, "{lists:?}");
    assert!(
        seat.read(rig.call(false))
            .1
            .contains("INSUFFICIENT_CREDITS")
    );
    let calls = count(&|| rig.call(true), 200, r#""isError":false"#);
    assert!(calls <= 30_000, "{calls}");
}
