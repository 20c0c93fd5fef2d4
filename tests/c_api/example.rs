//! `examples/c/ring.c`.

use testkit::c::Binary;
use testkit::paths::source;
use testkit::process::run;

#[test]
fn the_ring_carries_its_data_over_the_transport_that_is_allowed() {
    let ring = Binary::with_braid(&[source("examples/c/ring.c")]);
    for transport in ["tcp", "shm"] {
        let output = run(&mut ring.over(transport));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        let mut expected = vec!["all data is correct".to_owned()];
        expected.extend((0..4).map(|rank| {
            let next = (rank + 1) % 4;
            format!("rank {rank} wrote 1048576 bytes to rank {next} over {transport}")
        }));
        assert_eq!(lines, expected);
    }
}
