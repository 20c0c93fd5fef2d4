//! Connects to a listener, and waits until the link has its first paths.

use std::sync::Arc;
use std::time::Instant;

use super::{SendLink, SendShared, Sending, State};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::link::{ConnectParams, LinkContext};
use crate::peer::Peer;
use crate::protocol::info::PeerInfo;
use crate::protocol::link::{NegotiatedParams, SendMachine};
use crate::protocol::message::Message;
use crate::protocol::route_table::{Preference, RouteConstraints};
use crate::protocol::tuning::Tuning;
use crate::runtime::{Countdown, until};

/// Opens a link to a listener, within the peer timeout.
pub async fn dial(
    context: Arc<LinkContext>,
    device: Arc<Device>,
    call: ConnectParams,
) -> Result<SendLink> {
    let connect_handle = &call.connect_handle;
    let mut countdown = Countdown::new(context.base.peer_timeout);
    let opened = async {
        loop {
            let peer = context.peer_table.peer(connect_handle.process)?;
            let was_known = peer.session.infos().is_some();
            match open_link(&context, &device, &call, &peer, &mut countdown).await {
                // The peer may have dropped a peer session that had long been silent.
                Err(_) if was_known && peer.session.gone().is_some() => {}
                outcome => return outcome,
            }
        }
    };
    opened
        .await
        .map_err(|error| match connect_handle.addresses.first() {
            Some(address) => error.context(format_args!("connecting to {address}")),
            None => error,
        })
}

async fn open_link(
    context: &Arc<LinkContext>,
    device: &Arc<Device>,
    call: &ConnectParams,
    peer: &Arc<Peer>,
    countdown: &mut Countdown,
) -> Result<SendLink> {
    let session = &peer.session;
    let (connect_handle, transports) = (&call.connect_handle, call.transports);
    let (ours, theirs) = peer
        .handshake(connect_handle, session.timeout(countdown))
        .await?;
    let takes_gpu_memory = [device.takes_gpu_memory(), connect_handle.takes_gpu_memory];
    let mut params = NegotiatedParams::of(&ours, &theirs);
    params.may_use_cuda_ipc &= takes_gpu_memory == [true; 2];
    let shares_a_transport = params.has_transport();
    params.keep_to(transports);
    let constraints = RouteConstraints {
        from: device.nics(),
        to: connect_handle.nics,
        standbys: [device.affinity.standbys, connect_handle.standbys],
        avoided: Default::default(),
        is_pinned: call.is_pinned,
        takes_rdma: transports.verbs,
        takes_tcp: params.may_use_tcp,
        class: call.traffic_class.unwrap_or(0),
        shared_memory: match takes_gpu_memory.contains(&true) {
            _ if !params.may_stay_local() => Preference::Never,
            true => Preference::AfterRdma,
            false => Preference::First,
        },
    };
    let config = context.config(session, params);
    let (limit, steering) = (countdown.clone(), context.steering.clone());
    let machine = SendMachine::new(Instant::now(), config, constraints, limit, steering);
    let shared = SendShared { peer: peer.clone() };
    let (context, device) = (context.clone(), device.clone());
    let (id, role) = (peer.next_number(), Sending::default());
    let mut link = SendLink::new(context, device, session, id, machine, role, shared)?;
    let core = link.core.clone();
    // The listener hears of us even if the link cannot be made, so that its accept fails too.
    let token = connect_handle.token;
    session.send(&Message::Open { link: id, token });
    if call.carries_collectives
        && let Err(error) =
            Tuning::check_agreement((&ours.host, ours.tuning), (&theirs.host, theirs.tuning))
    {
        core.with(|state| state.fail(error));
    } else if !shares_a_transport {
        core.with(|state| state.fail(no_common_transport(&ours, &theirs)));
    } else if !params.has_transport() {
        let error = Error::usage(format!(
            "the connection insists on {transports}, which the two ends do not share; choose \
             another transport, or none"
        ));
        core.with(|state| state.fail(error));
    }
    link.task = Some(core.spawn("migrating a link", core.clone().watch_routes()));
    let outcome = |state: &mut State| match state.link().cause() {
        _ if !state.stats.routes.is_empty() => Some(Ok(())),
        cause => cause.cloned().map(Err),
    };
    until(&core.changed, || core.with(outcome).flatten()).await?;
    Ok(link)
}

fn no_common_transport(sender: &PeerInfo, receiver: &PeerInfo) -> Error {
    let describe = |info: &PeerInfo| {
        let port = info.nics.iter().find(|nic| nic.fabric.is_rdma());
        match (port, info.allowed.tcp) {
            (Some(port), true) => format!("{:?} and TCP", port.fabric),
            (Some(port), false) => format!("only {:?}", port.fabric),
            (None, false) => "only shared memory".to_owned(),
            (None, true) => "only TCP".to_owned(),
        }
    };
    Error::usage(format!(
        "the two ends share no transport: the sender has {}, the receiver {}; give both a port on \
         one fabric, or allow TCP on both in BRAID_TRANSPORTS and BRAID_FALLBACK_LIMIT",
        describe(sender),
        describe(receiver)
    ))
}
