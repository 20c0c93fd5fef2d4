//! Fuzzes the parsers of frames, the handshake and control messages.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Verdicts, about, fuzz, mutate};
use crate::control_channel::{ControlChannel, Cursor, HEADER_BYTES, MAX_PACKET_BYTES};
use crate::error::{Error, Fault};
use crate::frame::{FRAME_BYTES, Frame};
use crate::handshake::{
    self, ConnectHandle, Hello, ListenerToken, PREAMBLE_BYTES, Purpose, Refusal, Reply, Side,
};
use crate::info::Fabric;
use crate::message::*;
use crate::migration::{Commit, Confirmed, EagerMessage, RecvWatermark, Resume};
use crate::route::{Route, RouteEnd};
use crate::tests::hosts::{ip, railed};
use crate::tests::random::Random;
use crate::{BLOCK_BYTES, Chunk, EAGER_LIMIT, EagerHeader, Grant, Target};

const TOKEN: ListenerToken = ListenerToken {
    id: 300,
    token: [7; 16],
};
/// The most that a peer can make us hold for one message.
const MESSAGE_LIMIT: usize = 129 << 20;

#[test]
fn a_frame_decodes_only_from_its_own_encoding() {
    let frames = [
        Frame::Eager(EagerHeader {
            number: 4,
            tag: -1,
            len: EAGER_LIMIT as u32,
            first_slot: 9,
            is_bulk: false,
            is_granted: true,
        }),
        Frame::Chunk(Chunk {
            slot: 3,
            offset: 256,
            len: 70_000,
            last: true,
        }),
        Frame::Grant(Grant::default()),
        Frame::Ack { path: 1, chunks: 5 },
        Frame::Credit { released: 64 },
        Frame::GrantsPaused,
        Frame::GrantRequest,
        Frame::RecvWatermark(Default::default()),
    ];
    fuzz(|random, verdicts| {
        let mut bytes = random.pick(&frames).encode().to_vec();
        mutate(&mut bytes, random);
        bytes.resize(FRAME_BYTES, 0);
        let decoded = Frame::decode(bytes[..].try_into().unwrap());
        let decoded = decoded.inspect_err(|error| assert_eq!(error.fault(), Fault::Remote));
        if let Some(frame) = verdicts.count(decoded) {
            assert_eq!(frame.encode()[..], bytes);
            if let Frame::Eager(EagerHeader { len, is_bulk, .. }) = frame {
                assert!(len as usize <= if is_bulk { BLOCK_BYTES } else { EAGER_LIMIT });
            }
        }
    });
}

#[test]
fn a_damaged_hello_is_refused_or_read() {
    let purposes = [
        Purpose::ControlPath(None),
        Purpose::ControlPath(Some(([1; 8], TOKEN))),
        Purpose::Probe {
            is_patient: true,
            route: route(),
            bytes: 3000,
        },
        Purpose::Join {
            link: 4,
            epoch: 2,
            path: Some(1),
        },
        Purpose::ExitWatch,
        Purpose::ConnectProbe(Side::Receiving, Vec::new()),
    ];
    let hellos = purposes.map(|purpose| Hello {
        secret: [9; 16],
        purpose,
    });
    fuzz(|random, verdicts| _ = damaged(&hellos, random, verdicts));
}

#[test]
fn a_damaged_reply_puts_no_control_character_in_a_log() {
    let replies = [Reply::Welcome, Reply::Stranger, Reply::Refused(refusal())];
    fuzz(|random, verdicts| {
        if let Some(Reply::Refused(refusal)) = damaged(&replies, random, verdicts) {
            assert!(!Error::from(refusal).to_string().contains(char::is_control));
        }
    });
}

#[test]
fn a_damaged_connect_handle_is_refused_or_read() {
    let connect_handles = [ConnectHandle {
        standbys: crate::standby::Standbys::ranked_by([(1, 0), (31, 1)]),
        process: [1; 8],
        token: TOKEN,
        nics: [0, 47].into_iter().collect(),
        takes_gpu_memory: true,
        addresses: vec![(ip("10.0.0.1"), 7000).into(), (ip("fe80::1"), 7001).into()],
    }];
    fuzz(|random, verdicts| _ = damaged(&connect_handles, random, verdicts));
}

