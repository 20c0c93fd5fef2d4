//! Takes the calls at one address, and hands each to the peer session or link that it names.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hello::{self, TCP_PATIENCE, interrupted};
use super::shortage::{SpareDescriptor, is_shortage};
use super::{PeerSession, PeerTable};
use crate::error::{Error, Result};
use crate::protocol::handshake::{Hello, MAX_PROBE_BYTES, Purpose, Reply, Side};
use crate::protocol::route::Route;
use crate::runtime::{Stream, Task};
use crate::sys::staging::{Export, ExportInfo};
use crate::transport::shm::Channel;
use crate::transport::stream::Pipe;

/// Callers that have not yet shown a secret. Beyond this, the one that has waited longest goes.
const MAX_UNKNOWN_CALLERS: usize = 256;
const MIN_WAIT_FOR_HELLO: Duration = Duration::from_millis(100);
const MAX_WAIT_FOR_HELLO: Duration = Duration::from_secs(10);

pub fn accept_connections(
    listening: Stream,
    peer_table: Arc<PeerTable>,
) -> impl Future<Output = ()> {
    // At once: by the time that the task runs, the caller may have used up the descriptors.
    accept_loop(listening, SpareDescriptor::new(), peer_table)
}

async fn accept_loop(
    mut listening: Stream,
    mut spare: SpareDescriptor,
    peer_table: Arc<PeerTable>,
) {
    let runtime = &peer_table.context.runtime;
    let mut unknown = VecDeque::<(Instant, Task<()>)>::new();
    let mut troubled = false;
    loop {
        match listening
            .accept()
            .await
            .and_then(|socket| Stream::new(runtime, socket))
        {
            Ok(stream) => {
                troubled = false;
                spare.renew();
                // Its wait in the kernel's queue counts, so a crowd holds others up only once.
                let wait = MIN_WAIT_FOR_HELLO.saturating_sub(stream.socket().silence());
                unknown.push_back((
                    Instant::now() + wait,
                    runtime.spawn(answer(stream, peer_table.clone())),
                ));
            }
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            // Strangers make room before anybody is turned away.
            Err(cause) if is_shortage(&cause) && !unknown.is_empty() => {
                if let Some((deadline, answering)) = unknown.pop_front() {
                    runtime.before(deadline, answering).await;
                }
            }
            Err(cause) => {
                let is_short = is_shortage(&cause);
                let error = Error::os("accept a connection", cause);
                let outcome = match is_short {
                    true => spare.refuse_next(&listening, &peer_table, &error).await,
                    false => Err(io::ErrorKind::Other.into()),
                };
                match outcome {
                    // The kernel looks for a descriptor before it looks for a caller.
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                        listening.edge().await;
                        continue;
                    }
                    Err(_) => runtime.sleep(MIN_WAIT_FOR_HELLO).await,
                    Ok(()) => {}
                }
                if !std::mem::replace(&mut troubled, true) {
                    log::warn!("{error}");
                }
            }
        }
        // Lets the new caller speak, and keeps a flood from starving the other tasks.
        futures_lite::future::yield_now().await;
        unknown.retain(|(_, task)| !task.is_finished());
        if unknown.len() > MAX_UNKNOWN_CALLERS
            && let Some((deadline, _cancelled)) = unknown.pop_front()
        {
            runtime.sleep_until(deadline).await;
        }
    }
}

async fn answer(mut stream: Stream, peer_table: Arc<PeerTable>) {
    let runtime = &peer_table.context.runtime;
    let hello = runtime
        .within(MAX_WAIT_FOR_HELLO, hello::read(&mut stream))
        .await;
    let Hello { secret, purpose } = match hello {
        Some(Ok(hello)) => hello,
        // Our preamble lets another release name the mismatch.
        Some(Err(_)) => return drop(hello::write(&mut stream, &Reply::Stranger).await),
        None => return,
    };
    let side = match purpose {
        Purpose::ConnectProbe(side, _) => side,
        _ => Side::Receiving,
    };
    let session = match (peer_table.session(secret, side), &purpose) {
        (Some(session), _) => Ok(session),
        (None, &Purpose::ControlPath(Some((process, token))))
            if process == peer_table.context.process =>
        {
            let guest = peer_table.accept_session(secret, token);
            guest.map_err(|error| Reply::Refused((&error).into()))
        }
        (None, _) => Err(Reply::Stranger),
    };
    match session {
        // It is no longer a stranger, whose call a crowd could cut short.
        Ok(session) => runtime.spawn(serve(stream, session, purpose)).detach(),
        Err(reply) => _ = hello::write(&mut stream, &reply).await,
    }
}

