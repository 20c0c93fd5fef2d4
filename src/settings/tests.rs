use std::fmt::Write;

use super::*;

fn with(name: &str, value: &str) -> Settings {
    Settings::from_pairs(&[(name, value)]).unwrap()
}

#[test]
fn the_manual_lists_every_setting() {
    const MARK: &str = "<!-- generated from src/settings/mod.rs -->\n";
    let mut table = "| Variable | Default | Takes | Meaning |\n|---|---|---|---|\n".to_owned();
    for (name, default, accepted, help) in Settings::reference() {
        let accepted = if accepted.starts_with('[') {
            accepted.replace("[^]", "`[^]").replace("...", "...`")
        } else {
            accepted
        };
        writeln!(table, "| `{name}` | {default} | {accepted} | {help} |").unwrap();
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (head, _) = page.split_once(MARK).unwrap();
    let wanted = format!("{head}{MARK}{table}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, wanted).unwrap();
    } else {
        assert!(
            page == wanted,
            "docs/settings.md is out of date: run UPDATE_DOCS=1 cargo test --lib"
        );
    }
}

#[test]
fn integers_read_as_in_c() {
    for (text, value) in [
        ("106", 106),
        ("0x6a", 106),
        ("0152", 106),
        (" +106\r", 106),
        ("0", 0),
    ] {
        assert_eq!(
            with("NCCL_IB_TC", text).ib_traffic_class,
            Some(value),
            "{text:?}"
        );
    }
    assert_eq!(with("NCCL_IB_TC", "-1").ib_traffic_class, None);
    assert_eq!(with("NCCL_IB_TIMEOUT", "").ib_timeout, 20);
}

#[test]
fn times_take_units() {
    for (text, ms) in [
        ("500ms", 500),
        ("500 ms", 500),
        ("2", 2_000),
        ("1.5s", 1_500),
        ("2m", 120_000),
    ] {
        assert_eq!(
            with("BRAID_PEER_TIMEOUT", text)
                .peer_timeout(true)
                .as_millis(),
            ms,
            "{text:?}"
        );
    }
}

#[test]
fn the_path_timeout_may_be_off_and_the_fallback_limit_zero() {
    let ms = |count| Some(Duration::from_millis(count));
    for (text, time) in [
        ("", ms(500)),
        ("250", ms(250)),
        ("2s", ms(2000)),
        ("OFF", None),
    ] {
        assert_eq!(
            with("BRAID_PATH_TIMEOUT", text).path_timeout,
            time,
            "{text:?}"
        );
    }
    for (text, time) in [("", None), ("0", ms(0)), ("0s", ms(0)), ("30", ms(30_000))] {
        assert_eq!(
            with("BRAID_FALLBACK_LIMIT", text).fallback_limit,
            time,
            "{text:?}"
        );
    }
}

#[test]
fn by_default_a_peer_gets_as_long_as_under_nccl() {
    let unset = Settings::from_pairs(&[]).unwrap();
    assert_eq!(unset.peer_timeout(false).as_secs(), 930);
    assert_eq!(unset.peer_timeout(true).as_secs(), 120);
    let on_rdma = |exponent| with("NCCL_IB_TIMEOUT", exponent).peer_timeout(true);
    assert_eq!(on_rdma("23").as_secs(), 274);
    assert_eq!(on_rdma("0"), NEVER);
    assert_eq!(with("BRAID_PEER_TIMEOUT", "off").peer_timeout(false), NEVER);
    assert_eq!(unset.listen_timeout(), NEVER);
    assert_eq!(
        with("BRAID_PEER_TIMEOUT", "2s").listen_timeout().as_secs(),
        2
    );
}

#[test]
fn a_malformed_value_names_the_variable_the_value_and_the_forms() {
    let too_many = vec!["a"; 33].join(",");
    for (name, value, hint) in [
        ("NCCL_IB_TC", "256", "0 to 255"),
        ("NCCL_IB_TC", "12x", "integer"),
        ("NCCL_IB_TC", "089", "integer"),
        ("NCCL_IB_TC", "0x-1", "integer"),
        ("NCCL_IB_DISABLE", "yes", "0 or 1"),
        ("NCCL_IB_HCA", "mlx5_0:one", "PORT"),
        ("NCCL_IB_HCA", "mlx5_0:1:2:3:4", "PLANE"),
        ("NCCL_IB_HCA", &too_many, "32 entries"),
        ("NCCL_IB_ADDR_RANGE", "192.0.2.0/33", "PREFIX"),
        ("NCCL_SOCKET_FAMILY", "ipv4", "AF_INET6"),
        ("BRAID_TRANSPORTS", "tcp,udp", "verbs, tcp"),
        ("BRAID_GPU_DIRECT", "maybe", "auto, on or off"),
        ("BRAID_PEER_TIMEOUT", "0", "500ms"),
        ("BRAID_PEER_TIMEOUT", "-1s", "500ms"),
        ("BRAID_PEER_TIMEOUT", "inf", "500ms"),
        ("BRAID_PATH_TIMEOUT", "0", "off, or"),
        ("BRAID_PATH_TIMEOUT", "0.5", "milliseconds"),
        ("BRAID_PATH_TIMEOUT", "-5ms", "500ms"),
        ("BRAID_PATH_TIMEOUT", "never", "off, or"),
        ("BRAID_PATH_TIMEOUT", "500us", "500ms"),
        ("BRAID_FALLBACK_LIMIT", "off", "0, or"),
        ("BRAID_FALLBACK_LIMIT", "-2s", "0, or"),
        ("BRAID_FALLBACK_LIMIT", "0.1ms", "from 1ms"),
        ("BRAID_FALLBACK_LIMIT", "9000h", "to a year"),
        ("BRAID_FALLBACK_LIMIT", "1e400", "0, or"),
        ("NCCL_IB_MERGE_NICS", "no", "0 or 1"),
        ("BRAID_PORTS", "9-8", "FIRST-LAST"),
    ] {
        let error = Settings::from_pairs(&[(name, value)])
            .unwrap_err()
            .to_string();
        assert!(
            [name, value, hint].iter().all(|part| error.contains(part)),
            "{error}"
        );
    }
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    for pairs in [
        &[("BRAID_TRANSPORTS", "cuda-ipc")][..],
        &[("BRAID_TRANSPORTS", "verbs"), ("NCCL_IB_DISABLE", "1")],
        &[
            ("NCCL_IB_ADDR_RANGE", "192.0.2.0/24"),
            ("NCCL_IB_ADDR_FAMILY", "AF_INET6"),
        ],
    ] {
        let error = Settings::from_pairs(pairs).unwrap_err().to_string();
        assert!(
            pairs.iter().all(|(name, _)| error.contains(name)),
            "{error}"
        );
    }
}

#[test]
fn lists_match_as_in_nccl() {
    let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("irdma0", 1)];
    for (list, admitted) in [
        ("mlx5_1", [true, true, true, false]),
        ("=mlx5_1", [true, true, false, false]),
        ("^mlx5_1", [false, false, false, true]),
        ("^=mlx5_1:2,irdma0", [true, false, true, false]),
        ("mlx5:1,,irdma:", [true, false, true, true]),
        ("=", [true; 4]),
    ] {
        let filter = with("NCCL_IB_HCA", list).ib_hca.unwrap();
        assert_eq!(
            ports.map(|(name, port)| filter.admit(name, Some(port)).is_some()),
            admitted,
            "{list}"
        );
    }
    let placed = with("NCCL_IB_HCA", "mlx5_0::0:3").ib_hca.unwrap();
    assert_eq!(
        placed.admit("mlx5_0", Some(2)),
        Some(Placement {
            rail: Some(0),
            plane: Some(3)
        })
    );
    assert!(with("NCCL_SOCKET_IFNAME", "e").socket_interfaces.is_none());
}