#[test]
fn a_handshake_names_what_is_wrong_with_it() {
    let error = |bytes: &[u8]| handshake::decode::<Hello>(bytes).unwrap_err().to_string();
    let mut bytes = handshake::encode(&7u8);
    assert!(error(&bytes).contains("malformed"));
    assert!(error(&bytes[..8]).contains("cut short"));
    bytes[7] = 0xff;
    assert!(error(&bytes).contains("a set-up message of 65281 bytes"));
    bytes[4] = 99;
    assert!(error(&bytes).contains("wire version 99 and this rank"));
    assert!(error(b"GET / HTTP/1.1").contains("not Braid"));
}

#[test]
fn damaged_control_channel_is_refused_or_read_and_never_piles_up() {
    let bodies = messages().map(|message| postcard::to_stdvec(&message).unwrap());
    fuzz(|random, verdicts| {
        let mut stream = Vec::new();
        for _ in 0..random.within(1..=6) {
            let mut body = bodies[random.below(bodies.len())].clone();
            if random.one_in(3) {
                mutate(&mut body, random);
            }
            stream.extend((about(body.len() as u64, random) as u32).to_le_bytes());
            stream.extend(body);
        }
        let mut control_channel = ControlChannel::default();
        control_channel.post(&Message::Heartbeat);
        let mut unread = Vec::new();
        for _ in 0..8 {
            let start = random.within(0..=stream.len().min(control_channel.received() as usize));
            let body = &stream[start..stream.len().min(start + random.below(400))];
            let acknowledged = random.within(0..=control_channel.posted() as usize) as u64;
            let mut packet = [
                &about(start as u64, random).to_le_bytes()[..],
                &about(acknowledged, random).to_le_bytes(),
                &(about(body.len() as u64, random) as u32).to_le_bytes(),
                body,
            ]
            .concat();
            if random.one_in(16) {
                mutate(&mut packet, random);
            }
            if absorb(&mut control_channel, &packet, &mut unread, verdicts).is_none() {
                break;
            }
            assert!(control_channel.acknowledged() <= control_channel.posted());
            let reply = control_channel.packet(&mut Cursor::default(), MAX_PACKET_BYTES);
            assert_eq!(
                (reply.len() - HEADER_BYTES) as u64,
                control_channel.posted() - control_channel.acknowledged()
            );
        }
    });
}

/// Feeds one packet. `unread` mirrors the bytes that the channel must be holding. Returns `None` if
/// the peer session would end.
fn absorb(
    control_channel: &mut ControlChannel,
    packet: &[u8],
    unread: &mut Vec<u8>,
    verdicts: &mut Verdicts,
) -> Option<()> {
    let length_at = |bytes: &[u8], at: usize| {
        let field = bytes.get(at..)?.first_chunk()?;
        Some(u32::from_le_bytes(*field) as usize)
    };
    let before = control_channel.received();
    let Some(len) = control_channel.absorb(packet).ok()? else {
        let awaited = length_at(packet, HEADER_BYTES - 4).unwrap_or(0);
        assert!(
            awaited <= MAX_PACKET_BYTES,
            "it waits for a packet of {awaited} bytes"
        );
        return Some(());
    };
    unread.extend(&packet[len - (control_channel.received() - before) as usize..len]);
    while let Some(message) = control_channel.next_message().transpose() {
        let (message, len) = (verdicts.count(message)?, length_at(unread, 0).unwrap());
        assert!(
            postcard::to_stdvec(&message).unwrap().len() <= len,
            "{message:?}"
        );
        unread.drain(..4 + len);
    }
    if let Some(awaited) = length_at(unread, 0) {
        assert!(
            (unread.len() - 3..=MESSAGE_LIMIT).contains(&awaited),
            "it waits for {awaited} bytes"
        );
    }
    Some(())
}

