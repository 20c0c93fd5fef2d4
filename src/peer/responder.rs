//! The receiving side of a peer session, which answers the sender's probes and lets in its links.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::{PeerSession, PeerTable};
use crate::error::{Error, Result};
use crate::protocol::handshake::Side;
use crate::protocol::message::{LinkMessage, Message, RdmaOffer};
use crate::protocol::route::Route;
use crate::transport::verbs::UnconnectedControlQp;

/// Connecting a queue pair takes longer only if the kernel is looking for the peer's address.
const PROMPT_CALL: Duration = Duration::from_millis(10);

/// Returns when the peer session is over.
pub async fn serve(session: Arc<PeerSession>, peer_table: Weak<PeerTable>) {
    while let Some(message) = session.next_message().await {
        match message {
            Message::Probe {
                number,
                route,
                offer,
            } => {
                let session = session.clone();
                let runtime = session.context.runtime.clone();
                let probe = async move {
                    let answer = answer_probe(&session, number, route, &offer).await;
                    let answer = answer.map_err(|error| (&error).into());
                    session.send(&Message::Probed { number, answer });
                };
                runtime.spawn(probe).detach();
            }
            Message::Retire(route) => {
                session.discard_paths(|path| path.route == Some(route));
            }
            Message::Open { link, token } => {
                let admitted = peer_table
                    .upgrade()
                    .map(|it| it.admit(token, &session, link));
                if let Some(Err(error)) = admitted {
                    let (error, unfilled) = (Some((&error).into()), Vec::new());
                    session.send(&Message::Link(
                        link,
                        LinkMessage::ReceiverClosed { error, unfilled },
                    ));
                }
            }
            _ => session.break_off(Error::violation("a receiver's message")),
        }
    }
}

async fn answer_probe(
    session: &Arc<PeerSession>,
    number: u64,
    route: Route,
    offer: &RdmaOffer,
) -> Result<RdmaOffer> {
    let control_qp =
        UnconnectedControlQp::new(session.context.local_port(route, Side::Receiving)?).await?;
    let (tell, mut told) = mpsc::unbounded();
    let on_network = move |is_on| _ = tell.unbounded_send(is_on);
    // The sender takes all the time from this word to the answer for the route's silence.
    let tell_of_silence = async {
        told.next().await;
        let call_ends = session.context.runtime.within(PROMPT_CALL, told.next());
        if call_ends.await.is_none() {
            session.send(&Message::Probing { number });
        }
        future::pending().await
    };
    let answer = control_qp.offer.clone();
    let connected = control_qp.connect(offer, offer, on_network);
    let control_qp = connected.or(tell_of_silence).await?;
    // The sender makes one probe of a route at a time.
    session.discard_paths(|path| path.route == Some(route) && !path.has_received);
    session.attach_control_qp(control_qp, route)?;
    Ok(answer)
}
