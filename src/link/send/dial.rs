//! Set-up at the sender.

use std::sync::{Arc, Weak};

use event_listener::Event;
use futures_lite::FutureExt;
use parking_lot::FairMutex;

use super::direct::Direct;
use super::inspect::Outage;
use super::lookout::Lookout;
use super::steer::Steering;
use super::{Core, SendLink, State};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::link::life::{Wait, no_path};
use crate::link::meter::Meter;
use crate::link::{Accord, Call, Services};
use crate::memory::Access;
use crate::peer::Peer;
use crate::protocol::atlas::{Preference, Wish};
use crate::protocol::card::Card;
use crate::protocol::message::Message;
use crate::runtime::Countdown;

/// Opens a link to a listener, within the peer timeout.
pub async fn dial(services: Arc<Services>, device: Arc<Device>, call: Call) -> Result<SendLink> {
    let invitation = &call.invitation;
    let mut countdown = Countdown::new(services.base.peer_timeout);
    let opened = async {
        loop {
            let peer = services.switchboard.peer(invitation.process)?;
            let was_known = peer.relation.cards().is_some();
            let dialing = Dialing {
                services: &services,
                device: &device,
                call: &call,
            };
            match dialing.open(&peer, &mut countdown).await {
                // The peer may have let go of a relation that had long been silent.
                Err(_) if was_known && peer.relation.gone().is_some() => {}
                outcome => return outcome,
            }
        }
    };
    opened
        .await
        .map_err(|error| match invitation.addresses.first() {
            Some(address) => error.context(format_args!("connecting to {address}")),
            None => error,
        })
}

struct Dialing<'a> {
    services: &'a Arc<Services>,
    device: &'a Arc<Device>,
    call: &'a Call,
}

impl Dialing<'_> {
    async fn open(&self, peer: &Arc<Peer>, countdown: &mut Countdown) -> Result<SendLink> {
        let (relation, runtime) = (&peer.relation, &self.services.base.runtime);
        let (invitation, transports) = (&self.call.invitation, self.call.transports);
        let (ours, theirs) = peer
            .introduce(invitation, relation.timeout(countdown))
            .await?;
        let takes_gpu_memory = [self.device.takes_gpu_memory(), invitation.takes_gpu_memory];
        let mut accord = Accord::of(&ours, &theirs);
        accord.may_use_cuda_ipc &= takes_gpu_memory == [true; 2];
        let shares_a_transport = accord.has_transport();
        accord.keep_to(transports);
        let wish = Wish {
            from: self.device.nics(),
            to: invitation.nics,
            takes_rdma: transports.verbs,
            takes_tcp: accord.may_use_tcp,
            shared_memory: match takes_gpu_memory.contains(&true) {
                _ if !accord.may_stay_local() => Preference::Never,
                true => Preference::AfterRdma,
                false => Preference::First,
            },
        };
        let lookout = Arc::<Lookout>::default();
        let core = self.core(peer, accord, wish, lookout.clone());
        let mut link = SendLink {
            _enrolment: relation.enrol(core.id, Arc::downgrade(&core) as _)?,
            core: core.clone(),
            steering: None,
            lookout,
        };
        // The listener hears of us even if we share no transport, so that its accept fails too.
        relation.send(&Message::Open {
            link: core.id,
            ticket: invitation.ticket,
        });
        let mut steering = Steering::new(core.clone(), wish);
        let woven = async {
            if !shares_a_transport {
                return Err(no_common_transport(&ours, &theirs));
            }
            if !accord.has_transport() {
                return Err(Error::usage(format!(
                    "the connection insists on {transports}, which the two ends do not share; \
                     choose another transport, or none"
                )));
            }
            steering.set_up().or(async { Err(core.end().await) }).await
        };
        let timeout = async {
            relation.timeout(countdown).await;
            Err(no_path(relation, &peer.explain(&wish)))
        };
        match woven.or(timeout).await {
            Ok(()) => {
                link.steering = Some(runtime.spawn(steering.run()));
                Ok(link)
            }
            Err(error) => {
                core.with(|state| state.life.fail(error.clone()));
                Err(error)
            }
        }
    }

    fn core(
        &self,
        peer: &Arc<Peer>,
        accord: Accord,
        wish: Wish,
        lookout: Arc<Lookout>,
    ) -> Arc<Core> {
        let (services, id) = (self.services, peer.next_number());
        Arc::new_cyclic(|core: &Weak<Core>| Core {
            state: FairMutex::new(Some(State {
                weave: None,
                next_control: None,
                seen_at_exit: None,
                direct: Direct::new(lookout),
                sender: Default::default(),
                life: Default::default(),
                attention: services.watchdog.watch(core.clone()),
                epoch: 0,
                trouble: Default::default(),
                answer: None,
                settled_eager: 0,
                was_refused: false,
                refused_tag: None,
                wait: Wait::new(&peer.relation),
                halt: Default::default(),
                told_holdup: None,
                meter: Meter::new(&peer.relation, id),
                outage: Outage::new(wish, services.base.peer_timeout),
                shares: Default::default(),
                tally: Default::default(),
            })),
            changed: Event::new(),
            services: services.clone(),
            peer: peer.clone(),
            id,
            host: peer.relation.host(),
            device: self.device.clone(),
            accord,
            class: self.call.traffic_class,
            registrar: services.registrar(Access::Send, &accord, self.device),
        })
    }
}

fn no_common_transport(sender: &Card, receiver: &Card) -> Error {
    let describe = |card: &Card| {
        let port = card.nics.iter().find(|nic| nic.fabric.is_rdma());
        match (port, card.allowed.tcp) {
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
