use std::fmt::Write;

use super::*;

pub(super) fn review(pairs: &[(&str, &str)]) -> (Settings, Diagnostics) {
    Settings::review(|name| Some(pairs.iter().find(|pair| pair.0 == name)?.1.into()))
}

/// The settings that the value gives, and the one warning, which must name the variable.
#[track_caller]
fn warned(name: &str, value: &str) -> (Settings, String) {
    let (settings, mut diagnostics) = review(&[(name, value)]);
    assert!(diagnostics.errors.is_empty(), "{name}={value}");
    assert_eq!(diagnostics.warnings.len(), 1, "{name}={value}");
    let warning = diagnostics.warnings.remove(0);
    assert!(warning.starts_with(name), "{warning}");
    (settings, warning)
}

/// Formats all the settings, so that two outcomes can be compared.
fn outcome(name: &str, value: &str) -> String {
    format!("{:?}", with(name, value))
}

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
        (".5s", 500),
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
    assert_eq!(on_rdma("31").as_secs(), 70_368);
    for endless in ["0", "32", "50", "276", "-1"] {
        assert_eq!(on_rdma(endless), NEVER, "{endless}");
    }
    assert_eq!(with("BRAID_PEER_TIMEOUT", "off").peer_timeout(false), NEVER);
    assert_eq!(unset.listen_timeout(), NEVER);
    assert_eq!(
        with("BRAID_PEER_TIMEOUT", "2s").listen_timeout().as_secs(),
        2
    );
}

