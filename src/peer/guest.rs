//! The receiving side of a relation, which answers the sender's probes and lets in its links.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::{Relation, Switchboard};
use crate::error::{Error, Result};
use crate::protocol::handshake::Side;
use crate::protocol::message::{Message, RdmaOffer, Word};
use crate::protocol::route::Route;
use crate::transport::verbs::UnconnectedMailbox;

/// Connecting a queue pair takes longer only if the kernel is looking for the peer's address.
const PROMPT_CALL: Duration = Duration::from_millis(10);

/// Returns when the relation is over.
pub async fn serve(relation: Arc<Relation>, switchboard: Weak<Switchboard>) {
    while let Some(message) = relation.next_message().await {
        match message {
            Message::Probe {
                number,
                route,
                offer,
            } => {
                let relation = relation.clone();
                let runtime = relation.base.runtime.clone();
                let probe = async move {
                    let answer = answer_probe(&relation, number, route, &offer).await;
                    let answer = answer.map_err(|error| (&error).into());
                    relation.send(&Message::Probed { number, answer });
                };
                runtime.spawn(probe).detach();
            }
            Message::Retire(route) => {
                relation.discard_lines(|line| line.route == Some(route));
            }
            Message::Open { link, ticket } => {
                let admitted = switchboard
                    .upgrade()
                    .map(|it| it.admit(ticket, &relation, link));
                if let Some(Err(error)) = admitted {
                    let (error, unfilled) = (Some((&error).into()), Vec::new());
                    relation.send(&Message::Link(
                        link,
                        Word::ReceiverClosed { error, unfilled },
                    ));
                }
            }
            _ => relation.break_off(Error::violation("a receiver's message")),
        }
    }
}

async fn answer_probe(
    relation: &Arc<Relation>,
    number: u64,
    route: Route,
    offer: &RdmaOffer,
) -> Result<RdmaOffer> {
    let mailbox = UnconnectedMailbox::new(relation.base.site(route, Side::Receiving)?).await?;
    let (tell, mut told) = mpsc::unbounded();
    let on_network = move |is_on| _ = tell.unbounded_send(is_on);
    // The sender takes all the time from this word to the answer for the route's silence.
    let tell_of_silence = async {
        told.next().await;
        let call_ends = relation.base.runtime.within(PROMPT_CALL, told.next());
        if call_ends.await.is_none() {
            relation.send(&Message::Probing { number });
        }
        future::pending().await
    };
    let answer = mailbox.offer.clone();
    let connected = mailbox.connect(offer, offer, on_network);
    let mailbox = connected.or(tell_of_silence).await?;
    // The sender makes one probe of a route at a time.
    relation.discard_lines(|line| line.route == Some(route) && !line.has_heard);
    relation.attach_mailbox(mailbox, route)?;
    Ok(answer)
}