/// The caller sees any failure for itself.
async fn serve(mut stream: Stream, session: Arc<PeerSession>, purpose: Purpose) -> Result<()> {
    match purpose {
        Purpose::ControlPath(_) => {
            let welcomed = hello::write(&mut stream, &Reply::Welcome).await;
            // Even a dead one, whose loss starts the end of a peer session that came to nothing.
            session
                .attach_stream(stream.into_socket(), None)
                .and(welcomed)
        }
        Purpose::Probe {
            route,
            bytes,
            is_patient,
        } => {
            let limit = if is_patient {
                TCP_PATIENCE
            } else {
                MAX_WAIT_FOR_HELLO
            };
            let probed = answer_probe(stream, &session, route, bytes);
            let probed = session.context.runtime.within(limit, probed).await;
            probed.unwrap_or(Ok(()))
        }
        Purpose::Join { link, epoch, path } => {
            let channel = match stream.socket().is_local() {
                true => Some(take_channel(&mut stream, path.is_none()).await?),
                false => None,
            };
            if let Some(link) = session.link(link) {
                link.join(epoch, path, Pipe::new(stream.into_socket(), channel));
            }
            Ok(())
        }
        Purpose::Share { link, share } => {
            let export = take_export(&mut stream).await;
            let reply = match (export, session.link(link)) {
                (Ok(export), Some(link)) => {
                    link.offer(share, export);
                    Reply::Welcome
                }
                (Ok(_), None) => Reply::Stranger,
                (Err(error), _) => Reply::Refused((&error).into()),
            };
            hello::write(&mut stream, &reply).await
        }
        Purpose::ExitWatch => {
            hello::write(&mut stream, &Reply::Welcome).await?;
            session.set_exit_watch(stream.into_socket(), None)
        }
        Purpose::ConnectProbe(side, listen_addrs) => {
            // The receiver knocks when it has lost touch, which only the sender can mend.
            if side == Side::Sending {
                session.state.lock().announced_addrs = listen_addrs;
                session.heartbeat(Duration::ZERO);
            }
            hello::write(&mut stream, &Reply::Welcome).await
        }
    }
}

async fn take_channel(stream: &mut Stream, is_control: bool) -> Result<Channel> {
    let fd = stream.receive_descriptor().await;
    let fd = fd.map_err(|cause| Error::os("receive shared memory", cause));
    let channel = fd.and_then(|fd| Channel::open(&fd, is_control, stream.socket()));
    if let Err(error) = &channel {
        hello::write(stream, &Reply::Refused(error.into())).await?;
    }
    channel
}

async fn take_export(stream: &mut Stream) -> Result<Export> {
    if !stream.socket().is_local() {
        return Err(Error::violation("GPU memory from another machine"));
    }
    let description: ExportInfo = hello::read(stream).await?;
    let descriptor = match description.has_descriptor() {
        true => Some(stream.receive_descriptor().await),
        false => None,
    };
    let descriptor =
        (descriptor.transpose()).map_err(|cause| Error::os("receive GPU memory", cause))?;
    Ok(Export {
        description,
        descriptor,
    })
}

async fn answer_probe(
    mut stream: Stream,
    session: &Arc<PeerSession>,
    route: Route,
    bytes: u32,
) -> Result<()> {
    if bytes > MAX_PROBE_BYTES || route.is_rdma() {
        return Err(Error::violation("an impossible probe"));
    }
    stream.socket().reset_on_close(true);
    hello::write(&mut stream, &Reply::Welcome).await?;
    let mut filler = vec![0; bytes as usize];
    stream.read_exact(&mut filler).await.map_err(interrupted)?;
    stream.write_all(&filler).await.map_err(interrupted)?;
    session.attach_stream(stream.into_socket(), Some(route))
}
