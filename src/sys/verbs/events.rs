//! Asynchronous events.

use std::os::fd::RawFd;
use std::sync::OnceLock;

use super::Context;
use super::bindings::*;
use crate::error::Scope;

/// The first fatal asynchronous event of a queue pair or an adapter: its description and scope.
pub type FatalEvent = OnceLock<(&'static str, Scope)>;

pub enum Event {
    AdapterFailed,
    /// A queue has failed, and its own [`FatalEvent`] has been set.
    QueueFailed(&'static str),
    PortDown(i32),
    PortActive(i32),
    PortChanged(i32, &'static str),
    Other(u32),
}

impl Context {
    /// A descriptor that is readable while events wait.
    pub fn event_descriptor(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.raw.as_ptr()).async_fd }
    }

    /// Takes and acknowledges the next event, without blocking.
    pub fn next_event(&self) -> Option<Event> {
        let mut raw = ibv_async_event::default();
        // SAFETY: the event's type tells which member of the union is set. The event's queue cannot
        // be destroyed until the event is acknowledged, and the queue's context pointer is a
        // `FatalEvent` that its `QueuePair` keeps alive for longer than that.
        unsafe {
            if (self.verbs.ibv_get_async_event)(self.raw.as_ptr(), &mut raw) != 0 {
                return None;
            }
            let raise = |fatal_event: *mut std::ffi::c_void, what, scope| {
                let _ = (*fatal_event.cast::<FatalEvent>()).set((what, scope));
                Event::QueueFailed(what)
            };
            let element = raw.element;
            let event = match raw.event_type {
                IBV_EVENT_DEVICE_FATAL => Event::AdapterFailed,
                IBV_EVENT_CQ_ERR => raise(
                    (*element.cq).cq_context,
                    "a completion queue failed",
                    Scope::Path,
                ),
                IBV_EVENT_QP_FATAL => {
                    raise((*element.qp).qp_context, "a queue pair failed", Scope::Path)
                }
                IBV_EVENT_QP_REQ_ERR => raise(
                    (*element.qp).qp_context,
                    "a queue pair got an invalid request",
                    Scope::PathIfGone,
                ),
                IBV_EVENT_QP_ACCESS_ERR => raise(
                    (*element.qp).qp_context,
                    "a queue pair refused a memory access",
                    Scope::PathIfGone,
                ),
                IBV_EVENT_PORT_ERR => Event::PortDown(element.port_num),
                IBV_EVENT_PORT_ACTIVE => Event::PortActive(element.port_num),
                IBV_EVENT_GID_CHANGE => Event::PortChanged(element.port_num, "has a new GID table"),
                IBV_EVENT_LID_CHANGE => Event::PortChanged(element.port_num, "has a new LID"),
                IBV_EVENT_PKEY_CHANGE => {
                    Event::PortChanged(element.port_num, "has a new partition table")
                }
                other => Event::Other(other),
            };
            (self.verbs.ibv_ack_async_event)(&mut raw);
            Some(event)
        }
    }
}
