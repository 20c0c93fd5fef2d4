//! Both ends of the connections that a link opens: its streams, and its offers of GPU memory.

use std::os::fd::AsRawFd;

use super::hello::{self, interrupted};
use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::ExportId;
use crate::protocol::handshake::{Purpose, Reply};
use crate::protocol::message::{Epoch, LinkId};
use crate::protocol::route::Candidate;
use crate::protocol::route_table::Patience;
use crate::runtime::Stream;
use crate::sys::staging::{Export, ExportInfo};
use crate::transport::shm::Channel;
use crate::transport::stream::Pipe;

impl Peer {
    /// Opens one of a link's streams.
    pub async fn join(
        &self,
        rail: &Candidate,
        link: LinkId,
        epoch: Epoch,
        path: Option<u8>,
    ) -> Result<Pipe> {
        let mut stream = self.open(rail, Purpose::Join { link, epoch, path }).await?;
        let mut channel = None;
        if stream.socket().is_local() {
            let (made, fd) = Channel::create(path.is_none())?;
            (stream.socket().send_descriptor(fd.as_raw_fd())).map_err(interrupted)?;
            channel = Some(made);
        }
        hello::read::<Reply>(&mut stream).await?.welcomed()?;
        let socket = stream.into_socket();
        socket.reset_on_close(false);
        let buffer = (self.session.context.settings.socket_send_buffer).filter(|_| path.is_some());
        let failed = |cause| Error::os("set the options of a stream", cause);
        socket.keep_alive().map_err(failed)?;
        socket.set_buffers(buffer, None).map_err(failed)?;
        Ok(Pipe::new(socket, channel))
    }

    /// Returns once the link's other end has the offer. The answer comes as a control message.
    pub async fn share(
        &self,
        rail: &Candidate,
        link: LinkId,
        share: ExportId,
        export: &Export,
    ) -> Result<()> {
        let mut stream = self.open(rail, Purpose::Share { link, share }).await?;
        hello::write(&mut stream, &export.description).await?;
        if let Some(fd) = &export.descriptor {
            (stream.socket().send_descriptor(fd.as_raw_fd())).map_err(interrupted)?;
        }
        hello::read::<Reply>(&mut stream).await?.welcomed()
    }

    async fn open(&self, rail: &Candidate, purpose: Purpose) -> Result<Stream> {
        let target = self.target_of(rail)?;
        let mut stream = self.session.connect(&target, Patience::Usual).await?;
        self.session.send_hello(&mut stream, purpose).await?;
        Ok(stream)
    }
}

impl PeerSession {
    /// The link replies, once it has taken the stream.
    pub(super) async fn accept_stream(
        &self,
        mut stream: Stream,
        link: LinkId,
        epoch: Epoch,
        path: Option<u8>,
    ) -> Result<()> {
        let mut channel = None;
        if stream.socket().is_local() {
            let fd = stream.receive_descriptor().await;
            let fd = fd.map_err(|cause| Error::os("receive shared memory", cause));
            match fd.and_then(|fd| Channel::open(&fd, path.is_none(), stream.socket())) {
                Ok(opened) => channel = Some(opened),
                Err(error) => return hello::write(&mut stream, &Reply::refused(&error)).await,
            }
        }
        if let Some(link) = self.link(link) {
            link.join(epoch, path, Pipe::new(stream.into_socket(), channel));
        }
        Ok(())
    }

    pub(super) async fn accept_export(
        &self,
        mut stream: Stream,
        link: LinkId,
        id: ExportId,
    ) -> Result<()> {
        let reply = match (read_export(&mut stream).await, self.link(link)) {
            (Ok(export), Some(link)) => {
                link.offer(id, export);
                Reply::Welcome
            }
            (Ok(_), None) => Reply::Stranger,
            (Err(error), _) => Reply::refused(&error),
        };
        hello::write(&mut stream, &reply).await
    }
}

async fn read_export(stream: &mut Stream) -> Result<Export> {
    if !stream.socket().is_local() {
        return Err(Error::violation("GPU memory from another machine"));
    }
    let description: ExportInfo = hello::read(stream).await?;
    let mut descriptor = None;
    if description.has_descriptor() {
        let fd = stream.receive_descriptor().await;
        descriptor = Some(fd.map_err(|cause| Error::os("receive GPU memory", cause))?);
    }
    Ok(Export {
        description,
        descriptor,
    })
}
