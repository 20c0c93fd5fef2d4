//! Calls that must fail, with the right result.

use nccl_plugin_host::{Buffer, Result, Slice, abi};
use testkit::{KIB, MIB, try_until, until};

use crate::case::Case;
use crate::endpoint::{BLANK, Loopback, Sender, expect_blank};
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let oversize = [
        Case::pair(|rank| send_one_byte_too_many(rank, 100))
            .named("a_small_send_larger_than_its_receive_fails")
            .every_version(),
        Case::pair(|rank| send_one_byte_too_many(rank, MIB))
            .named("a_large_send_larger_than_its_receive_fails"),
    ];
    let oversize = oversize.map(|case| case.not_on(Target::is_nccl_ib, "it truncates silently"));
    let arguments = [
        Case::alone(an_unknown_device_is_an_invalid_argument)
            .every_version()
            .not_on_gpu(),
        Case::alone(impossible_requests_are_invalid_arguments)
            .every_version()
            .needs_no_cuda_ipc_proof(),
    ];
    let arguments = arguments.map(|case| case.not_on_nccl("NCCL's transports trust NCCL"));
    let gpu = Case::alone(gpu_memory_on_tcp_is_invalid_usage).only_on(Target::is_braid_tcp);
    oversize.into_iter().chain(arguments).chain([gpu]).collect()
}

fn send_one_byte_too_many(rank: &Rank, capacity: usize) {
    rank.link(
        capacity + KIB,
        |sender| {
            sender.send(capacity, 0);
            let message = sender.message(0..capacity + 1, 1);
            if rank.target.is_braid() {
                expect_code(send_until_error(sender, message), abi::INVALID_USAGE);
            } else {
                // NCCL's Socket transport tells the receiver only, and writes when tested.
                let mut request = sender.post(message);
                sender.comm.test(&mut request).unwrap();
            }
        },
        |receiver| {
            receiver.buffer.fill(0..capacity + KIB, BLANK);
            let target = [receiver.region.slice(0..capacity)];
            assert_eq!(receiver.wait(receiver.post(&target)), [capacity]);
            let outcome = try_until("irecv", || receiver.comm.irecv(&target))
                .and_then(|mut request| try_until("an error", || receiver.comm.test(&mut request)));
            expect_code(outcome, abi::INVALID_USAGE);
            expect_blank(&receiver.buffer, capacity..capacity + KIB);
        },
    );
}

/// A small send may complete before its receive is known, and then a later call fails.
pub fn send_until_error(sender: &Sender, message: Slice<'_>) -> Result<()> {
    let mut pending = None;
    Err(until("an error", || match &mut pending {
        None => sender.comm.isend(message).map(|r| pending = r).err(),
        Some(request) => match sender.comm.test(request) {
            Ok(Some(_)) => pending.take().and(None),
            outcome => outcome.err(),
        },
    }))
}

fn an_unknown_device_is_an_invalid_argument(rank: &Rank) {
    let net = rank.net();
    let (listener, handle) = net.listen(0).unwrap();
    for device in [-1, net.devices().unwrap(), i32::MAX] {
        expect_code(net.properties(device), abi::INVALID_ARGUMENT);
        expect_code(net.listen(device), abi::INVALID_ARGUMENT);
        expect_code(net.connect(device, &handle).poll(), abi::INVALID_ARGUMENT);
    }
    listener.close().unwrap();
}

fn impossible_requests_are_invalid_arguments(rank: &Rank) {
    let beyond = |buffer: &Buffer, mhandle, offset, len| {
        // SAFETY: the plugin must refuse it.
        unsafe { Slice::from_raw(buffer.as_ptr().wrapping_offset(offset), len, mhandle) }
    };
    let on_new_link = |call: &dyn Fn(&Loopback) -> Result<_>| {
        let link = Loopback::new(rank.net(), 4 * KIB);
        expect_code(call(&link), abi::INVALID_ARGUMENT);
        link.close();
    };
    let too_long = abi::MAX_MESSAGE_BYTES + 1;
    for (offset, len) in [(0, too_long), (0, 4 * KIB + 1), (4096, 1), (-1, 2)] {
        on_new_link(&|Loopback { sender: end, .. }| {
            let message = beyond(&end.buffer, end.region.mhandle(), offset, len);
            end.comm.isend(message)
        });
        on_new_link(&|Loopback { receiver: end, .. }| {
            let target = beyond(&end.buffer, end.region.mhandle(), offset, len);
            end.comm.irecv(&[target])
        });
    }
    for count in [0, 9] {
        on_new_link(&|Loopback { receiver: end, .. }| {
            end.comm.irecv(&vec![end.region.all(); count])
        });
    }
}

fn gpu_memory_on_tcp_is_invalid_usage(rank: &Rank) {
    let link = Loopback::new(rank.net(), KIB);
    let buffer = Buffer::new(KIB);
    for comm in [&*link.sender.comm, &*link.receiver.comm] {
        // SAFETY: the buffer outlives the comm.
        let outcome = unsafe { comm.reg_mr(buffer.as_ptr(), KIB, abi::PTR_CUDA) };
        expect_code(outcome, abi::INVALID_USAGE);
    }
    link.finish(KIB, 1);
}

#[track_caller]
pub fn expect_code<T>(outcome: Result<T>, code: abi::NcclResult) {
    match outcome {
        Ok(_) => panic!("the call succeeded, and should have returned {code}"),
        Err(error) => assert_eq!(error.code(), Some(code), "{error}"),
    }
}