/// Damages one of the `valid` values, and returns it if it still decodes.
fn damaged<T: Serialize + DeserializeOwned>(
    valid: &[T],
    random: &mut Random,
    verdicts: &mut Verdicts,
) -> Option<T> {
    let mut bytes = handshake::encode(&valid[random.below(valid.len())]);
    if random.one_in(4) {
        mutate(&mut bytes, random);
    } else {
        // With a true preamble the damage reaches the body's parser.
        let mut body = bytes.split_off(PREAMBLE_BYTES);
        mutate(&mut body, random);
        bytes.truncate(PREAMBLE_BYTES - 2);
        bytes.extend((body.len() as u16).to_le_bytes());
        bytes.extend(body);
    }
    let decoded = verdicts.count(handshake::decode::<T>(&bytes))?;
    assert!(
        handshake::encode(&decoded).len() <= bytes.len(),
        "it grew in decoding"
    );
    Some(decoded)
}

fn route() -> Route {
    Route {
        fabric: Fabric::RoCE,
        roce_v1: false,
        class: 0,
        from: RouteEnd {
            nic: None,
            ip: ip("10.0.0.1"),
        },
        to: RouteEnd {
            nic: Some(1),
            ip: ip("fe80::2"),
        },
    }
}

fn refusal() -> Refusal {
    (&Error::usage("the port is down, and 5 µs is too long")).into()
}

fn messages() -> [Message; 22] {
    let endpoint = RdmaEndpoint {
        lid: 3,
        mtu: 4096,
        queue_pairs: vec![QueuePairId {
            number: 77,
            first_packet: 5,
            flow_label: 9,
            ece: Some((1, 2)),
        }],
    };
    let offer = RdmaOffer {
        out_of_order: false,
        endpoint: endpoint.clone(),
        service_level: 0,
        traffic_class: 106,
        window: Window::default(),
    };
    let commit = Commit {
        next_slot: 9,
        confirmed: vec![(7, Confirmed::Whole), (8, Confirmed::Prefix(512))],
        eager: vec![EagerMessage {
            header: EagerHeader::default(),
            bytes: [1; 20][..].into(),
        }],
    };
    let acceptance = Acceptance {
        seen: RecvWatermark::default(),
        stages: true,
        wants_single_socket: true,
        endpoints: vec![endpoint],
    };
    let resume = Resume {
        open: vec![(8, Target::default())],
        released: 3,
    };
    let (number, route, link) = (1, route(), |message| Message::Link(5, message));
    [
        Message::PeerInfo(railed(1, 2)),
        Message::Heartbeat,
        Message::Probe {
            number,
            route,
            offer: offer.clone(),
            is_further: true,
        },
        Message::Probing {
            number,
            is_silent: true,
        },
        Message::Probed {
            number,
            answer: Ok(offer.clone()),
        },
        Message::Retire(route),
        Message::Open {
            link: 5,
            token: TOKEN,
        },
        link(LinkMessage::Propose(Proposal {
            maps: false,
            how: Default::default(),
            epoch: 2,
            routes: vec![route],
            offers: vec![offer],
        })),
        link(LinkMessage::Withdraw),
        link(LinkMessage::BlockedReason(Some(BlockedReason::PathDown))),
        link(LinkMessage::Commit(2, commit.clone())),
        link(LinkMessage::SenderClosed {
            error: Some(refusal()),
            commit: Some(commit),
            eager: 7,
        }),
        link(LinkMessage::AskWindow {
            keeps: 8,
            wants: 20,
        }),
        link(LinkMessage::Window(12)),
        link(LinkMessage::Credit(7)),
        link(LinkMessage::Answer(2, Ok(acceptance))),
        link(LinkMessage::Answer(2, Err(Reject::NeedsRdma(refusal())))),
        link(LinkMessage::Resume(2, resume)),
        link(LinkMessage::Report(
            2,
            Report::Stalled(Duration::from_millis(300)),
        )),
        link(LinkMessage::Report(2, Report::Broken(refusal()))),
        link(LinkMessage::Exiting(Default::default())),
        link(LinkMessage::ReceiverClosed {
            error: None,
            unfilled: vec![8, 9],
            eager: 3,
        }),
    ]
}
