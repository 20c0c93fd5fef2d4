//! `makeVDevice`, from v9 on.

use nccl_plugin_host::{Net, abi};
use testkit::MIB;

use super::data::Stream;
use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    const LAX: &str = "NCCL's IB transport takes some of these";
    let with_the_slot = |case: Case| case.only_on(|target| target != Target::NcclSocket);
    let with_two_nics = |case: Case| case.nics(2).only_on(Target::on_mock);
    let fused = |name, is_fused: fn(&Rank) -> bool| {
        with_two_nics(Case::pair(move |rank| stream(rank, is_fused(rank))).named(name))
    };
    let cases = [
        with_the_slot(Case::alone(a_group_of_one_is_a_new_device)),
        with_the_slot(Case::alone(a_bad_group_is_refused_and_adds_nothing)).not_on_nccl(LAX),
        with_the_slot(Case::alone(virtual_devices_are_not_counted_after_a_reload))
            .not_on_nccl("NCCL's transports are never reloaded"),
        with_two_nics(Case::alone(a_fused_device_is_the_sum_of_its_members)),
        with_two_nics(Case::alone(fusing_can_be_turned_off)).with("NCCL_IB_MERGE_NICS", "0"),
        fused("both_ends_may_be_fused", |_| true),
        fused("only_the_sender_may_be_fused", |rank| !rank.receives),
        fused("only_the_receiver_may_be_fused", |rank| rank.receives),
    ];
    cases.map(|case| case.every_version_from(9)).into()
}

/// Checks that the new device is appended, and is counted.
fn fuse(net: &Net, members: &[i32]) -> i32 {
    let count = net.devices().unwrap();
    assert_eq!(net.make_v_device(members), Ok(count));
    assert_eq!(net.devices(), Ok(count + 1));
    assert_eq!(net.properties(count).unwrap().members.unwrap(), members);
    count
}

fn carry_between(net: &Net, from: i32, to: i32) {
    let link = Loopback::of(net.connect_to_self(from, to).unwrap(), MIB);
    link.carry(MIB, 1);
    link.finish(9, 2);
}

/// NCCL 2.24 to 2.26 make these, and then use no other.
fn a_group_of_one_is_a_new_device(rank: &Rank) {
    let net = rank.net();
    let fused = fuse(net, &[0]);
    let traits = |index| {
        let it = net.properties(index).unwrap();
        (it.speed, it.ptr_support, it.max_recvs, it.pci_path)
    };
    assert_eq!(traits(fused), traits(0));
    carry_between(net, fused, fused);
}

fn a_bad_group_is_refused_and_adds_nothing(rank: &Rank) {
    let net = rank.net();
    let fused = fuse(net, &[0]);
    // NCCL regroups after this code, and gives up after any other.
    for members in [&[][..], &[0, 0], &[fused], &[0, fused]] {
        expect_code(net.make_v_device(members), abi::INVALID_USAGE);
    }
    for members in [&[-1][..], &[fused + 1], &[0, i32::MAX]] {
        assert!(net.make_v_device(members).unwrap_err().code().is_some());
    }
    assert_eq!(net.devices(), Ok(fused + 1));
}

/// After a reload the host takes all that `devices` counts for physical, or, from 2.24 to 2.27, goes
/// on with the numbers that it had.
fn virtual_devices_are_not_counted_after_a_reload(rank: &Rank) {
    let plugin = rank.load();
    let first = plugin.init().unwrap();
    let fused = fuse(&first, &[0]);
    if rank.version >= 11 {
        let second = plugin.init().unwrap();
        first.finalize().unwrap();
        carry_between(&second, fused, fused);
        second.finalize().unwrap();
    }
    let reloaded = plugin.init().unwrap();
    assert_eq!(reloaded.devices(), Ok(fused));
    match rank.version {
        11.. => assert!(reloaded.properties(fused).is_err()),
        _ => carry_between(&reloaded, fused, fused),
    }
    assert_eq!(fuse(&reloaded, &[0]), fused);
    reloaded.finalize().unwrap();
}

fn a_fused_device_is_the_sum_of_its_members(rank: &Rank) {
    let net = rank.net();
    let fused = fuse(net, &[0, 1]);
    let [one, other, both] = [0, 1, fused].map(|index| net.properties(index).unwrap());
    assert!(both.name != one.name && both.name != other.name);
    assert!((1..255).contains(&both.name.len()));
    assert_eq!(both.speed, one.speed + other.speed);
    assert_eq!((one.members, other.members), (Some(vec![0]), Some(vec![1])));
    carry_between(net, fused, fused);
}

fn fusing_can_be_turned_off(rank: &Rank) {
    let net = rank.net();
    expect_code(net.make_v_device(&[0, 1]), abi::INVALID_USAGE);
    assert_eq!(fuse(net, &[1]), 2);
}

fn stream(rank: &Rank, is_fused: bool) {
    if is_fused {
        rank.use_device(fuse(rank.net(), &[0, 1]));
    }
    let stream = Stream {
        count: 100,
        largest: 2 * MIB,
    };
    stream.carry(rank);
}