#[test]
fn a_malformed_value_names_the_variable_the_value_and_the_forms() {
    for (name, value, hint) in [
        ("BRAID_TRANSPORTS", "tcp,udp", "verbs, tcp"),
        ("BRAID_GPU_DIRECT", "maybe", "auto, on or off"),
        ("BRAID_PEER_TIMEOUT", "0", "500ms"),
        ("BRAID_PEER_TIMEOUT", "-1s", "500ms"),
        ("BRAID_PEER_TIMEOUT", "yes", "500ms"),
        ("BRAID_PATH_TIMEOUT", "0", "off, or"),
        ("BRAID_PATH_TIMEOUT", "0.5", "milliseconds"),
        ("BRAID_PATH_TIMEOUT", "-5ms", "500ms"),
        ("BRAID_PATH_TIMEOUT", "soon", "off, or"),
        ("BRAID_PATH_TIMEOUT", "500us", "500ms"),
        ("BRAID_FALLBACK_LIMIT", "off", "0, or"),
        ("BRAID_FALLBACK_LIMIT", "-2s", "0, or"),
        ("BRAID_FALLBACK_LIMIT", "0.1ms", "from 1ms"),
        ("BRAID_FALLBACK_LIMIT", "9000h", "to a year"),
        ("BRAID_FALLBACK_LIMIT", "1e400", "0, or"),
        ("BRAID_TRACE", "true", "directory"),
        ("BRAID_TRACE_LIMIT", "64", "1M to 64G"),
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

#[test]
fn our_variables_take_the_spellings_that_people_type() {
    let spellings: [(&str, &str, &[&str]); 12] = [
        ("BRAID_GPU_DIRECT", "on", &["true", "YES", " On\r", "'1'"]),
        ("BRAID_GPU_DIRECT", "off", &["False", "no", "\"0\""]),
        ("BRAID_TRANSPORTS", "tcp", &["TCP,", "\"tcp\"", " tcp ;"]),
        (
            "BRAID_TRANSPORTS",
            "shm,cuda-ipc",
            &["shm, CUDA_IPC,", "shm cudaipc", "'shm','cuda-ipc'"],
        ),
        ("BRAID_TRANSPORTS", "", &[" ", "\"\""]),
        (
            "BRAID_PEER_TIMEOUT",
            "90s",
            &["90sec", "90 Seconds", "1.5M", "1m 30s", "'90'"],
        ),
        (
            "BRAID_PEER_TIMEOUT",
            "off",
            &["OFF", "no", "false", "never"],
        ),
        ("BRAID_PATH_TIMEOUT", "1s", &["1sec", "1000", "1000 MS"]),
        ("BRAID_PORTS", "7000-7009", &["7000 - 7009,", "7000:7009"]),
        ("BRAID_TRACE", "", &["off", "0", "No"]),
        ("BRAID_TRACE", "/tmp/a b", &["\"/tmp/a b\"\r"]),
        (
            "BRAID_TRACE_LIMIT",
            "1536M",
            &["1.5g", "1536 MiB", "1536Mi"],
        ),
    ];
    for (name, plain, others) in spellings {
        for other in others {
            assert_eq!(outcome(name, other), outcome(name, plain), "{name}={other}");
        }
    }
}

#[test]
fn no_value_of_an_nccl_variable_is_an_error() {
    use std::os::unix::ffi::OsStringExt;
    let texts = [
        "true",
        "-1",
        "-7",
        "256",
        "4M",
        "0x",
        "089",
        "1.5",
        "\"1\"",
        " ",
        ",",
        "^",
        ":::",
        "/",
        "4294967296",
        "-9223372036854775808",
        "99999999999999999999",
        "é1",
        "1é",
    ];
    let values = texts.map(OsString::from).into_iter();
    for value in values.chain([OsString::from_vec(b"\xff1".into())]) {
        let lookup = |name: &str| (!name.starts_with("BRAID_")).then(|| value.clone());
        let (settings, diagnostics) = Settings::review(lookup);
        assert!(diagnostics.errors.is_empty(), "{value:?}");
        assert!(settings.peer_timeout(true).as_secs() >= 120, "{value:?}");
    }
}

#[test]
fn an_odd_value_does_what_it_does_in_nccl_and_is_explained() {
    for (name, value, same_as, advice) in [
        ("NCCL_IB_DISABLE", "true", "0", "0 is used; write 0 or 1"),
        ("NCCL_IB_MERGE_NICS", "no", "1", "1 is used; write 0 or 1"),
        ("NCCL_NET_OPTIONAL_RECV_COMPLETION", "on", "0", "0 is used"),
        ("NCCL_SHM_DISABLE", "2", "0", "0 is used"),
        ("NCCL_IB_TIMEOUT", "50", "0", "0 to 31"),
        ("NCCL_IB_TIMEOUT", "020", "16", "leading 0"),
        ("NCCL_IB_TIMEOUT", "\"22\"", "20", "without quotes"),
        ("NCCL_IB_TIMEOUT", "99999999999999999999", "20", "ignored"),
        ("NCCL_IB_RETRY_CNT", "13", "7", "7 is used"),
        ("NCCL_IB_TC", "362", "106", "106 is used"),
        ("NCCL_IB_TC", "-2", "254", "0 to 255"),
        ("NCCL_IB_SL", "19", "3", "3 is used"),
        ("NCCL_IB_PKEY", "65537", "1", "1 is used"),
        ("NCCL_IB_GID_INDEX", "-3", "-1", "-1 is used"),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "3", "0", "0 is used"),
        ("NCCL_IB_ADDR_RANGE", "192.0.2.0/33", "", "PREFIX"),
        (
            "NCCL_IB_ADDR_RANGE",
            "192.0.2.0/24,::/0",
            "192.0.2.0/24",
            "write one",
        ),
        ("NCCL_IB_ADDR_RANGE", "2001:db8::/32", "", "=AF_INET6"),
        ("NCCL_SOCKET_FAMILY", "IPv4", "", "AF_INET or AF_INET6"),
        ("NCCL_SOCKET_IFNAME", "e", "", "2 characters"),
        ("NCCL_SOCKET_SNDBUF", "4M", "4", "nothing after the digits"),
        ("NCCL_SOCKET_RCVBUF", "2147483648", "-1", "-1 is used"),
        ("NCCL_SOCKET_NTHREADS", "-1", "0", "0 is used"),
        ("NCCL_SOCKET_RETRY_CNT", "-1", "2147483647", "is used"),
    ] {
        let (settings, warning) = warned(name, value);
        assert_eq!(format!("{settings:?}"), outcome(name, same_as), "{warning}");
        assert!(warning.contains(advice), "{warning}");
    }
}

#[test]
fn a_value_that_does_what_it_seems_to_draws_no_warning() {
    for pair in [
        ("NCCL_IB_DISABLE", "false"),
        ("NCCL_IB_DISABLE", "2"),
        ("NCCL_IB_MERGE_NICS", "TRUE"),
        ("NCCL_IB_TIMEOUT", "\"20\""),
        ("NCCL_IB_TC", "106 # lossless"),
        ("NCCL_IB_TC", "0x6a\r"),
        ("NCCL_IB_SL", "03"),
        ("NCCL_IB_HCA", "^=mlx5_0:1,mlx5_1::0:-1,"),
        ("NCCL_SOCKET_IFNAME", "eth0.100,br-lan,eth1:0"),
    ] {
        assert_eq!(review(&[pair]).1.warnings, [""; 0], "{pair:?}");
    }
}

#[test]
fn an_odd_list_matches_as_in_nccl_and_is_explained() {
    let too_many = "a,".repeat(31) + "mlx5_0,mlx5_1";
    for (list, admitted, advice) in [
        ("\"mlx5_0:1,mlx5_1:1\"", [false, true], "remove the quotes"),
        ("mlx5_0, mlx5_1", [true, false], "a comma and nothing else"),
        ("^mlx5_0,^mlx5_1", [false, true], "before the whole list"),
        ("mlx5_0:one,mlx5_1", [false, true], "write a number"),
        (&too_many, [true, false], "from \"mlx5_1\" on are ignored"),
    ] {
        let (settings, warning) = warned("NCCL_IB_HCA", list);
        let filter = settings.ib_hca.unwrap();
        let admits = |name| filter.admit(name, Some(1)).is_some();
        assert_eq!(["mlx5_0", "mlx5_1"].map(admits), admitted, "{list}");
        assert!(warning.contains(advice), "{warning}");
    }
    let (settings, _) = warned("NCCL_SOCKET_IFNAME", &("a,".repeat(15) + "eth0,eth1"));
    let filter = settings.socket_interfaces.unwrap();
    assert!(filter.admit("eth0", None).is_some() && filter.admit("eth1", None).is_none());
}
