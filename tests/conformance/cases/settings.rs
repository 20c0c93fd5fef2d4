//! Values that are not what a setting takes: ours fail `init`, and NCCL's only warn.

use nccl_plugin_host::{abi, log};
use testkit::KIB;

use super::life_cycle::use_once;
use super::misuse::expect_code;
use crate::case::Case;
use crate::process::set_variable;
use crate::rank::{Rank, logged};
use crate::target::Target;

/// A variable, a bad value, and part of the accepted forms.
const MALFORMED: [(&str, &str, &str); 7] = [
    ("BRAID_TRANSPORTS", "tcp,pigeon", "verbs"),
    ("BRAID_GPU_DIRECT", "maybe", "auto"),
    ("BRAID_GPU_DIRECT", "%s%s%n", "auto"),
    ("BRAID_PEER_TIMEOUT", "soon", "ms"),
    ("BRAID_PEER_TIMEOUT", "-3s", "ms"),
    ("BRAID_PORTS", "9000-8000", "FIRST-LAST"),
    ("BRAID_PORTS", "70000", "FIRST-LAST"),
];

/// NCCL runs with all of these.
const ODD: [(&str, &str); 11] = [
    ("NCCL_IB_TIMEOUT", "50"),
    ("NCCL_IB_DISABLE", "true"),
    ("NCCL_IB_TC", "362"),
    ("NCCL_IB_GID_INDEX", "first"),
    ("NCCL_IB_QPS_PER_CONNECTION", "2x"),
    ("NCCL_IB_HCA", "\"mlx5_9:1,mlx5_0:1\""),
    ("NCCL_SOCKET_FAMILY", "IPv4"),
    ("NCCL_SOCKET_SNDBUF", "4M"),
    ("NCCL_SOCKET_RCVBUF", "4M"),
    ("NCCL_SOCKET_NTHREADS", "2 threads"),
    (
        "NCCL_SOCKET_IFNAME",
        "=lo,x1,x2,x3,x4,x5,x6,x7,x8,x9,xa,xb,xc,xd,xe,xf,xg",
    ),
];

pub fn cases() -> Vec<Case> {
    let odd = Case::pair(values_that_nccl_runs_with_warn_once_and_carry_data).on([
        Target::Tcp,
        Target::NcclSocket,
        Target::VerbsMock,
    ]);
    vec![
        Case::alone(a_malformed_setting_fails_init_and_is_explained)
            .every_version()
            .on([Target::Tcp]),
        (ODD.into_iter()).fold(odd, |case, (name, value)| case.with(name, value)),
    ]
}

fn a_malformed_setting_fails_init_and_is_explained(rank: &Rank) {
    let plugin = rank.load();
    for (name, value, form) in MALFORMED {
        let usual = std::env::var(name).ok();
        set_variable(name, Some(value));
        expect_code(plugin.init(), abi::INVALID_USAGE);
        let explained = log::take().iter().any(|line| {
            let complete = [name, value, form]
                .iter()
                .all(|part| line.text.contains(part));
            complete && line.level == abi::LOG_WARN
        });
        assert!(explained, "no warning names {name}, {value} and {form}");
        set_variable(name, usual.as_deref());
    }
    use_once(rank.net(), 1);
}

fn values_that_nccl_runs_with_warn_once_and_carry_data(rank: &Rank) {
    rank.load().init().unwrap().finalize().unwrap();
    rank.carry(100 * KIB);
    for (name, value) in ODD.into_iter().filter(|_| rank.target.is_braid()) {
        let lines = logged(&format!("{name}={value:?}"));
        assert!(
            matches!(&lines[..], [only] if only.level == abi::LOG_WARN),
            "{name}: {lines:?}"
        );
    }
}
